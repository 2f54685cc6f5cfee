"""The settings of `accelerate launch` and `accelerate config`: read by Accelerate, then applied or rejected by name."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from dist_glue.config.settings import Settings
from dist_glue.errors import UserError

MAX_LAUNCHER_DEPTH = 3  # a shell script or mpirun may be between the launcher and a rank
_PLUGIN_OPTIONS = (
    "gradient_accumulation_steps",
    "gradient_clipping",
    "zero_stage",
    "offload_optimizer_device",
    "offload_param_device",
)
# The options that Accelerate's DeepSpeedPlugin doesn't report, and the variables that carry them to a rank.
_OPTION_VARIABLES = {
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "use_cpu": "ACCELERATE_USE_CPU",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",  # the plugin reports 2 if it is unset
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
    "dynamo_backend": "ACCELERATE_DYNAMO_BACKEND",
    "use_fsdp": "ACCELERATE_USE_FSDP",
    "use_megatron_lm": "ACCELERATE_USE_MEGATRON_LM",
    "use_parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "ACCELERATE_TORCH_DEVICE": "ACCELERATE_TORCH_DEVICE",
}
_DISABLED_VALUES = ("none", "no", "false", "0", "")
_USE_DEEPSPEED = "Ranks are sharded by DeepSpeed: use --use_deepspeed or distributed_type: DEEPSPEED"
# For each option, the values that are supported other than the disabled ones, and the advice for any other value.
_RESTRICTED_OPTIONS: dict[str, tuple[tuple[object, ...], str]] = {
    "mixed_precision": (("bf16",), "T5's activations overflow fp16 and fp8: use bf16 or no"),
    "gradient_accumulation_steps": (
        (1, "auto"),
        "--batch-size is the global batch, and --max-tokens splits it into micro-batches: set it to 1",
    ),
    "dynamo_backend": ((), "The networks are not compiled: set it to no"),
    "deepspeed_moe_layer_cls_names": ((), "The networks have no transformers MoE layers: remove it"),
    "downcast_bf16": ((), "It is for TPUs: remove it"),
    "use_fsdp": ((), _USE_DEEPSPEED),
    "use_megatron_lm": ((), _USE_DEEPSPEED),
    "use_parallelism_config": ((), _USE_DEEPSPEED),
    "offload_optimizer_device": (("cpu",), "Use cpu or none"),
    "offload_param_device": (("cpu",), "Use cpu or none"),
    "ACCELERATE_TORCH_DEVICE": (("cpu", "cuda"), "Select GPUs with CUDA_VISIBLE_DEVICES"),
}


@dataclass(frozen=True)
class AccelerateSettings:
    """The supported settings. None means that the user set no value."""

    mixed_precision: str | None = None
    use_cpu: bool = False
    zero_stage: int | None = None
    deepspeed_config_file: str | None = None
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    num_cpu_threads_per_process: int | None = None
    gradient_clipping: float | None = None


@cache
def find_accelerate_launcher() -> tuple[psutil.Process, list[str]] | None:
    """Return the nearest `accelerate launch` among this process's ancestors, with its arguments."""
    for parent in psutil.Process().parents()[:MAX_LAUNCHER_DEPTH]:
        with suppress(psutil.Error):
            command = parent.cmdline()
            for index, argument in enumerate(command[:4]):  # the interpreter and its options come first
                program, arguments = Path(argument).name, command[index + 1 :]
                if program in ("accelerate-launch", "accelerate.commands.launch"):
                    return parent, arguments
                if program in ("accelerate", "accelerate.commands.accelerate_cli") and arguments[:1] == ["launch"]:
                    return parent, arguments[1:]
    return None


def read_launch_options() -> dict[str, Any]:
    """Return the launcher's flags over its config file. Many of them never reach a rank's environment."""
    if (launcher := find_accelerate_launcher()) is None:
        return {}
    from accelerate.commands.config import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    process, arguments = launcher
    parser = launch_command_parser()
    parsed = vars(parser.parse_args(arguments))
    flags = {name: value for name, value in parsed.items() if value != parser.get_default(name)}
    if "config_file" in flags:
        config = load_config_from_file(str(Path(process.cwd(), flags["config_file"]))).to_dict()
    elif Path(default_config_file).is_file() and "cpu" not in flags:
        config = load_config_from_file(default_config_file).to_dict()
    else:
        config = {}
    deepspeed_options = config.get("deepspeed_config", {})
    if unknown_names := [name for name, value in deepspeed_options.items() if name not in parsed and value != "auto"]:
        raise UserError(f"accelerate's deepspeed_config has no option {', '.join(unknown_names)}. Remove it")
    dynamo_options = {
        f"dynamo_{name.removeprefix('dynamo_')}": value for name, value in config.get("dynamo_config", {}).items()
    }
    return config | deepspeed_options | dynamo_options | flags


def read_accelerate_settings() -> AccelerateSettings:
    """Raise UserError for every unsupported setting. Imports torch only if Accelerate has been configured."""
    options = read_launch_options()
    if not options and not any(name.startswith("ACCELERATE_") for name in os.environ):
        return AccelerateSettings()
    from accelerate import DeepSpeedPlugin

    options |= {
        name: value
        for name, variable in _OPTION_VARIABLES.items()
        if _is_enabled(value := os.environ.get(variable)) or (name == "zero_stage" and value)
    }
    try:
        zero_stage = None if options.get("zero_stage") is None else int(options["zero_stage"])
        plugin_options = {name: options.get(name) for name in _PLUGIN_OPTIONS}
        plugin = DeepSpeedPlugin(hf_ds_config="none", zero3_init_flag=False, **plugin_options)
    except ValueError as error:
        raise UserError(f"one of accelerate's {', '.join(_PLUGIN_OPTIONS[:3])} is invalid: {error}") from None
    options |= {name: getattr(plugin, name) for name in _PLUGIN_OPTIONS}
    if messages := list(_find_unsupported_options(options)):
        raise UserError(". ".join(messages))
    enabled = {name: value for name, value in options.items() if _is_enabled(value)}
    return AccelerateSettings(
        mixed_precision=enabled.get("mixed_precision"),
        use_cpu="cpu" in enabled or "use_cpu" in enabled or enabled.get("ACCELERATE_TORCH_DEVICE") == "cpu",
        zero_stage=zero_stage,
        deepspeed_config_file=enabled.get("deepspeed_config_file"),
        offload_optimizer_device=enabled.get("offload_optimizer_device"),
        offload_param_device=enabled.get("offload_param_device"),
        num_cpu_threads_per_process=enabled.get("num_cpu_threads_per_process"),
        gradient_clipping=None if options["gradient_clipping"] in (None, "auto") else options["gradient_clipping"],
    )


def apply_mixed_precision(settings: Settings, accelerate_settings: AccelerateSettings) -> Settings:
    """`mixed_precision: no`, which Accelerate also sets by default, leaves the choice to --precision."""
    if accelerate_settings.mixed_precision is None:
        return settings
    if settings.precision not in ("auto", "bf16"):
        raise UserError(
            f"accelerate's mixed_precision is bf16, but --precision is {settings.precision}. Remove one of them"
        )
    return replace(settings, precision="bf16")


def _is_enabled(value: object) -> bool:
    return str(value).lower() not in _DISABLED_VALUES


def _find_unsupported_options(options: dict[str, Any]) -> Iterator[str]:
    for name, (supported_values, advice) in _RESTRICTED_OPTIONS.items():
        value = options.get(name)
        if _is_enabled(value) and value not in supported_values:
            yield f"accelerate's {name}={str(value).lower()} is not supported. {advice}"
