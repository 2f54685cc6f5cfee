"""`predictions-<split>.csv` in a run's directory."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dist_glue.utils.spreadsheet import create_csv_file


def round_probabilities(columns: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Files have six decimals. An unreadable row's probability is None."""
    return {
        name: [value and round(value, 6) for value in values] if name.startswith("probability") else values
        for name, values in columns.items()
    }


def _get_path(run_directory: Path, split: str) -> Path:
    return run_directory / f"predictions-{split}.csv"


def write_predictions(run_directory: Path, split: str, columns: Mapping[str, Sequence[object]]) -> None:
    with create_csv_file(_get_path(run_directory, split), list(columns)) as writer:
        writer.write_rows(zip(*round_probabilities(columns).values(), strict=True))


def read_predictions(run_directory: Path, split: str) -> dict[str, list[str]] | None:
    """Return the cells by column, or None if there is no such file."""
    if not (path := _get_path(run_directory, split)).exists():
        return None
    with path.open(encoding="utf-8", errors="replace", newline="") as stream:
        return {name: cells for name, *cells in zip(*csv.reader(stream), strict=False)}


def update_row_indices(run_directory: Path, split: str, row_indices: Sequence[int]) -> bool:
    """Replace the `row` column, for a training file that was reordered. Return True if it changed."""
    if not (path := _get_path(run_directory, split)).exists():
        return False
    with path.open(encoding="utf-8", newline="") as stream:
        rows = list(csv.reader(stream))
    header, stored_rows = rows[:1], rows[1:]
    if len(stored_rows) != len(row_indices) or [row[:1] for row in stored_rows] == [[str(i)] for i in row_indices]:
        return False
    with create_csv_file(path, header[0]) as writer:
        writer.write_rows([index, *row[1:]] for index, row in zip(row_indices, stored_rows, strict=True))
    return True
