"""CPU time and peak memory of streaming a table, and a table ten times as large, in each format. Prints Markdown."""

import argparse
import csv
import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq

from dist_glue.data.tables.table import open_table

SUFFIXES = ("csv", "tsv", "csv.gz", "jsonl", "json", "parquet", "arrow")
SIZE_FACTOR, MAX_TIME_RATIO = 10, 12
REPETITION_COUNT = 3
_SCHEMA = pa.schema({"text": pa.string(), "label": pa.string()})


def generate_records(row_count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    words = [f"word{index}" for index in range(1000)] + ["well,", '"so"', "café"]
    for _ in range(row_count):
        yield {"text": " ".join(generator.choices(words, k=20)), "label": generator.choice(("good", "bad"))}


def write_table(path: Path, row_count: int) -> None:
    records = generate_records(row_count)
    if path.suffix in (".parquet", ".arrow"):
        with (pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_stream)(path, _SCHEMA) as writer:
            for batch in batched(records, 10_000):
                writer.write_table(pa.Table.from_pylist(batch))
        return
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8", newline="") as stream:
        if path.suffix == ".jsonl":
            stream.writelines(json.dumps(record) + "\n" for record in records)
        elif path.suffix == ".json":
            json.dump(list(records), stream)
        else:
            csv_writer = csv.DictWriter(stream, _SCHEMA.names, delimiter="\t" if path.suffix == ".tsv" else ",")
            csv_writer.writeheader()
            csv_writer.writerows(records)


def count_rows(path: Path) -> int:
    with open_table(path) as table:
        return sum(1 for _ in table)


def measure_cpu_seconds(path: Path, read_count: int) -> float:
    start_time = time.process_time()
    for _ in range(read_count):
        count_rows(path)
    return (time.process_time() - start_time) / read_count


def measure_peak_mib(path: Path, expected_row_count: int) -> float:
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.reading", "--measure-memory", str(path)])
    row_count, peak_kib = map(int, output.split())
    if row_count != expected_row_count:
        sys.exit(f"{path.name}: read {row_count} of {expected_row_count} rows")
    return peak_kib / 1024


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reading", description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="the smaller table's row count")
    parser.add_argument("--measure-memory", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure_memory:
        row_count = count_rows(arguments.measure_memory)
        # Unlike ru_maxrss, VmHWM is not inherited from the parent process.
        print(row_count, Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        return
    small_count, large_count = arguments.rows, SIZE_FACTOR * arguments.rows
    print(f"| Format | {small_count:,} rows, s | {large_count:,} rows, s | Ratio | Peak MiB |\n|---|---|---|---|---|")
    ratios = []
    with tempfile.TemporaryDirectory(prefix="dist-glue-benchmark-") as directory:
        for suffix in SUFFIXES:
            small_path, large_path = Path(directory, f"small.{suffix}"), Path(directory, f"large.{suffix}")
            write_table(small_path, small_count)
            write_table(large_path, large_count)
            small_mib, large_mib = measure_peak_mib(small_path, small_count), measure_peak_mib(large_path, large_count)
            # Alternating intervals of equal length expose both sizes to the same load from other processes.
            timings = [
                (measure_cpu_seconds(small_path, SIZE_FACTOR), measure_cpu_seconds(large_path, 1))
                for _ in range(REPETITION_COUNT)
            ]
            small_seconds, large_seconds = map(fmean, zip(*timings, strict=True))
            large_path.unlink()
            ratios.append(large_seconds / small_seconds)
            print(
                f"| `.{suffix}` | {small_seconds:.2f} | {large_seconds:.2f} | {ratios[-1]:.1f} "
                f"| {small_mib:.0f}, {large_mib:.0f} |",
                flush=True,
            )
    if max(ratios) > MAX_TIME_RATIO:
        sys.exit(f"the time ratio {max(ratios):.1f} exceeds {MAX_TIME_RATIO}")


if __name__ == "__main__":
    main()
