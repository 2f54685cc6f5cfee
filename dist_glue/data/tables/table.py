"""A user's file, or directory of shards, as named columns and a stream of rows."""

import re
from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dist_glue.data.tables.arrow_file import ARROW_FILE_SIGNATURE, ArrowFile, MemoryFile, ParquetFile
from dist_glue.data.tables.columns import normalize_name
from dist_glue.data.tables.delimited import DelimitedFile
from dist_glue.data.tables.json_file import JsonFile
from dist_glue.data.tables.memory_table import MemoryTable, TableSource
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.tables.shards import list_shards
from dist_glue.data.tables.table_file import Row, TableFile, check_column_count
from dist_glue.data.tables.text_file import MAX_CELL_CHARACTERS, build_length_error, open_text, read_signature
from dist_glue.errors import UserError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\ufeff?\s*(\[\s*)?\{\s*"')
_PARQUET_SUFFIXES = (".parquet", ".pq")
_ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst")
_MAX_LISTED_COLUMNS = 30


class Table:
    """A single-use iterable of `(line or row number, cells)` with a cell for each column.

    Numbers continue from one shard to the next; `format_location` converts one to a file and a line.
    """

    def __init__(self, path: TableSource, files: list[TableFile]) -> None:
        self.path = path
        self.columns = [name.strip() for name in files[0].columns]
        self.class_names = files[0].class_names  # by column index, where the file stores them
        self.headerless_sample = files[0].headerless_sample
        self.list_columns = set(files[0].list_columns)  # indices; complete after iteration
        self.messages: list[str] = []  # log lines on the format and skipped rows; complete after iteration
        self._files = files
        self._number_offsets = [0]  # of each file that iteration has reached
        self._last_required_index = 0
        self._rows = self._read_rows()

    def format_location(self, number: int) -> str:
        file_index = max(0, bisect_left(self._number_offsets, number) - 1)
        file = self._files[file_index]
        return f"{file.path} {file.number_unit} {number - self._number_offsets[file_index]}"

    def _format_columns(self) -> str:
        ellipsis = ", ..." if len(self.columns) > _MAX_LISTED_COLUMNS else ""
        return ", ".join(repr(name[:40]) for name in self.columns[:_MAX_LISTED_COLUMNS]) + ellipsis

    def describe_columns(self) -> str:
        return f"Its columns are {self._format_columns()}"

    def format_header_hint(self) -> str:
        """Return the end of an error message about column names that may be the first row of data."""
        if isinstance(self._files[0], DelimitedFile) and not self.headerless_sample:
            return ". If these are not names, add a header row, or pass --no-header to name the columns 1, 2 and so on"
        return ""

    def find_column(self, name: str) -> int:
        """Return a column's index. After this call, a row that ends before this column is an error."""
        key = normalize_name(name)
        indices = [index for index, column in enumerate(self.columns) if normalize_name(column) == key]
        if not indices:
            raise UserError(f"{self.path} has no column {name!r}. {self.describe_columns()}{self.format_header_hint()}")
        if len(indices) > 1:
            raise UserError(
                f"{self.path} has {len(indices)} columns named {name!r}. {self.describe_columns()}. Rename one"
            )
        self._last_required_index = max(self._last_required_index, indices[0])
        return indices[0]

    def _match_columns(self, file: TableFile) -> list[int]:
        """Return the index in `file` of each of the table's columns."""
        first = self._files[0]
        if file.columns == first.columns:
            indices = list(range(len(file.columns)))
        elif sorted(file.columns) == sorted(set(first.columns)):
            indices = list(map(file.columns.index, first.columns))
        else:
            raise UserError(f"{file.path} has different columns from {first.path}. Shards must have the same columns")
        if any(file.class_names.get(source) != self.class_names.get(index) for index, source in enumerate(indices)):
            raise UserError(f"{file.path} has different class names from {first.path}. Shards must use the same ones")
        return indices

    def _read_file_rows(self, file: TableFile) -> Iterator[Row]:
        indices, number_offset = self._match_columns(file), self._number_offsets[-1]
        is_reordered, column_count = indices != sorted(indices), len(indices)
        for number, cells in file.read_rows():
            number += number_offset
            if max(map(len, cells)) > MAX_CELL_CHARACTERS:
                raise build_length_error(self.format_location(number))
            if len(cells) < column_count:
                last_index = column_count - 1 if is_reordered else self._last_required_index
                if len(cells) <= last_index:
                    raise UserError(
                        f"{self.format_location(number)} ends before the column {file.columns[last_index].strip()!r}. "
                        "Complete the row or delete it; a cell that spans lines must be quoted"
                    )
                cells += [""] * (column_count - len(cells))
            yield number, [cells[index] for index in indices] if is_reordered else cells
        self.list_columns.update(map(indices.index, file.list_columns))

    def _read_rows(self) -> Generator[Row, None, None]:
        row_count = last_number = 0
        for file_index, file in enumerate(self._files):
            if file_index:
                self._number_offsets.append(last_number)
            for last_number, cells in self._read_file_rows(file):
                row_count += 1
                yield last_number, cells
        formats = "; ".join(dict.fromkeys(file.format_description for file in self._files))
        shard_count = f"{len(self._files):,} shards, " if len(self._files) > 1 else ""
        self.messages.append(
            f"Read {self.path} ({shard_count}{formats}): {row_count:,} row{'' if row_count == 1 else 's'}, "
            f"columns {self._format_columns()}"
        )
        for file in self._files:
            self.messages += file.format_actions()

    def __iter__(self) -> Iterator[Row]:
        return self._rows

    def close(self) -> None:
        self._rows.close()


def _open_file(path: Path, expected_columns: tuple[str, ...], options: ReadOptions) -> TableFile:
    if not path.is_file():  # a file is read more than once, which a pipe does not allow
        raise UserError(f"{path} is not a regular file" if path.exists() else f"there is no file {path}")
    suffix, signature = Path(path.name.lower().removesuffix(".gz")).suffix, read_signature(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{path} is a {suffix} file. Convert or extract it to CSV, TSV, JSON Lines or Parquet")
    if suffix in _PARQUET_SUFFIXES or signature.startswith(b"PAR1\x15"):
        return ParquetFile(path)
    if suffix in _ARROW_SUFFIXES or signature.startswith(ARROW_FILE_SIGNATURE):
        return ArrowFile(path)
    with open_text(path, options.encoding) as stream:
        is_json = suffix in _JSON_SUFFIXES or _JSON_START.match(stream.read(1024))
    return JsonFile(path, options.encoding) if is_json else DelimitedFile(path, expected_columns, options)


@contextmanager
def open_table(
    path: TableSource, expected_columns: tuple[str, ...] = (), options: ReadOptions | None = None
) -> Iterator[Table]:
    """Open a file or a directory of shards. `expected_columns` is used only to detect a header below a title."""
    if isinstance(path, MemoryTable):
        files: list[TableFile] = [MemoryFile(path)]
    else:
        paths = list_shards(path) if path.is_dir() else [path]
        files = [_open_file(file_path, expected_columns, options or ReadOptions()) for file_path in paths]
    for file in files:
        if not file.columns:
            raise UserError(f"{file.path} is empty")
        check_column_count(file.path, len(file.columns))
    with closing(Table(path, files)) as table:
        yield table
