"""Resolves a job's settings to its variants, with what the launcher and --init-from add. It needs no torch."""

from dataclasses import replace

from dist_glue.config.settings import Settings
from dist_glue.distributed.accelerate_settings import apply_mixed_precision, read_accelerate_settings
from dist_glue.distributed.ds_config import apply_ds_config
from dist_glue.methods.registry import validate_method_names
from dist_glue.runs.initial_run import apply_initial_run


def resolve_variants(settings: Settings) -> list[Settings]:
    """Return settings for each point of the grid and each method."""
    variants = [each for point in settings.variants or [settings] for each in apply_initial_run(point).split_methods()]
    validate_method_names(dict.fromkeys(variant.method[0] for variant in variants))
    accelerate_settings = read_accelerate_settings()
    variants = [apply_ds_config(variant, accelerate_settings) for variant in variants]
    return [replace(apply_mixed_precision(each, accelerate_settings), command=settings.command) for each in variants]
