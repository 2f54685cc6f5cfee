"""Detects the header line of delimited text."""

import re
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from dist_glue.data.tables.columns import is_known_name, normalize_name
from dist_glue.data.tables.dialect import DELIMITERS, NO_DELIMITER, Dialect, count_used_cells, detect_dialect
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.errors import UserError

MAX_TITLE_LINES = 30
_CANONICAL_NAMES = {"text", "label"}
_NUMBER = re.compile(r"\s*[+-]?\d+([.,]\d+)?\s*")


def generalize_cell(cell: str) -> str:
    """Map all numbers to one value, so that a new number counts as a recurring value of a numeric column."""
    return "0" if _NUMBER.fullmatch(cell) else cell.strip()


@dataclass(frozen=True)
class TableStart:
    """The first row of a table, and a sample of the rows after it."""

    line_index: int
    dialect: Dialect
    first_row: list[str]
    later_rows: list[list[str]]

    def find_data_cell(self, row: list[str]) -> str | None:
        """Return a cell of `row` that resembles data: it recurs in its column, or is a number in a numeric column."""
        if len(self.first_row) > 1:
            data_rows = [later_row for later_row in self.later_rows if later_row != self.first_row]
            for index, cell in enumerate(row):
                values = [data_row[index] for data_row in data_rows if index < len(data_row)]
                if cell.strip() and (cell in values or set(map(generalize_cell, values)) == {generalize_cell(cell)}):
                    return cell
        return None

    def matches_later_rows(self) -> bool:
        """Whether the first row has several names, and most later rows have a name for every cell."""
        column_count = count_used_cells(self.first_row)
        matching_count = sum(len(row) > 1 and count_used_cells(row) <= column_count for row in self.later_rows)
        return sum(bool(cell.strip()) for cell in self.first_row) > 1 and 2 * matching_count > len(self.later_rows)


def _parse_start(lines: list[str], line_index: int, dialect: Dialect) -> TableStart:
    first_row, *later_rows = list(dialect.parse_sample(lines[line_index:])) or [[]]
    return TableStart(line_index, dialect, first_row, later_rows)


class _Confidence(IntEnum):
    """The confidence that a row is the header."""

    NONE = 0
    KNOWN_NAME = 1
    KNOWN_NAME_ABOVE_TABLE = 2
    EXPECTED_NAMES = 3
    MULTIPLE_NAMES = 4  # several columns, with several known names, the expected ones or a canonical one
    CANONICAL_PAIR = 5


def _has_data_above(start: TableStart, lines: list[str], confidence: _Confidence) -> bool:
    """Whether using `start` as the header would skip data rows as title lines."""
    title_rows = list(start.dialect.parse_sample(lines[: start.line_index]))
    if len(start.first_row) == 1:
        return len(title_rows) > 1 and bool(lines[start.line_index - 1].strip(' "\n'))
    split_rows = [row for row in title_rows if count_used_cells(row) > 1]
    if confidence < _Confidence.EXPECTED_NAMES and split_rows:
        return len(split_rows) > 1 or count_used_cells(split_rows[0]) >= count_used_cells(start.first_row)
    return any(map(start.find_data_cell, split_rows))


def _score_header(start: TableStart, lines: list[str], expected_names: set[str], is_first: bool) -> _Confidence:
    names = set(map(normalize_name, start.first_row)) - {""}
    if not all(name.isdigit() or not name for name in start.first_row[:2]):
        # Unless the row is like "0,1", a number in it is a value, not the name that --no-header assigns to a column.
        expected_names = {name for name in expected_names if not name.isdigit()}
    known_names = {name for name in names if name in expected_names or is_known_name(name)}
    has_expected_names = bool(expected_names) and expected_names <= names
    has_canonical_name = bool(names & _CANONICAL_NAMES)
    is_above_table = start.matches_later_rows()
    if not known_names:
        return _Confidence.NONE
    is_specific = has_canonical_name or has_expected_names
    if (is_specific or len(known_names) > 1) and (is_above_table or (is_first and is_specific and len(names) > 1)):
        confidence = _Confidence.MULTIPLE_NAMES
    elif has_expected_names or names == {"text"}:
        confidence = _Confidence.EXPECTED_NAMES
    else:
        confidence = _Confidence.KNOWN_NAME_ABOVE_TABLE if is_above_table else _Confidence.KNOWN_NAME
    has_data_above = _has_data_above(start, lines, confidence)
    if names >= _CANONICAL_NAMES and not has_data_above:
        return _Confidence.CANONICAL_PAIR
    # These names are trusted even if a label equals one, or a line of the title resembles a row.
    has_only_specific_names = names == known_names and (has_expected_names or names <= _CANONICAL_NAMES)
    is_trusted = is_specific if is_first else has_only_specific_names
    is_data = has_data_above or start.find_data_cell(start.first_row)
    return _Confidence.NONE if is_data and not is_trusted else confidence


def find_table_start(
    path: Path, lines: list[str], expected_columns: tuple[str, ...], options: ReadOptions
) -> TableStart:
    """Return the first row that is not blank, unless a later line has better column names and only a title above it."""
    separators = re.compile(f"[{re.escape(DELIMITERS + (options.delimiter or ''))}]")
    line_cells = [[cell.strip("\"' \n") for cell in separators.split(line)] for line in lines]
    first_index = next((index for index, cells in enumerate(line_cells) if any(cells)), None)
    if first_index is None:
        raise UserError(f"{path} is empty: expected a header row and data rows")
    first_start = _parse_start(lines, first_index, detect_dialect(lines[first_index:], options.delimiter))
    if options.has_header is False:
        is_one_column = 2 * sum(len(row) == 1 for row in first_start.later_rows) > len(first_start.later_rows)
        if is_one_column and not options.delimiter:  # the first text contains a delimiter
            return _parse_start(lines, first_index, Dialect(NO_DELIMITER))
        return first_start

    expected_names = set(map(normalize_name, expected_columns))
    header, best_confidence = first_start, _score_header(first_start, lines, expected_names, is_first=True)
    for index in range(first_index + 1, min(len(lines), MAX_TITLE_LINES + 1)):
        names = set(map(normalize_name, line_cells[index]))
        if best_confidence >= _Confidence.MULTIPLE_NAMES and not names >= _CANONICAL_NAMES:
            continue
        if names & expected_names or any(map(is_known_name, names)):
            start = _parse_start(lines, index, detect_dialect(lines[index:], options.delimiter))
            if (confidence := _score_header(start, lines, expected_names, is_first=False)) > best_confidence:
                header, best_confidence = start, confidence
    if (
        not best_confidence
        and options.has_header is None
        and (cell := first_start.find_data_cell(first_start.first_row))
    ):
        raise UserError(
            f"{path} line {first_index + 1} appears to be data, not a header: {cell[:40]!r} resembles its column. "
            "Pass --no-header to name the columns 1, 2 and so on, or add a header row; if it is a header, pass --header"
        )
    return header
