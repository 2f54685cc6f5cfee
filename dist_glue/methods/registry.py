"""The names of methods. This module imports none of them, so that flags are validated before torch loads."""

import re
from collections.abc import Iterable

from dist_glue.errors import UserError, create_unknown_name_error

METHODS = {
    "sherl": "dist_glue.methods.side.sherl:Sherl",
    "lst": "dist_glue.methods.side.lst:Lst",
    "unipt": "dist_glue.methods.side.unipt:UniPT",
    "mp-ismoe-sherl": "dist_glue.methods.side.ismoe:MpIsmoeSherl",
    "mp-ismoe-unipt": "dist_glue.methods.side.ismoe:MpIsmoeUniPT",
    "full": "dist_glue.methods.peft.full:Full",
    "adapter": "dist_glue.methods.peft.adapter:Adapter",
    "lora": "dist_glue.methods.peft.lora:Lora",
    "bitfit": "dist_glue.methods.peft.bitfit:BitFit",
    "prompt": "dist_glue.methods.peft.prompt:Prompt",
    "probe": "dist_glue.methods.side.probe:Probe",
    "frozen": "dist_glue.methods.peft.frozen:Frozen",
}
METHODS_HELP = f"methods: {', '.join(METHODS)}"
_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+")


def is_custom_method(name: str) -> bool:
    return name not in METHODS


def validate_method_names(names: Iterable[str]) -> None:
    for name in filter(is_custom_method, names):
        if not re.search(r"[.:/]", name):
            raise UserError(f"--method: {create_unknown_name_error('method', name, METHODS)}, or package.module:Class")
        if not _IMPORT_PATH.fullmatch(name) or name.partition(":")[0].endswith(".py"):
            raise UserError(f"--method {name}: expected package.module:Class, such as my_method:MyMethod")
