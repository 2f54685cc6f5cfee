"""Every method's step beside the tuned peer's, at T5-large's size, with random weights and GLUE's row lengths."""

import argparse
import csv
import gc
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.harness import (
    PEFT_METHODS,
    SIDE_METHODS,
    Harness,
    compute_mean_step_seconds,
    print_table,
    read_step_seconds,
    wrap_steps,
)
from benchmarks.operations import OperationCounter
from benchmarks.peer import Peer
from benchmarks.speed import BATCH_SIZE, NO_REQUANTIZATION, create_peer_batches
from benchmarks.synthetic import create_random_glue, create_random_model
from dist_glue.runs.records import RunRecord
from dist_glue.runtime.hardware import get_device_name

TASKS = ("cola", "mrpc")
METHODS = tuple(dict.fromkeys(("lora", "sherl", *PEFT_METHODS, *SIDE_METHODS)))  # an interrupted run has these two
STREAMED_METHODS = ("lora", "sherl")
EPOCH_COUNT = 3
GIB = 2**30
COLUMNS = (
    *("method", "task", "cached", "streamed", "step_ms", "peer_ms", "speedup", "first_epoch_s", "host_operations"),
    *("allocated_gib", "reserved_gib", "device_cache_gib", "peer_allocated_gib", "peer_reserved_gib"),
)


@dataclass(frozen=True)
class Case:
    method: str
    task: str
    cached: bool
    streamed: bool = False


def count_rows(harness: Harness) -> int:
    return BATCH_SIZE * (10 if harness.device.type == "cuda" else 1)


def train_case(harness: Harness, case: Case, last_step_context: AbstractContextManager) -> Path:
    """Run the timed epochs, then one step within `last_step_context`, which begins an epoch and a feature window."""
    timed_steps = EPOCH_COUNT * count_rows(harness) // BATCH_SIZE
    job = {"method": case.method, "tasks": case.task, "max_train_examples": count_rows(harness)}
    job |= {"max_steps": timed_steps + 1, "stream_backbone": case.streamed} | ({} if case.cached else {"cache_gb": 0})
    job |= NO_REQUANTIZATION if case.method.startswith("mp-") else {}
    with wrap_steps(lambda step: last_step_context if step == timed_steps else nullcontext()):
        return harness.run_job(**job, average_weights=False)


def measure_ours(harness: Harness, case: Case) -> dict[str, float]:
    counter = OperationCounter()
    run_directory = train_case(harness, case, counter)
    record = RunRecord.load(run_directory)
    return {
        "step_ms": 1e3 * compute_mean_step_seconds(run_directory, EPOCH_COUNT),
        "first_epoch_s": sum(read_step_seconds(run_directory)[: count_rows(harness) // BATCH_SIZE]),
        "host_operations": counter.counts.total(),
        "allocated_gib": max(peak.peak_bytes for peak in record.memory) / GIB,
        "reserved_gib": max(peak.reserved_bytes or 0 for peak in record.memory) / GIB,
        "device_cache_gib": int(record.hardware["device_cache_bytes"]) / GIB,
    }


def measure_peer(harness: Harness, method: str) -> dict[str, dict[str, float]]:
    """Return the figures by task. The peer of "frozen" is the forward pass alone."""
    peer, figures, on_gpu = Peer(harness, method), {}, harness.device.type == "cuda"
    for task in TASKS:
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        measure_seconds = peer.measure_forward_seconds if method == "frozen" else peer.measure_step_seconds
        figures[task] = {
            "peer_ms": 1e3 * measure_seconds(create_peer_batches(harness, task, count_rows(harness))),
            "peer_allocated_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else 0.0,
            "peer_reserved_gib": torch.cuda.max_memory_reserved() / GIB if on_gpu else 0.0,
        }
    return figures


def compare_methods(harness: Harness) -> Iterator[dict[str, Any]]:
    for task, figures in measure_peer(harness, "frozen").items():
        yield {"method": "forward pass alone", "task": task} | figures
    for method in harness.methods:
        peer_figures = measure_peer(harness, method)
        gc.collect()
        cases = [
            Case(method, task, cached) for task in TASKS for cached in (False, True)[: 1 + (method in SIDE_METHODS)]
        ]
        cases += [Case(method, TASKS[0], cached=False, streamed=True)] * (method in STREAMED_METHODS)
        for case in cases:
            row = vars(case) | measure_ours(harness, case) | peer_figures[case.task]
            yield row | {"speedup": row["peer_ms"] / row["step_ms"]}


def write_profile(harness: Harness, case: Case, path: Path) -> None:
    on_gpu = harness.device.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    train_case(harness, case, profiler := torch.profiler.profile(activities=[activity]))
    events = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
    ]
    lines = [f"{time / 1e3:9.3f} ms {count:6d} {name[:200]}" for time, count, name in sorted(events, reverse=True)]
    total = f"{sum(event[0] for event in events) / 1e3:.1f} ms in {sum(event[1] for event in events):,} calls"
    path.write_text("\n".join([f"One step of {case}: {total}", *lines, ""]))


@contextmanager
def create_harness(methods: tuple[str, ...]) -> Iterator[Harness]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="dist-glue-benchmark-") as name:
        model = create_random_model("t5-large" if torch.cuda.is_available() else "t5-tiny", Path(name))
        yield Harness(model, model, create_random_glue(Path(name, "glue")), Path(name), "auto", methods, ())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_comparison", description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--methods", default=",".join(METHODS), help="separated by commas")
    arguments = parser.parse_args()
    rows: list[dict[str, Any]] = []
    with (
        create_harness(tuple(arguments.methods.split(","))) as harness,
        (arguments.output_directory / "steps.csv").open("w", buffering=1, newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(COLUMNS)

        def record_row(row: dict[str, Any]) -> list[object]:
            rows.append(row)
            cells = [f"{cell:.2f}" if isinstance(cell := row.get(column, ""), float) else cell for column in COLUMNS]
            writer.writerow(cells)
            return cells

        versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
        title = f"{Path(harness.model).name} on {get_device_name(harness.device)}, {versions}"
        print_table(title, COLUMNS, map(record_row, compare_methods(harness)))
        slowest = min((row for row in rows if row.get("streamed") is False), key=lambda row: row["speedup"])
        case = Case(slowest["method"], slowest["task"], slowest["cached"])
        write_profile(harness, case, arguments.output_directory / "profile.txt")


if __name__ == "__main__":
    main()
