"""The size limits of tables, and the memory that reading them takes."""

import json
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from support.table_files import format_csv, format_json_lines, read_table, read_training_rows

from dist_glue.data.tables.table import open_table
from dist_glue.errors import UserError


@pytest.mark.parametrize("size", [1_000_000, 1_000_001, 50_000_000])
def test_cell_limit_applies_to_every_format(write_file, size):
    text = "x" * size
    multiline_text = ("x" * 999 + "\n") * (size // 1000 - 1) + text[: 1000 + size % 1000]
    for path in [
        write_file(f"text,label\n{text},a\nb,c\n"),
        write_file(f'text\tlabel\n"{multiline_text}"\ta\nb\tc\n', "a.tsv"),
        write_file(f'{{"text": "{text}", "label": "a"}}\n' + format_json_lines(), "file.jsonl"),
        write_file(pa.table({"text": [text, "b"], "label": ["a", "c"]}), "file.parquet"),
    ]:
        if size == 1_000_000:
            assert len(read_training_rows(path)[0][0]) == size
        else:
            with pytest.raises(
                UserError, match=r"(line|row) \d is too long: the limit is 1,000,000 characters per cell"
            ):
                read_training_rows(path)
        path.unlink()


PEAK_MEMORY_SCRIPT = """
import sys
from pathlib import Path
import pyarrow as pa
from dist_glue.data.tables.table import open_table
from dist_glue.errors import UserError

for name in sys.argv[1:]:
    try:
        with open_table(Path(name)) as table:
            list(table)
    except UserError as error:
        print(error)
print(pa.default_memory_pool().max_memory())
"""


def test_oversized_parquet_and_arrow_cells_are_rejected_before_decompression(tmp_path):
    values = pa.array(["x" * 2_000_000])
    dictionary, plain = tmp_path / "dictionary.parquet", tmp_path / "plain.parquet"
    column = pa.DictionaryArray.from_arrays([0] * 512, values)
    pq.write_table(pa.table({"text": column}), dictionary, compression="zstd", store_schema=False)
    pq.write_table(pa.table({"text": pa.chunked_array([values] * 64)}), plain, compression="zstd", use_dictionary=False)
    assert dictionary.stat().st_size < 2_000
    arrow_paths, batch = (
        [tmp_path / "file.feather", tmp_path / "stream.arrow"],
        pa.record_batch({"text": pa.repeat(values[0], 40)}),
    )
    for path, create_writer, codec in zip(
        arrow_paths, (pa.ipc.new_file, pa.ipc.new_stream), ("lz4", "zstd"), strict=True
    ):
        with create_writer(path, batch.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
            writer.write_batch(batch)
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, dictionary, plain, *arrow_paths]
    dictionary_error, plain_error, *arrow_errors, peak_bytes = subprocess.check_output(command, text=True).splitlines()
    assert ["expands to 80,000,000 bytes" in error for error in arrow_errors] == [True, True]
    assert "row 1 is too long" in dictionary_error and "column 'text' is too long" in plain_error
    assert int(peak_bytes) < 128 * 2**20


def test_arrow_size_check_detects_headers_across_read_boundaries(tmp_path, monkeypatch):
    path = tmp_path / "file.feather"
    feather.write_feather(pa.table({"text": ["x" * 900_000]}), path, compression="zstd")
    assert len(read_table(path)[1]) == 1  # above the compression ratio, but below _MAX_CHUNK_BYTES
    monkeypatch.setattr("dist_glue.data.tables.arrow_file._MAX_CHUNK_BYTES", 0)
    monkeypatch.setattr("dist_glue.data.tables.arrow_file._READ_BYTES", 5)
    with pytest.raises(UserError, match="expands to 900,000 bytes"):
        read_table(path)


@pytest.mark.parametrize("name", ["long.tsv", "long.jsonl", "long.json"])
def test_rows_are_streamed(write_file, name):
    rows = [("x" * 1000, "a")] * 5000
    contents = {
        "long.tsv": format_csv(rows, delimiter="\t"),
        "long.jsonl": format_json_lines(rows),
        "long.json": json.dumps([{"text": text} for text, _ in rows]),
    }
    path = write_file(contents[name], name)
    tracemalloc.start()
    try:
        with open_table(path) as table:
            assert sum(1 for _ in table) == 5000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
