"""The settings that --init-from takes from its run."""

import re
from dataclasses import replace

from dist_glue.config.settings import Settings
from dist_glue.errors import UserError
from dist_glue.runs.lookup import find_only_run
from dist_glue.runs.records import RunRecord


def apply_initial_run(settings: Settings) -> Settings:
    """Return `settings` with the run's directory, and its model, method and options unless flags name them."""
    if settings.init_from is None:
        return settings
    record = RunRecord.load(directory := find_only_run(settings.init_from))
    if settings.output.resolve().is_relative_to(directory.resolve()):
        raise UserError(f"--output {settings.output} is in the run that --init-from reads. Specify another directory")
    if not (settings.method or re.fullmatch(r"[\w-]+", record.method)):  # an import path
        raise UserError(
            f"{directory} was trained with the custom method {record.method!r}, which is imported only if you name it. "
            "If you trust that code, give it as --method"
        )
    options = record.overrides.get("options", {}) if settings.method in ((), (record.method,)) else {}
    return replace(
        settings,
        init_from=directory,
        model=settings.model or record.model,
        method=settings.method or (record.method,),
        options=options | dict(settings.options),
        base_options={record.method: record.settings["options"], **settings.base_options},
        backbone_bits=settings.backbone_bits or record.overrides.get("backbone_bits"),
    )
