"""The `train` commands that add a table's missing baseline: `frozen`, or `probe` where that can't predict."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dist_glue.reporting.grouping import BASELINE_METHODS
from dist_glue.reporting.tables import Table, format_tasks
from dist_glue.reporting.task_columns import is_custom_task
from dist_glue.runs.records import RunRecord
from dist_glue.utils.collections import group_by
from dist_glue.utils.text import replace_control_characters

# A baseline is comparable only if these equal the trained run's.
_DATA_OVERRIDES = ("labels", "max_length", "max_train_examples", "max_eval_examples", "splits")
_NEW_OUTPUT_DIRECTORY = "frozen-runs"  # `train` rejects a directory that contains only CSV files


def format_baseline_advice(table: Table, run_directories: dict[str, Path]) -> Iterator[str]:
    records = [record for row in table.measured for seeds in row.runs.values() for record in seeds]
    # If the new row lacked an override that is common to all rows, it would appear in every other row's label.
    common_override_names = {
        name
        for name, value in records[0].overrides.items()
        if all(record.overrides.get(name) == value for record in records)
    }
    reference_records = {}
    for column in table.tasks:
        rows = [row for row in table.measured if column in row.runs]
        if rows and all(row.method not in BASELINE_METHODS for row in rows):
            reference_records[column] = max(rows, key=lambda row: row.scored_row_counts[column]).runs[column][0]

    def get_command(column: str) -> tuple[str, ...]:
        record = reference_records[column]
        return _build_command(record, {*_DATA_OVERRIDES, *common_override_names}, run_directories.get(record.run_id))

    for command, columns in group_by(reference_records, get_command).items():
        record = reference_records[columns[0]]
        problem = replace_control_characters(f"No {record.baseline_method} row for {format_tasks(columns)}.")
        if not command:
            yield f"{problem} To add it, repeat the train command with --method {record.baseline_method}."
            continue
        task_arguments = () if is_custom_task(record.task) else ("--tasks", ",".join(columns))
        suffix = "" if record.run_id in run_directories else f", then also pass {_NEW_OUTPUT_DIRECTORY} to report"
        command_line = replace_control_characters(shlex.join(command + task_arguments))
        yield f"{problem} To add it, run this{suffix}:\n  {command_line}"


def _build_command(record: RunRecord, override_names: set[str], run_directory: Path | None) -> tuple[str, ...]:
    """Return the command without `--tasks`, or an empty tuple for a custom task whose record has no paths."""
    if is_custom_task(record.task) and not record.data_files:
        return ()
    flags: dict[str, Any] = {"method": record.baseline_method, "model": record.model, "recipe": record.recipe}
    flags |= {f"{part}_file": path for part, path in record.data_files.items()} | record.data_flags
    # A baseline has no `--set` options, and no initial run.
    flags |= {
        name: value for name, value in record.overrides.items() if name in override_names - {"options", "init_from"}
    }
    flags["output"] = run_directory.resolve().parent if run_directory else _NEW_OUTPUT_DIRECTORY
    return (
        "dist-glue",
        "train",
        *(argument for name, value in flags.items() for argument in _format_flag(name, value)),
    )


def _format_flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    text = ",".join(value) if isinstance(value, list | tuple) else str(value)
    if isinstance(value, bool) or name == "header":
        return [f"--{name}" if text == "True" else f"--no-{name}"]
    if text == "\t":  # a terminal would display it as spaces
        text = "tab"
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
