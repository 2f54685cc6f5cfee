"""Two ranks against one, and the bytes that each stage stores and sends against the formulas of `plan`."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.harness import Harness, compute_mean_step_seconds, format_train_command, print_table, read_step_seconds
from dist_glue.config.settings import Settings
from dist_glue.planning.table import plan_methods
from dist_glue.runs.records import RunRecord, list_run_directories
from dist_glue.runtime.device_memory import measure_device_memory


def launch_ranks(harness: Harness, rank_count: int, **overrides: Any) -> Path:
    """Run each rank on a separate core or GPU, and return the run's directory."""
    settings = harness.create_settings(**overrides)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"WORLD_SIZE": str(rank_count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    processes = []
    for rank in range(rank_count):
        environment = os.environ | job | {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"}
        processes.append(subprocess.Popen(format_train_command(settings), env=environment, stdout=subprocess.DEVNULL))
        if harness.device.type == "cpu":
            os.sched_setaffinity(processes[-1].pid, {harness.cores[rank % len(harness.cores)]})
    if any(process.wait() for process in processes):
        sys.exit("a rank failed")
    return list_run_directories(settings["output"])[0]


def read_weight_bytes(run_directory: Path) -> int:
    return max(peak.weight_bytes for peak in RunRecord.load(run_directory).memory)


def measure_ranks(harness: Harness) -> None:
    cases = {
        "`sherl`, MRPC, no cache": {"tasks": "mrpc", "max_train_examples": 800, "epochs": 1, "cache_gb": 0},
        "`lora`, MRPC": {"method": "lora", "tasks": "mrpc", "max_train_examples": 300, "epochs": 1},
    }

    def measure_cases() -> Iterator[list[str]]:
        for name, job in cases.items():
            if job.get("method", "sherl") not in harness.methods:
                continue
            layouts = ((1, {}), (2, {}), (2, {"zero": 3}))
            run_directories = [launch_ranks(harness, rank_count, **stage, **job) for rank_count, stage in layouts]
            one_rank_seconds, *two_rank_seconds = map(compute_mean_step_seconds, run_directories)
            ratios = (f"{one_rank_seconds / seconds:.2f}x" for seconds in two_rank_seconds)
            weight_fraction = read_weight_bytes(run_directories[-1]) / read_weight_bytes(run_directories[0])
            yield [name, f"{one_rank_seconds:.2f}", *ratios, f"{weight_fraction:.0%}"]

    header = ["Job", "One rank, s a step", "Two, default stage", "Two, stage 3", "Weights on each at stage 3"]
    print_table("Throughput of two ranks against one", header, measure_cases())


def measure_cached_ranks(harness: Harness) -> None:
    job = {"tasks": "mrpc", "max_train_examples": 400, "epochs": 5, "cache_gb": 4}
    two, one = (compute_mean_step_seconds(launch_ranks(harness, rank_count, **job)) for rank_count in (2, 1))
    row = [f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}x"]
    print_table("SHERL's cached steps on MRPC", ["One rank, s", "Two", "Speedup"], [row])


def measure_gathers(harness: Harness) -> None:
    """With one row on each rank and a tiny budget, every step gathers every block once."""
    job = {"tasks": "mrpc", "batch_size": 2, "max_tokens": 8, "max_steps": 10, "cache_gb": 0}
    unsharded, sharded = (median(read_step_seconds(launch_ranks(harness, 2, zero=stage, **job))) for stage in (0, 3))
    row = [f"{seconds:.2f}" for seconds in (unsharded, sharded, sharded - unsharded)]
    print_table("Gathering the backbone on two ranks", ["Stage 0, s a step", "Stage 3", "Difference"], [row])


def measure_traffic(harness: Harness) -> None:
    """Bytes over loopback in a run of six steps minus those in a run of one. Nothing else may be using it."""
    if harness.device.type == "cuda":
        print("\n`traffic` counts loopback bytes, which NCCL bypasses. Run it with CUDA_VISIBLE_DEVICES=")
        return

    def count_sent_bytes(**job: Any) -> tuple[int, Path]:
        initial_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        run_directory = launch_ranks(harness, 2, **job)
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - initial_bytes, run_directory

    def measure_cases() -> Iterator[list[str]]:
        for method, stage in (("full", 0), ("full", 1), ("full", 2), ("full", 3), ("lora", 3), ("sherl", 3)):
            job = {"method": method, "zero": stage, "tasks": "cola", "max_tokens": 512, "cache_gb": 0}
            (one_step_bytes, _), (six_step_bytes, run_directory) = (
                count_sent_bytes(**job, max_steps=1),
                count_sent_bytes(**job, max_steps=6),
            )
            settings = Settings.from_values(harness.create_settings(**job))
            planned = plan_methods(settings, 2, measure_device_memory(harness.device, None))[method].estimate
            sizes = (
                read_weight_bytes(run_directory),
                planned.weight_bytes,
                (six_step_bytes - one_step_bytes) / 5 / 2,
                planned.sent_bytes,
            )
            yield [method, str(stage), *(f"{size / 2**20:,.0f}" for size in sizes)]

    print_table(
        "Each of two ranks, in MiB",
        ["Method", "Stage", "Weights", "Formula", "Sent in a step", "Formula"],
        measure_cases(),
    )
