"""A streamed backbone: its peak of tensors, its time beside a resident one, and the resident set under --device-gb."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.harness import SIDE_METHODS, Harness, format_train_command, print_table
from benchmarks.memory import measure_method_peak
from benchmarks.synthetic import create_random_glue, create_random_model
from dist_glue.runs.execution import get_peak_bytes
from dist_glue.runs.records import RunRecord
from dist_glue.runtime.device_memory import GIB
from dist_glue.utils.text import convert_to_memory_unit

POLL_INTERVAL_SECONDS = 0.02
# Backbone, method, --device-gb, task, and the rows of each of three steps.
RESIDENT_JOBS = (
    ("t5-3b", "sherl", 2, "mrpc", 32),
    ("t5-3b", "lora", 2, "mrpc", 16),
    ("t5-11b", "sherl", 4, "cola", 32),
)


def measure_streamed_memory(harness: Harness) -> None:
    def measure_methods() -> Iterator[list[str]]:
        for method in (method for method in harness.methods if method != "full"):
            peak, planned, record = measure_method_peak(harness, harness.large_model, method, stream_backbone=True)
            tokens = f"{int(record.execution['max_tokens']):,}"
            yield [method, tokens, f"{convert_to_memory_unit(peak):.2f}", f"{planned / peak - 1:+.0%}"]

    print_table("Streamed, in MiB/1000", ["Method", "Token budget", "Peak", "`plan`'s error"], measure_methods())


def measure_streamed_time(harness: Harness) -> None:
    """Whole jobs from an empty cache, in the order resident, streamed, streamed, resident."""

    def measure_job(method: str, streams: bool) -> float:
        shutil.rmtree(harness.cache_directory, ignore_errors=True)
        job = {"model": harness.large_model, "method": method, "tasks": "mrpc", "stream_backbone": streams}
        row_count = 1000 if harness.device.type == "cuda" else 100 if method in SIDE_METHODS else 50
        # Two epochs of a side method, so that MP-ISMoE requantizes.
        job |= {"max_train_examples": row_count, "epochs": 2 if method in SIDE_METHODS else 1}
        return harness.measure_seconds(partial(harness.run_job, **job))

    def measure_methods() -> Iterator[list[str]]:
        harness.run_job(model=harness.large_model, tasks="mrpc", max_train_examples=2, max_steps=1)  # warms up
        for method in (method for method in harness.methods if method != "full"):
            seconds = [measure_job(method, streams) for streams in (False, True, True, False)]
            resident, streamed = min(seconds[0], seconds[3]), min(seconds[1:3])
            yield [method, f"{resident:.1f}", f"{streamed:.1f}", f"{streamed / resident:.2f}x"]

    print_table("A job on MRPC, in seconds", ["Method", "Resident", "Streamed", "Ratio"], measure_methods())


def measure_resident_peak(command: list[str]) -> int:
    """Poll the kernel's high-water mark. Its value at exit covers only the last phase, as a job resets it for each."""
    peak_bytes, environment = 0, os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):  # it has just exited
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_bytes = max(peak_bytes, 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0]))
            time.sleep(POLL_INTERVAL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak_bytes


def measure_resident(harness: Harness) -> None:
    data = create_random_glue(harness.scratch_directory / "random-rows")

    def measure_jobs() -> Iterator[list[object]]:
        for name, method, device_gb, task, batch_size in (job for job in RESIDENT_JOBS if job[1] in harness.methods):
            model = create_random_model(name, harness.model_directory or harness.scratch_directory)
            job = {"model": model, "method": method, "data": data, "tasks": task, "device_gb": device_gb}
            job |= {"labels": "digits", "batch_size": batch_size, "max_train_examples": 3 * batch_size, "epochs": 1}
            settings = harness.create_settings(**job, max_eval_examples=16)
            polled_bytes = measure_resident_peak(format_train_command(settings))
            record = RunRecord.load(next(settings["output"].glob("*/")))
            peak_gib = max(polled_bytes, get_peak_bytes(record)) / GIB
            tokens = f"{int(record.execution['max_tokens']):,}"
            yield [name, method, task, batch_size, device_gb, tokens, f"{peak_gib:.2f}"]

    header = ["Backbone", "Method", "Task", "Batch", "`--device-gb`", "Token budget", "Resident peak, GiB"]
    print_table("Three steps on a CPU, with random weights", header, measure_jobs())
