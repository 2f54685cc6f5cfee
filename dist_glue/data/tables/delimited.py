"""CSV and TSV: every line is yielded as part of a row, counted as skipped, or rejected."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from dist_glue.data.tables.dialect import NO_DELIMITER, count_used_cells
from dist_glue.data.tables.header import find_table_start, generalize_cell
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.tables.table_file import Row, TableFile
from dist_glue.data.tables.text_file import build_length_error, read_lines
from dist_glue.errors import UserError
from dist_glue.utils.spreadsheet import escape_formula

_BLANK_ROWS = "skipped blank rows"
_SAMPLE_LINE_COUNT = 2_000
_SAMPLE_CHARACTERS = 200_000
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)  # Excel's
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')


def _read_sample(path: Path, encoding: str) -> list[str]:
    sample, character_count = [], 0
    for line in islice(read_lines(path, encoding), _SAMPLE_LINE_COUNT):
        sample.append(line[:_SAMPLE_CHARACTERS])
        if (character_count := character_count + len(line)) > _SAMPLE_CHARACTERS:
            break
    return sample


def _unescape_formula(cell: str) -> str:
    """Remove an apostrophe only where `escape_formula` would have added it."""
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell


class DelimitedFile(TableFile):
    number_unit = "line"

    def __init__(self, path: Path, expected_columns: tuple[str, ...], options: ReadOptions) -> None:
        super().__init__(path)
        self._encoding, self._has_header = options.encoding, options.has_header is not False
        sample = _read_sample(path, options.encoding)
        directive_line_count = 0
        if sample and (directive := _SEPARATOR_DIRECTIVE.fullmatch(sample[0])):
            options = replace(options, delimiter=options.delimiter or directive[1])
            directive_line_count, sample[0] = 1, "\n"
        start = find_table_start(path, sample, expected_columns, options)
        self._first_row, self._dialect, self._start_index = start.first_row, start.dialect, start.line_index
        if self._has_header:
            self.columns = list(map(_unescape_formula, start.first_row[: count_used_cells(start.first_row)]))
        else:
            self.headerless_sample = [start.first_row, *start.later_rows]
            column_count = min(len(start.first_row), max(map(count_used_cells, self.headerless_sample)))
            self.columns = [str(number) for number in range(1, column_count + 1)]
            if column_count == 1:  # leading blank lines are rows
                self._start_index = directive_line_count
        self._last_column_values = {
            generalize_cell(row[len(self.columns) - 1])
            for row in start.later_rows
            if count_used_cells(row) == len(self.columns)
        }
        if self._has_literal_quotes():
            self._dialect = replace(self._dialect, quote=None)
        self.format_description = self._describe_format()

    def _describe_format(self) -> str:
        delimiter, quote = self._dialect.delimiter, self._dialect.quote
        delimiter_description = "no delimiter" if delimiter == NO_DELIMITER else f"delimiter {delimiter!r}"
        quoting = {'"': "", "'": ", single quotes", None: ", literal quotes"}[quote]
        header = "" if self._has_header else ", no header"
        format_name = "TSV" if delimiter == "\t" else "CSV"
        return f"{format_name}, {delimiter_description}{quoting}{header}, {self._encoding}"

    def _read_table_lines(self) -> Iterator[str]:
        return islice(read_lines(self.path, self._encoding), self._start_index, None)

    def _has_literal_quotes(self) -> bool:
        """True of GLUE's TSV files and of plain lists. A sample is insufficient, so this reads the entire file."""
        if self._dialect.delimiter == NO_DELIMITER and ".csv" not in self.path.name.lower():
            try:
                for _ in self._dialect.create_reader(self._read_table_lines()):
                    pass
            except csv.Error:
                return True
        if self._dialect.delimiter != "\t" or self._dialect.quote == "'":
            return False
        has_unpaired_quote = False
        for line in self._read_table_lines():
            if line.count("\t") + 1 < len(self.columns) and not line.isspace():
                return False  # a quoted cell spans lines
            if '"' in line:
                cells = line.rstrip("\n").split("\t")
                if count_used_cells(cells) > len(self.columns):
                    return False  # a quoted cell contains a tab
                has_unpaired_quote |= any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
        return has_unpaired_quote

    def _is_joined_rows(self, cells: list[str]) -> bool:
        """Whether a cell that spans lines may be complete rows between two literal quotes."""
        delimiter = self._dialect.delimiter
        if delimiter != "\t" and self._dialect.quote != "'":
            return False
        return all(line.count(delimiter) + 1 == len(self.columns) for line in delimiter.join(cells).split("\n"))

    def _parse_rows(self) -> Iterator[Row]:
        reader = self._dialect.create_reader(self._read_table_lines())
        line_number = self._start_index + 1
        try:
            for cells in reader:
                next_line_number = self._start_index + 1 + reader.line_num
                if next_line_number > line_number + 1 and self._is_joined_rows(cells):
                    raise csv.Error("a quoted cell joins complete rows")
                yield line_number, cells
                line_number = next_line_number
        except csv.Error as error:
            if "field limit" in str(error):
                raise build_length_error(f"{self.path} line {line_number}") from None
            raise UserError(
                f"{self.path} line {line_number}: a quoted cell is not terminated correctly. "
                f"Quote the entire cell, and escape each quote inside it as {2 * str(self._dialect.quote)}"
            ) from None

    def _check_cell_count(self, line_number: int, cells: list[str]) -> None:
        """Reject a row whose cells an unquoted delimiter has shifted."""
        column_count, used_count = len(self.columns), count_used_cells(cells)
        delimiter = self._dialect.delimiter
        if not self._has_header and not used_count <= column_count <= len(cells):
            raise UserError(
                f"{self.path} line {line_number} has {len(cells)} cells, but the first row has {column_count}. "
                f"Quote each cell that contains {delimiter!r}, or pass --delimiter (tab, if each line is one text)"
            )
        if used_count > column_count:
            # A spreadsheet pads the header to the longest row, so the row's length alone does not show a shift.
            is_shifted = (
                generalize_cell(cells[used_count - 1]) in self._last_column_values
                and generalize_cell(cells[column_count - 1]) not in self._last_column_values
            )
            if is_shifted or len(cells) > len(self._first_row):
                raise UserError(
                    f"{self.path} line {line_number} has {used_count} cells, but the header names {column_count}. "
                    f"Quote each cell that contains {delimiter!r}, or name every column"
                )
            self.record_action("skipped cells in unnamed columns", line_number)

    def _select_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Skip the blank rows and repeated headers of a table with several columns."""
        column_count = len(self.columns)
        header = self._first_row[:column_count] if self._has_header else None
        for line_number, cells in rows:
            if not "".join(cells).strip():
                self.record_action(_BLANK_ROWS, line_number)
                continue
            if len(cells) != column_count:
                self._check_cell_count(line_number, cells)
                del cells[column_count:]
            if cells == header:
                self.record_action("skipped repeated headers", line_number)
            else:
                yield line_number, cells

    def _select_single_column_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        """An empty line is a row with an empty cell, unless only empty lines follow it."""
        empty_lines = range(0)
        for line_number, cells in rows:
            if not cells:
                empty_lines = range(empty_lines.start or line_number, line_number + 1)
                continue
            yield from ((empty_line_number, [""]) for empty_line_number in empty_lines)
            empty_lines = range(0)
            self._check_cell_count(line_number, cells)
            yield line_number, cells[:1]
        for line_number in empty_lines:
            self.record_action(_BLANK_ROWS, line_number)

    def read_rows(self) -> Iterator[Row]:
        for line_number in range(1, self._start_index + 1):
            self.record_action("skipped lines above the table", line_number)
        rows = islice(self._parse_rows(), int(self._has_header), None)
        select_rows = self._select_rows if len(self.columns) > 1 else self._select_single_column_rows
        for line_number, cells in select_rows(rows):
            if "'" in "".join(cells) and (unescaped_cells := list(map(_unescape_formula, cells))) != cells:
                self.record_action("removed the apostrophe that escapes a spreadsheet formula", line_number)
                cells = unescaped_cells
            yield line_number, cells
