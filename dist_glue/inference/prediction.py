"""Streams a file through a saved run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_glue.data.tables.columns import find_text_column_indices
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.tables.table import Table, open_table
from dist_glue.errors import UserError
from dist_glue.inference.output_formats import build_schema, get_output_format
from dist_glue.inference.saved_run import SavedRun
from dist_glue.runs.prediction_files import round_probabilities
from dist_glue.utils.console import Console

# Rows are sorted by length within a chunk, so larger chunks need less padding but more memory.
CHUNK_ROWS, CHUNK_CHARACTERS = 2048, 20_000_000
SINGLE_CLASS_WARNING_ROWS = 20  # with fewer rows, a single predicted class is plausible


@dataclass
class _PredictionCounts:
    rows: int = 0
    unreadable_rows: int = 0
    truncated_rows: int = 0
    escaped_cells: int = 0


def _read_chunks(table: Table) -> Iterator[list[list[Any]]]:
    chunk, character_count = [], 0
    for _, cells in table:
        chunk.append(cells)
        character_count += sum(map(len, cells))
        if len(chunk) == CHUNK_ROWS or character_count > CHUNK_CHARACTERS:
            yield chunk
            chunk, character_count = [], 0
    if chunk:
        yield chunk


def predict_file(
    run: SavedRun,
    input_path: Path,
    output_path: Path,
    text_columns: tuple[str, ...] | None,
    read_options: ReadOptions,
    console: Console,
    overwrite: bool = False,
    all_probabilities: bool = False,
) -> None:
    """Write each input row, in order, with its prediction."""
    output_format, prediction_types = get_output_format(output_path), run.get_prediction_types(all_probabilities)
    if output_path.resolve() == input_path.resolve():
        raise UserError("--output is the input file. Specify another path")
    if output_path.resolve().is_relative_to(input_path.resolve()):
        raise UserError(f"--output is inside {input_path}, where it would be read as a shard. Write it elsewhere")
    if not overwrite:
        output_format.check_replaceable(output_path)
    expected_columns = text_columns or run.task.columns
    # A first pass, so that a bad last row is reported before any computation.
    with open_table(input_path, expected_columns, read_options) as table:
        text_indices = find_text_column_indices(table, run.task, text_columns)
        row_count = sum(1 for _ in table)
    for message in table.messages:
        console.log_info(message)
    run.log_plan(console)

    objective = run.task.objective
    schema = build_schema(table.columns, prediction_types)
    counts = _PredictionCounts()
    distinct_predictions: set[str] = set()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        open_table(input_path, expected_columns, read_options) as table,
        output_format.open_writer(output_path, schema) as writer,
        console.create_progress_bar("predict", "row") as progress_bar,
    ):
        progress_bar.start(row_count)
        for chunk in _read_chunks(table):
            dataset = run.encode_rows([[cells[index] for index in text_indices] for cells in chunk])
            columns = round_probabilities(run.predict_dataset(dataset, all_probabilities))
            for cells, *values in zip(chunk, *columns.values(), strict=True):
                cells.extend(values)
            if len(distinct_predictions) < 2:
                distinct_predictions |= {str(value) for value in columns["prediction"] if value is not None}
            writer.write_rows(chunk)
            counts.rows += len(chunk)
            counts.unreadable_rows += int(dataset.unreadable_rows.sum())
            counts.truncated_rows += dataset.truncated_row_count
            progress_bar.advance(len(chunk))
        counts.escaped_cells = writer.escaped_cell_count

    _log_counts(counts, run.recipe.max_length, output_path, console)
    only_class = objective.find_collapsed_class(list(distinct_predictions))
    if only_class and counts.rows - counts.unreadable_rows >= SINGLE_CLASS_WARNING_ROWS:
        console.log_warning(f"the run predicts {only_class!r} for every row")


def _log_counts(counts: _PredictionCounts, max_length: int, output_path: Path, console: Console) -> None:
    prediction_count = counts.rows - counts.unreadable_rows
    console.log_info(f"Wrote {counts.rows:,} rows with {prediction_count:,} predictions to {output_path}")
    if counts.unreadable_rows:
        console.log_warning(
            f"no prediction for {counts.unreadable_rows:,} of {counts.rows:,} rows, which the model can't read: the "
            "text is empty, or consists mostly of characters that its tokenizer lacks"
        )
    if counts.truncated_rows:
        console.log_info(f"Truncated {counts.truncated_rows:,} of {counts.rows:,} rows to {max_length} tokens")
    if counts.escaped_cells:
        console.log_info(
            f"Escaped {counts.escaped_cells:,} cell{'s' * (counts.escaped_cells > 1)} with an apostrophe, so that a "
            "spreadsheet runs no formula. A .jsonl or .parquet output has the exact text"
        )
