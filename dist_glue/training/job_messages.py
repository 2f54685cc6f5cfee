"""The first and last lines that a job prints."""

import math
import shlex
import shutil
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from dist_glue.config.settings import Settings
from dist_glue.config.task_loading import SPLIT_VERSION
from dist_glue.data.examples import TaskData
from dist_glue.distributed.context import DistributedContext
from dist_glue.features.cache_files import describe_cache, list_entries
from dist_glue.runs.execution import get_compute_dtype
from dist_glue.runs.records import RunRecord
from dist_glue.runs.stored_runs import StoredRuns
from dist_glue.runs.terminal_summary import format_terminal_summary
from dist_glue.runtime.hardware import get_device_name, get_precision_name
from dist_glue.training.experiment import Experiment
from dist_glue.training.job_planner import PlannedExperiment
from dist_glue.training.run import Run
from dist_glue.utils.collections import group_by

MAX_LISTED_DEVICES = 8


def describe_inputs(experiments: list[Experiment], stored_runs: StoredRuns) -> Iterator[str]:
    settings = experiments[0].settings
    yield from dict.fromkeys(message for experiment in experiments for message in experiment.data.messages)
    yield from dict.fromkeys(
        each.initial_run.describe_transfer(each.task.objective) for each in experiments if each.initial_run
    )
    names = dict.fromkeys(
        each.method_name for each in experiments if each.settings.train_file and each.data.split_version < SPLIT_VERSION
    )
    if names:
        yield (
            f"{', '.join(names)}: holding out the same rows as the stored runs in {settings.output}, where copies "
            "of a text that differ in case or spacing may be on both sides. A new --output gets a new split"
        )
    methods = {experiment.method_name for experiment in experiments}
    if not settings.revision and (revision := stored_runs.find_unfinished_revision(settings, methods)):
        yield f"{settings.model_name}: revision {revision}, as in the unfinished runs"


def describe_grid(runs: list[Run]) -> Iterator[str]:
    if not (names := dict.fromkeys(name for run in runs for name in run.record.swept_names)):
        return
    yield f"Sweeping {', '.join(names)}: {len(runs):,} runs"
    if tasks := dict.fromkeys(run.record.task for run in runs if not _has_selection_rows(run.experiment.data)):
        yield f"To use report --select-best on {', '.join(tasks)}, train with --splits selection,paper_test"


def _has_selection_rows(data: TaskData) -> bool:
    sizes = {split: len(rows) for split, rows in data.splits.items()}
    return bool({"selection", "dev_mismatched"} & sizes.keys()) or sizes.get("dev", 0) > sizes.get(
        "paper_test", math.inf
    )


def describe_repetition(run: Run) -> str | None:
    """Return how a run differs from the record that it repeats."""
    if (repeated := run.experiment.settings.repeated_run) is None:
        return None
    stored, record = RunRecord.deserialize(repeated.stored), run.record
    names = {
        "data_fingerprint": "data",
        "backbone_fingerprint": "weights of the model",
        "world_size": "number of ranks",
    }
    differences = [text for name, text in names.items() if getattr(stored, name) != getattr(record, name)]
    differences += ["precision"] * (get_compute_dtype(stored) != get_compute_dtype(record))
    for current, earlier, keys in (
        (record.hardware, stored.hardware, ("device", "threads")),
        (record.versions, stored.versions, ("torch", "dist-glue")),
    ):
        differences += [f"{key} ({earlier[key]})" for key in keys if earlier.get(key, current[key]) != current[key]]
    return f"{repeated.path} has other {', '.join(differences)}, so the result may differ" if differences else None


def describe_plans(planned: list[PlannedExperiment], distributed: DistributedContext) -> list[str]:
    """A collective."""
    experiments = [each.experiment for each in planned]
    devices = distributed.all_gather(f"{socket.gethostname()}:{distributed.device}")
    listing = ", ".join(devices) if len(devices) <= MAX_LISTED_DEVICES else f"{devices[0]} … {devices[-1]}"
    precision = get_precision_name(planned[0].plan.compute_dtype)
    precision += " and, in the frozen backbone, int8" * (experiments[0].recipe.precision == "int8")
    batch_sizes = " or ".join(dict.fromkeys(str(experiment.recipe.batch_size) for experiment in experiments))
    by_description = group_by(planned, lambda each: each.plan.description)
    names_by_description = {
        description: dict.fromkeys(each.experiment.method_name for each in members)
        for description, members in by_description.items()
    }
    return [
        f"{len(devices)} rank{'s' * (len(devices) > 1)} on {listing} ({get_device_name(distributed.device)}), "
        f"global batch {batch_sizes}, {precision} matmuls",
        *(f"{', '.join(names)}: {description}" for description, names in names_by_description.items()),
    ]


def describe_results(settings: Settings, experiments: list[Experiment], records: list[RunRecord]) -> Iterator[str]:
    yield f"\n{format_terminal_summary(records)}\n"
    if any(experiment.is_side_method for experiment in experiments) and any(list_entries(settings.cache_directory)):
        yield f"{describe_cache(settings.cache_directory)}, from which the texts can be recovered."
        cache_flags = ["--cache-dir", str(settings.cache_dir)] if settings.cache_dir else []
        yield f"To delete them: {shlex.join(['dist-glue', 'cache', '--clear', *cache_flags])}"
    program = "tensorboard" if shutil.which("tensorboard") else str(Path(sys.executable).with_name("tensorboard"))
    yield f"Results are in {settings.output}. For curves: {shlex.join([program, '--logdir', str(settings.output)])}"
