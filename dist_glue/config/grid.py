"""Expands `sweep`, `per_method` and lists of learning rates to a grid of settings."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from dist_glue.config.sources import OPTION_PREFIX, Axes, Source, normalize_name
from dist_glue.errors import UserError, create_unknown_name_error

MAX_RUN_COUNT = 100_000
JOB_SETTINGS = ("method", "output", "report_to", "device_gb", "cache_dir", "cache_gb", "timeout")
# They are not part of a run's id, so the runs of a sweep over them would be one run.
UNSWEEPABLE_SETTINGS = (
    *JOB_SETTINGS,
    *("run_name", "zero", "ds_config", "max_tokens", "stream_backbone", "cuda_graphs", "checkpointing"),
    *("seeds_together", "shuffle_by_seed", "save_every"),
)


def merge_axes(sources: list[Source], method: str | None = None) -> Axes:
    """Within a source, the method's own settings take precedence."""
    axes: Axes = {}
    for source in sources:
        axes |= source.axes | source.per_method.get(normalize_name(method), {})
    for name, values in axes.items():
        if len(values) > 1 and name in UNSWEEPABLE_SETTINGS:
            raise UserError(
                f"sweep's {name} doesn't change a run's id. Run a job for each value, with its own --output"
            )
    return axes


def check_per_method(sources: list[Source], methods: tuple[str, ...]) -> None:
    """A file may have sections for methods that it lists, but that a later source drops."""
    listed = [name for source in sources for names in source.axes.get("method", ()) for name in names]
    known_names = {normalize_name(name): name for name in (*listed, *methods)}
    for method, axes in (item for source in sources for item in source.per_method.items()):
        if method not in known_names:
            raise create_unknown_name_error("method in per_method:", method, known_names.values())
        if names := [name for name in axes if name in JOB_SETTINGS]:
            raise UserError(f"{names[0]} applies to the whole job. Move it out of per_method's {method}")


def list_own_options(sources: list[Source], method: str) -> set[str]:
    sections = (source.per_method.get(normalize_name(method), {}) for source in sources)
    return {name.removeprefix(OPTION_PREFIX) for axes in sections for name in axes if name.startswith(OPTION_PREFIX)}


def check_run_count(grids: list[Axes], default_task_count: int) -> None:
    run_count = 0
    for axes in grids:
        task_count = 1 if "train_file" in axes else len(axes.get("tasks", [range(default_task_count)])[0])
        run_count += math.prod(map(len, axes.values())) * task_count * len(axes.get("seeds", [[0]])[0])
    if run_count > MAX_RUN_COUNT:
        raise UserError(f"the grid has {run_count:,} runs, and the limit is {MAX_RUN_COUNT:,}. Sweep fewer values")


def iterate_points(axes: Axes) -> Iterator[dict[str, Any]]:
    """Yield each combination of values, without those that are left at their default."""
    for values in product(*axes.values()):
        yield {name: value for name, value in zip(axes, values, strict=True) if value is not None}
