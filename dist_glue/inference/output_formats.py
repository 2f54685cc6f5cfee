"""The file formats that `predict` writes, and how it recognizes an earlier output in each."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from dist_glue.errors import UserError
from dist_glue.utils.files import replace_atomically
from dist_glue.utils.spreadsheet import create_csv_file

UNSUPPORTED_SUFFIXES = (".json", ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".zip", ".gz", ".bz2", ".xz", ".zst")
MAX_FIRST_LINE_BYTES = 2**26
PARQUET_METADATA = {b"writer": b"dist-glue predict"}
ARROW_TYPES = {str: pa.string(), float: pa.float64(), list: pa.list_(pa.string())}
_HEADER_SUFFIX = re.compile(r'[,\t](new_)*prediction([,\t](new_)*probability)?([,\t]"?(new_)*probability_.*)?\r\n\Z')


class RowWriter(Protocol):
    escaped_cell_count: int

    def write_rows(self, rows: Sequence[Sequence[Any]]) -> None: ...


@dataclass(frozen=True)
class OutputFormat:
    open_writer: Callable[[Path, pa.Schema], AbstractContextManager[RowWriter]]
    is_earlier_output: Callable[[Path], bool]

    def check_replaceable(self, path: Path) -> None:
        if path.is_file() and path.stat().st_size and not self.is_earlier_output(path):
            raise UserError(f"{path} exists and is not an output of predict. Specify another file, or add --overwrite")


def get_output_format(path: Path) -> OutputFormat:
    """Any other suffix, or none as in /dev/stdout, selects CSV."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES or path.is_dir():
        raise UserError(f"--output {path}: predictions are written to a .csv, .tsv, .jsonl or .parquet file")
    if suffix in (".jsonl", ".ndjson"):
        return OutputFormat(_open_json_lines, _is_earlier_json_lines)
    if suffix in (".parquet", ".pq"):
        return OutputFormat(_open_parquet, _is_earlier_parquet)
    return OutputFormat(partial(_open_delimited, delimiter="\t" if suffix == ".tsv" else ","), _is_earlier_delimited)


def build_schema(input_columns: Sequence[str], prediction_types: Mapping[str, type]) -> pa.Schema:
    """Return the input columns as strings, followed by the prediction columns."""
    fields = [(name, pa.string()) for name in input_columns]
    used_names = set(map(str.lower, input_columns))
    for name, value_type in prediction_types.items():
        while name.lower() in used_names:
            name = f"new_{name}"
        fields.append((name, ARROW_TYPES[value_type]))
    return pa.schema(fields)


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """A repeated name would overwrite a JSON key, so it gets its column number as a suffix."""
    unique_names: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        while name in unique_names:
            name = f"{name}_{number}"
        unique_names[name] = None
    return list(unique_names)


def _read_first_line(path: Path) -> str:
    with path.open("rb") as stream:
        return stream.readline(MAX_FIRST_LINE_BYTES).decode(errors="replace")


def _open_delimited(path: Path, schema: pa.Schema, delimiter: str) -> AbstractContextManager[RowWriter]:
    return create_csv_file(path, schema.names, delimiter)


def _is_earlier_delimited(path: Path) -> bool:
    return bool(_HEADER_SUFFIX.search(_read_first_line(path)))


def _format_json_line(record: dict[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"


@dataclass
class _JsonLinesWriter:
    stream: TextIO
    keys: list[str]
    escaped_cell_count: int = 0

    def write_rows(self, rows: Sequence[Sequence[Any]]) -> None:
        self.stream.writelines(_format_json_line(dict(zip(self.keys, row, strict=True))) for row in rows)


@contextmanager
def _open_json_lines(path: Path, schema: pa.Schema) -> Iterator[RowWriter]:
    with replace_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as stream:
        yield _JsonLinesWriter(stream, _deduplicate_names(schema.names))


def _is_earlier_json_lines(path: Path) -> bool:
    line = _read_first_line(path)
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return (
        isinstance(record, dict)
        and bool(_HEADER_SUFFIX.search(",".join(record) + "\r\n"))
        and line == _format_json_line(record)
    )


@dataclass
class _ParquetWriter:
    writer: pq.ParquetWriter
    escaped_cell_count: int = 0

    def write_rows(self, rows: Sequence[Sequence[Any]]) -> None:
        self.writer.write_batch(pa.record_batch(list(zip(*rows, strict=True)), schema=self.writer.schema))


@contextmanager
def _open_parquet(path: Path, schema: pa.Schema) -> Iterator[RowWriter]:
    schema = pa.schema(zip(_deduplicate_names(schema.names), schema.types, strict=True))
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("wb") as stream,
        pq.ParquetWriter(stream, schema) as writer,
    ):
        # Not in the schema, which pyarrow would copy into every file that a user derives from this one.
        writer.add_key_value_metadata(PARQUET_METADATA)
        yield _ParquetWriter(writer)


def _is_earlier_parquet(path: Path) -> bool:
    try:
        metadata = pq.read_metadata(path).metadata or {}
    except (OSError, pa.ArrowException):
        return False
    return PARQUET_METADATA.items() <= metadata.items()
