"""An output directory's three CSV files."""

import csv
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from dist_glue.errors import UserError
from dist_glue.runs.records import RECORD_FILE, RunRecord, list_run_directories
from dist_glue.runs.warnings import log_warning
from dist_glue.utils.files import is_foreign_file
from dist_glue.utils.spreadsheet import create_csv_file, escape_formula

FORMAT = 1
RUNS_FILE, METRICS_FILE, MEMORY_FILE = "runs.csv", "metrics.csv", "memory.csv"
LOCK_FILE = ".summaries.lock"

Columns = dict[str, Callable[[str], Any]]  # each column's cell parser, by column name


def _parse_optional_int(cell: str) -> int | None:
    return int(cell) if cell else None


def _parse_mapping(cell: str) -> dict[str, Any]:
    return {**json.loads(cell)}


def _parse_string_mapping(cell: str) -> dict[str, str]:
    return {name: str(value) for name, value in _parse_mapping(cell or "{}").items()}


def _parse_text(cell: str) -> str:
    """Undo `spreadsheet.escape_formula`."""
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


_IDENTITY_COLUMNS: Columns = {
    "model": _parse_text,
    "method": _parse_text,
    "task": _parse_text,
    "seed": int,
    "recipe": _parse_text,
    "run": _parse_text,
}
_METRIC_COLUMNS: Columns = {"split": str, "metric": str, "value": float, "examples": int, "full_examples": int}
_MEMORY_COLUMNS: Columns = {
    "rank": int,
    "host": _parse_text,
    "device": _parse_text,
    "phase": str,
    "peak_bytes": int,
    "reserved_bytes": _parse_optional_int,
    "weight_bytes": int,
}
_RUN_COLUMNS: Columns = {
    "status": str,
    "trainable_params": int,
    "backbone_params": int,
    "inference_bytes": int,
    "world_size": int,
    "zero_stage": int,
    "train_examples": int,
    "full_train_examples": int,
    "cut_examples": int,
    "best_epoch": _parse_optional_int,
    "seconds": float,
    "backbone_fingerprint": _parse_text,
    "data_fingerprint": _parse_text,
    "overrides": _parse_mapping,
    "settings": _parse_mapping,
}
# The last columns of runs.csv. A file that lacks them reads as if their cells were empty.
_OPTIONAL_RUN_COLUMNS: Columns = {
    "execution": _parse_string_mapping,
    "hardware": _parse_string_mapping,
    "data_files": _parse_string_mapping,
    "data_flags": _parse_string_mapping,
    "tokenizer_fingerprint": lambda cell: cell or None,
    "run_name": lambda cell: _parse_text(cell) or None,
    "config": lambda cell: _parse_mapping(cell or "{}"),
}
_REQUIRED_HEADERS = {
    METRICS_FILE: [*_IDENTITY_COLUMNS, *_METRIC_COLUMNS],
    MEMORY_FILE: [*_IDENTITY_COLUMNS, *_MEMORY_COLUMNS],
    RUNS_FILE: [*_IDENTITY_COLUMNS, *_RUN_COLUMNS, "trainable_percent", "path", "format"],
}
_HEADERS = _REQUIRED_HEADERS | {RUNS_FILE: [*_REQUIRED_HEADERS[RUNS_FILE], *_OPTIONAL_RUN_COLUMNS]}


def load_readable_runs(directories: list[Path]) -> Iterator[tuple[Path, RunRecord]]:
    """Yield each run's directory and record. Skip a damaged record with a warning."""
    for directory in directories:
        try:
            record = RunRecord.load(directory)
            _check_values(record, directory)
        except UserError as error:
            log_warning(f"{error}. Skipping that run.")
        else:
            yield directory, record


def _check_values(record: RunRecord, directory: Path) -> None:
    """Reject values that are valid JSON but have the wrong type for their column, such as a null score."""
    try:
        rows = _build_rows(record, directory)
        columns_by_file = {
            RUNS_FILE: _IDENTITY_COLUMNS | _RUN_COLUMNS | _OPTIONAL_RUN_COLUMNS,
            METRICS_FILE: _METRIC_COLUMNS,
            MEMORY_FILE: _MEMORY_COLUMNS,
        }
        for name, columns in columns_by_file.items():
            for row in rows[name]:
                _parse_row({column: "" if cell is None else str(cell) for column, cell in row.items()}, columns)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise UserError(f"{directory / RECORD_FILE} is damaged: {error!r}") from None


def check_summaries_replaceable(output_directory: Path, job_run_ids: set[str]) -> None:
    """Reject an output directory where `write_summaries` would replace a user's file, or the only copy of results."""
    for name, header in _REQUIRED_HEADERS.items():
        if is_foreign_file(output_directory / name, re.compile(re.escape(",".join(header)))):
            raise UserError(
                f"training would replace {output_directory / name}, which it didn't write. Specify another --output"
            )
    if (output_directory / RUNS_FILE).is_file() and not list_run_directories(output_directory):
        stored_rows = _read_rows(output_directory / RUNS_FILE, {"run": _parse_text, "status": str})
        if lost_count := sum(row["status"] == "finished" and row["run"] not in job_run_ids for row in stored_rows):
            raise UserError(
                f"{output_directory / RUNS_FILE} lists {lost_count} finished run(s) whose directories are "
                "missing, and training would drop their rows. "
                f"Specify another --output, or delete {', '.join(_HEADERS)} there"
            )


def write_summaries(output_directory: Path) -> None:
    """Derive the three CSV files from every run under `output_directory`."""
    # Reading happens under the lock too, so the last job to write has seen every record saved before it took the lock.
    with FileLock(output_directory / LOCK_FILE):
        runs = [
            _build_rows(record, directory)
            for directory, record in load_readable_runs(list_run_directories(output_directory))
        ]
        for name, header in _HEADERS.items():
            with create_csv_file(output_directory / name, header) as writer:
                writer.write_rows([row[column] for column in header] for run in runs for row in run[name])


class SummaryWriter:
    """Writing reads every record, so between short runs in a large directory it is skipped."""

    MAX_TIME_FRACTION = 0.05

    def __init__(self, output_directory: Path) -> None:
        self.output_directory, self._next_time = output_directory, 0.0

    def write(self) -> None:
        start_time = time.monotonic()
        write_summaries(self.output_directory)
        self._next_time = start_time + (time.monotonic() - start_time) / self.MAX_TIME_FRACTION

    def write_if_due(self) -> None:
        if time.monotonic() >= self._next_time:
            self.write()


def _build_rows(record: RunRecord, directory: Path) -> dict[str, list[dict[str, Any]]]:
    stored = record.serialize()
    identity = {column: stored[column] for column in _IDENTITY_COLUMNS}
    run = {column: stored[column] for column in _RUN_COLUMNS | _OPTIONAL_RUN_COLUMNS}
    run |= {column: json.dumps(value, sort_keys=True) for column, value in run.items() if isinstance(value, dict)}
    run |= {
        "seconds": round(record.seconds, 2),
        "trainable_percent": round(record.trainable_percent, 6),
        "path": directory.name,
        "format": FORMAT,
    }
    return {
        RUNS_FILE: [identity | run],
        METRICS_FILE: [identity | metric for metric in stored["metrics"] if record.is_finished],
        MEMORY_FILE: [identity | peak for peak in stored["memory"] if record.is_finished],
    }


def read_summaries(output_directory: Path) -> list[RunRecord]:
    """Rebuild the records from the CSV files, which have no task definition, versions or confusion matrices."""
    runs = _read_rows(output_directory / RUNS_FILE, _IDENTITY_COLUMNS | _RUN_COLUMNS | _OPTIONAL_RUN_COLUMNS)
    records: dict[str, dict[str, Any]] = {
        fields["run"]: fields | {"task_definition": {}, "metrics": [], "memory": []} for fields in runs
    }
    for key, name, columns in (("metrics", METRICS_FILE, _METRIC_COLUMNS), ("memory", MEMORY_FILE, _MEMORY_COLUMNS)):
        for fields in _read_rows(output_directory / name, {"run": _parse_text} | columns):
            if record := records.get(fields.pop("run")):
                record[key].append(fields)
    return [RunRecord.deserialize(record) for record in records.values()]


def _read_rows(path: Path, columns: Columns) -> Iterator[dict[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            reader = csv.DictReader(stream, restval="")
            for row in reader:
                if int(row.get("format", FORMAT)) > FORMAT:
                    raise UserError(f"{path} has format {row['format']}, from a newer dist_glue: upgrade to open it")
                yield _parse_row(dict.fromkeys(_OPTIONAL_RUN_COLUMNS, "") | row, columns)
    except FileNotFoundError:
        raise UserError(f"{path} is missing: keep {', '.join(_HEADERS)} together") from None
    except KeyError as error:
        raise UserError(f"{path} has no column {error}") from None
    except (TypeError, ValueError, csv.Error) as error:
        raise UserError(f"{path} is damaged at line {reader.line_num}: {error}") from None


def _parse_row(row: dict[str, str], columns: Columns) -> dict[str, Any]:
    return {column: parse(row[column]) for column, parse in columns.items()}
