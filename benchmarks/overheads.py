"""The time outside the training steps, measured through the commands that users call."""

import csv
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import xxhash

from benchmarks.harness import Harness, format_train_command, print_table, read_step_seconds
from benchmarks.speed import load_encoded_task
from dist_glue.data.glue_layout import OFFICIAL_TASKS
from dist_glue.data.sampler import TokenBatchSampler, create_epoch_batches
from dist_glue.features import cache_reader
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runs.checkpoints import TrainerState, load_checkpoint, load_tensors, save_checkpoint
from dist_glue.runs.records import STEP_COLUMNS, WEIGHTS_FILE, RunRecord

COMMAND = [sys.executable, "-m", "dist_glue"]


def measure_command(*command: object, expected_code: int = 0) -> tuple[float, float]:
    """Return the wall-clock seconds, and the resident peak in MiB."""
    # A child's peak starts from its parent's size, so a small intermediate process starts it.
    probe = (
        "import resource, subprocess, sys; code = subprocess.run(sys.argv[1:], capture_output=True).returncode; "
        "print(code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start_time = time.perf_counter()
    code, peak = map(int, subprocess.check_output([sys.executable, "-c", probe, *map(str, command)]).split())
    if code != expected_code:
        sys.exit(f"{command} exited with {code}; expected {expected_code}")
    return time.perf_counter() - start_time, peak / 1024


def measure_overheads(harness: Harness) -> None:
    def measure_cases() -> Iterator[tuple[str, float]]:
        yield "`train --help`", measure_command(*COMMAND, "train", "--help")[0]
        yield "A bad flag's error", measure_command(*COMMAND, "train", "--method", "none", expected_code=2)[0]
        settings = harness.create_settings(tasks="cola", max_steps=1, max_train_examples=4)
        yield "`train`, start to end, for one step of four rows", measure_command(*format_train_command(settings))[0]
        yield "`plan`, all methods", measure_command(*COMMAND, "plan", "--device-gb", 8, "--model", harness.model)[0]
        run_directory = next(settings["output"].glob("*/"))
        yield (
            "`report` on 100 runs of 2,000 steps",
            measure_command(*COMMAND, "report", _write_hundred_runs(run_directory))[0],
        )
        yield from _measure_full_mnli(harness)
        yield from _measure_checkpoints(harness, run_directory)
        job = {"tasks": "cola", "max_steps": 2, "max_train_examples": 32, "cache_gb": 0, "method": "mp-ismoe-sherl"}
        baseline, requantized = (
            RunRecord.load(harness.run_job(**job, set=f"requantise_percent={percent}")) for percent in (0, 10)
        )
        yield "MP-ISMoE: learning the noise and requantizing", requantized.seconds - baseline.seconds

    print_table("Outside the steps", ["", "Seconds"], ((name, f"{seconds:.2f}") for name, seconds in measure_cases()))


def measure_checksums(harness: Harness) -> None:
    """The time that verifying cached rows takes, relative to the steps that read them."""

    def measure_method(method: str) -> list[str]:
        durations = []

        def hash_row(contents: memoryview) -> int:
            start_time = time.perf_counter()
            digest = xxhash.xxh3_64_intdigest(contents)
            durations.append(time.perf_counter() - start_time)
            return digest

        job = {"method": method, "tasks": "mrpc", "max_train_examples": 200, "epochs": 3, "cache_gb": 4}
        with patch.object(cache_reader, "xxhash", SimpleNamespace(xxh3_64_intdigest=hash_row)):
            step_seconds = sum(read_step_seconds(harness.run_job(**job)))
        return [f"`{method}`", f"{sum(durations) / step_seconds:.2%}"]

    print_table(
        "Checksums of cached features", ["Method", "Of a cached step"], map(measure_method, ("sherl", "lst", "unipt"))
    )


def measure_long_files(harness: Harness) -> None:
    run_directory = harness.run_job(tasks="cola", max_steps=1, max_train_examples=4)
    texts = load_encoded_task(harness.model, harness.data, "cola", None)[0].train.texts[0]

    def measure_predict(row_count: int) -> list[str]:
        input_path = harness.scratch_directory / f"rows{row_count}.csv"
        with input_path.open("w", newline="") as stream:
            csv.writer(stream).writerows(
                [["sentence"], *([texts[index * 7 % len(texts)]] for index in range(row_count))]
            )
        seconds, peak = measure_command(
            *COMMAND, "predict", run_directory, "--input", input_path, "--output", harness.scratch_directory / "out.csv"
        )
        return [f"{row_count:,}", f"{seconds:.1f}", f"{peak:,.0f}"]

    print_table(
        "`predict`, start to end", ["Rows", "Seconds", "Resident peak, MiB"], map(measure_predict, (2_500, 25_000))
    )


def _write_hundred_runs(run_directory: Path) -> Path:
    output_directory, record = run_directory.parent.with_name("hundred"), RunRecord.load(run_directory)
    steps = "step,epoch,loss,lr,seconds,tokens\n" + "".join(
        f"{step},1,{1 / step},0.001,0.1,1500\n" for step in range(1, 2001)
    )
    for index in range(100):
        (directory := output_directory / str(index)).mkdir(parents=True)
        replace(record, run_id=str(index), seed=index // 8, task=list(OFFICIAL_TASKS)[index % 8]).save(directory)
        (directory / "steps.csv").write_text(steps)
    return output_directory


def _measure_full_mnli(harness: Harness) -> Iterator[tuple[str, float]]:
    data, row_count = (
        load_encoded_task(harness.model, harness.data, "mnli", None)[0],
        OFFICIAL_TASKS["mnli"].sizes["train"],
    )
    texts = data.train.select_rows(np.arange(row_count) % len(data.train)).texts
    pretrained = PretrainedWeights(harness.model)
    pretrained.tokenizer  # noqa: B018 (loaded outside the timing)
    start_time = time.perf_counter()
    lengths = pretrained.encode_texts(data.task, texts, 512, "longest").lengths
    yield f"Tokenizing {row_count:,} rows of MNLI", time.perf_counter() - start_time
    sampler = TokenBatchSampler(0, (0,) * 8, 2048)
    yield (
        "Sampling an epoch of them for 8 ranks",
        harness.measure_seconds(
            lambda: [
                sampler.split_batch(batch, lengths) for batch in create_epoch_batches(np.arange(row_count), 100, 0, 0)
            ]
        ),
    )


def _measure_checkpoints(harness: Harness, run_directory: Path) -> Iterator[tuple[str, float]]:
    full_weights = {name: torch.rand(shape) for name, shape in PretrainedWeights(harness.model).tensor_shapes.items()}
    for method, weights in {"sherl": load_tensors(run_directory / WEIGHTS_FILE)[0], "full": full_weights}.items():
        (directory := harness.scratch_directory / method).mkdir()
        optimizer_state = {f"{kind}/{name}": tensor.clone() for name, tensor in weights.items() for kind in "ab"}
        history = [(0.0,) * (len(STEP_COLUMNS) + 1)]  # a valid checkpoint has a row for each step
        state = TrainerState(1, history=history, weights=weights, optimizer_state=optimizer_state)
        yield f"Saving a checkpoint of `{method}`", harness.measure_seconds(partial(save_checkpoint, directory, state))
        yield "Reading and checking it", harness.measure_seconds(partial(load_checkpoint, directory, print))
        shutil.rmtree(directory)
