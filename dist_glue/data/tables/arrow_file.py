"""Parquet and Arrow IPC files, read with pyarrow."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from dist_glue.data.tables.memory_table import MemoryTable
from dist_glue.data.tables.table_file import Row, TableFile, format_cell
from dist_glue.errors import UserError

ARROW_FILE_SIGNATURE = b"ARROW1"
# Small, because one dictionary entry of any length can be the value of every row in a batch.
_BATCH_ROW_COUNT = 32
# A page is decompressed as a unit. A column chunk that exceeds all three limits is rejected from its metadata.
_MAX_CHUNK_BYTES = 64 * 2**20
_MAX_MEAN_VALUE_BYTES = 10_000
_MAX_COMPRESSION_RATIO = 200
# In Arrow IPC, a compressed buffer is its uncompressed size as a little-endian int64, then a Zstandard or LZ4 frame.
_COMPRESSED_BUFFER = re.compile(rb"\0\0\0(?:\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)(?<=(.{8}).{4})", re.DOTALL)
_BUFFER_HEADER_BYTES = 12
_READ_BYTES = 2**20


def _get_class_names(schema: pa.Schema) -> dict[int, tuple[str, ...]]:
    """Return the names of each ClassLabel column, from the metadata that the `datasets` library writes."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        # A list of labels has the ClassLabel as its item.
        items = [
            entry.get("feature", entry) if isinstance(entry, dict) else None
            for entry in map(features.get, schema.names)
        ]
        return {
            index: tuple(map(str, item["names"]))
            for index, item in enumerate(items)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel" and item.get("names")
        }
    except (KeyError, TypeError, ValueError, AttributeError):  # the metadata is optional
        return {}


def _convert_column(column: pa.Array) -> list[str]:
    try:
        cells = column.cast(pa.large_string()).fill_null("").to_pylist()
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, structs and raw bytes
        return [format_cell(value) for value in column.to_pylist()]
    return ["" if cell == "nan" else cell for cell in cells] if pa.types.is_floating(column.type) else cells


class _ColumnarFile(TableFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open_batches() as (schema, _):
            self.columns = schema.names
            self.class_names = _get_class_names(schema)
            # Only the list types have a value_field.
            self.list_columns = {index for index, field in enumerate(schema) if hasattr(field.type, "value_field")}

    def _create_reader(self, stream: BinaryIO) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
        raise NotImplementedError

    @contextmanager
    def _open_batches(self) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
        try:
            with self.path.open("rb") as stream:  # pyarrow would interpret a path argument as a URL
                yield self._create_reader(stream)
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"can't read {self.path} as {self.format_description}: {cause}") from None

    def read_rows(self) -> Iterator[Row]:
        row_number = 0
        with self._open_batches() as (_, batches):
            for batch in batches:
                for start in range(0, len(batch), _BATCH_ROW_COUNT):
                    columns = batch.slice(start, _BATCH_ROW_COUNT).columns
                    for cells in zip(*map(_convert_column, columns), strict=True):
                        row_number += 1
                        yield row_number, list(cells)


class MemoryFile(_ColumnarFile):
    format_description = "in memory"

    def __init__(self, source: MemoryTable) -> None:
        self._table = source.arrow_table
        super().__init__(Path(str(source)))  # only messages use the path

    @contextmanager
    def _open_batches(self) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
        yield self._table.schema, self._table.to_batches()


class ParquetFile(_ColumnarFile):
    format_description = "Parquet"

    def _create_reader(self, stream: BinaryIO) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
        # Without buffer_size, a complete row group is read at once.
        file = pq.ParquetFile(stream, buffer_size=_READ_BYTES, pre_buffer=False)
        self._check_expansion(file.metadata)
        return file.schema_arrow, file.iter_batches(batch_size=_BATCH_ROW_COUNT, use_threads=False)

    def _check_expansion(self, metadata: pq.FileMetaData) -> None:
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if chunk.total_uncompressed_size > max(
                    _MAX_CHUNK_BYTES,
                    _MAX_MEAN_VALUE_BYTES * chunk.num_values,
                    _MAX_COMPRESSION_RATIO * chunk.total_compressed_size,
                ):
                    raise UserError(
                        f"{self.path} column {chunk.path_in_schema!r} is too long: {chunk.num_values:,} cells expand "
                        f"from {chunk.total_compressed_size:,} to {chunk.total_uncompressed_size:,} bytes, and the "
                        f"limit is {_MAX_COMPRESSION_RATIO} times. Shorten the cells, or write smaller row groups"
                    )


class ArrowFile(_ColumnarFile):
    """The IPC file format (Feather), or the IPC stream format that `datasets` writes."""

    format_description = "Arrow"

    def _create_reader(self, stream: BinaryIO) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
        self._check_expansion(stream)
        stream.seek(0)
        is_stream_format = stream.read(len(ARROW_FILE_SIGNATURE)) != ARROW_FILE_SIGNATURE
        stream.seek(0)
        if is_stream_format:
            reader = pa.ipc.open_stream(stream)
            return reader.schema, reader
        reader = pa.ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))

    def _check_expansion(self, stream: BinaryIO) -> None:
        """Search the bytes for each buffer's size, which pyarrow doesn't expose before it decompresses the buffer."""
        max_bytes, window = max(_MAX_CHUNK_BYTES, _MAX_COMPRESSION_RATIO * self.path.stat().st_size), b""
        while chunk := stream.read(_READ_BYTES):
            window = window[-_BUFFER_HEADER_BYTES:] + chunk
            for size_field in _COMPRESSED_BUFFER.findall(window):
                if (size := int.from_bytes(size_field, "little")) > max_bytes:
                    raise UserError(
                        f"{self.path} has a column that is too long: it expands to {size:,} bytes, and the limit is "
                        f"{_MAX_COMPRESSION_RATIO} times the file's size. Shorten the cells, or write smaller batches"
                    )
