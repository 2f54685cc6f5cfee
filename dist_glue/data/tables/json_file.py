"""JSON Lines and JSON arrays of objects, decoded one object at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from dist_glue.data.tables.table_file import Row, TableFile, check_column_count, format_cell
from dist_glue.data.tables.text_file import (
    BYTE_ORDER_MARK,
    MAX_LINE_CHARACTERS,
    SURROGATE,
    build_length_error,
    check_decoded_text,
    open_text,
)
from dist_glue.errors import UserError

_CHUNK_CHARACTERS = 2**16
_TOKEN_START = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")
_EXPECTED_LAYOUT = (
    'Write one object for each row, like {"text": "so good", "label": "happy"}, one on each line or in one array; '
    'in pandas, to_json(orient="records")'
)

Record = dict[str, Any]


class _JsonScanner:
    """A sliding buffer over the text, as the `json` module decodes only from a string."""

    def __init__(self, stream: TextIO, path: Path, encoding: str) -> None:
        self._stream, self._path, self._encoding = stream, path, encoding
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._buffer, self._offset = "", 0
        self.line_number = 1

    def _extend_buffer(self) -> bool:
        remainder = self._buffer[self._offset :]
        chunk = self._stream.read(max(_CHUNK_CHARACTERS, len(remainder)))
        check_decoded_text(chunk, self._path, self.line_number + remainder.count("\n"), self._encoding)
        self._buffer, self._offset = remainder + chunk, 0
        return bool(chunk)

    def _advance_to(self, offset: int) -> None:
        self.line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while not (match := _TOKEN_START.search(self._buffer, self._offset)):
            self._advance_to(len(self._buffer))
            if not self._extend_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def skip_character(self, expected: str) -> bool:
        if is_next := self.peek_character() == expected:
            self._offset += 1
        return is_next

    def read_record(self) -> Record:
        while self.peek_character() == "{":
            try:
                record, end_offset = self._decode(self._buffer, self._offset)
            except (ValueError, RecursionError):  # invalid, or continued in the next chunk
                if len(self._buffer) - self._offset > MAX_LINE_CHARACTERS:
                    if self._buffer.find("\n", self._offset, self._offset + MAX_LINE_CHARACTERS) >= 0:
                        break
                    length_error = build_length_error(f"{self._path} line {self.line_number}")
                    raise UserError(f"{length_error}. {_EXPECTED_LAYOUT}") from None
                if not self._extend_buffer():
                    break
            else:
                self._advance_to(end_offset)
                return record
        raise UserError(f"{self._path} line {self.line_number} is not a JSON object. {_EXPECTED_LAYOUT}")


def _is_nested_table(record: Record) -> bool:
    """Whether a file's only object is a table: pandas' other layouts, or rows under a key such as "data"."""
    containers = [value for value in record.values() if isinstance(value, (dict, list))]
    has_rows = any(isinstance(value, list) and value and isinstance(value[0], (dict, list)) for value in containers)
    return bool(containers) and (len(containers) == len(record) or (has_rows and "text" not in record))


class JsonFile(TableFile):
    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self._encoding = encoding
        keys: Record = {}
        record_count = 0
        for _, record in self._read_records():  # any object may add a key
            keys |= record
            record_count += 1
            check_column_count(path, len(keys))
        if record_count == 1 and not self._is_array and _is_nested_table(keys):
            raise UserError(
                f"{path} is one JSON object that contains the entire table, such as pandas' default layout "
                f'(orient="columns"). {_EXPECTED_LAYOUT}'
            )
        self.columns = list(keys)
        self.format_description = f"{'JSON array' if self._is_array else 'JSON Lines'}, {encoding}"
        self.number_unit = "row" if self._is_array else "line"

    def _read_array(self, scanner: _JsonScanner) -> Iterator[Record]:
        while scanner.skip_character("["):  # concatenated files have several arrays
            while not scanner.skip_character("]"):
                yield scanner.read_record()
                scanner.skip_character(",")
        if scanner.peek_character():
            raise UserError(f"{self.path} line {scanner.line_number} has text after the JSON array. Delete that text")

    def _read_records(self) -> Iterator[tuple[int, Record]]:
        with open_text(self.path, self._encoding) as stream:
            scanner = _JsonScanner(stream, self.path, self._encoding)
            self._is_array = scanner.peek_character() == "["
            if self._is_array:
                yield from enumerate(self._read_array(scanner), 1)
            while scanner.peek_character():
                yield scanner.line_number, scanner.read_record()

    def read_rows(self) -> Iterator[Row]:
        for number, record in self._read_records():
            values = [record.get(key) for key in self.columns]
            if list in map(type, values):
                self.list_columns.update(index for index, value in enumerate(values) if isinstance(value, list))
            cells = list(map(format_cell, values))
            if not (row_text := "".join(cells)).isascii() and SURROGATE.search(row_text):
                raise UserError(
                    f"{self.path} {self.number_unit} {number} has an unpaired surrogate escape, like \\ud83d. Remove it"
                )
            yield number, cells
