"""Steps and epochs beside the tuned peer's, and the throughput of features."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from statistics import mean, median
from typing import Any

import numpy as np
import torch

from benchmarks.harness import (
    REPEAT_COUNT,
    SIDE_METHODS,
    TASKS,
    Harness,
    compute_mean_step_seconds,
    format_comparison,
    print_table,
    read_step_seconds,
    wrap_steps,
)
from benchmarks.memory import measure_allocation_peak, measure_tensor_peak
from benchmarks.peer import Peer, TokenRows
from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.examples import TaskData
from dist_glue.data.sampler import split_by_token_budget
from dist_glue.data.splits import load_task
from dist_glue.features.loader import FeatureLoader
from dist_glue.inference.saved_run import SavedRun
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runs.records import RunRecord
from dist_glue.training.precision_choice import MIN_ROW_COUNT

BATCH_SIZE = 100
NO_REQUANTIZATION = {"set": "requantise_percent=0"}  # it happens once in a run, and is timed separately


def count_timed_rows(harness: Harness, task: str) -> int:
    return 3000 if harness.device.type == "cuda" else 400 if task == "cola" else 200


@cache
def load_encoded_task(model: str, source: str, task: str, row_count: int | None) -> tuple[TaskData, TokenizedDataset]:
    data = load_task(task, source, ("dev",), row_count, 4)
    return data, PretrainedWeights(model).encode_texts(data.task, data.train.texts, 512, "longest")


def create_peer_batches(harness: Harness, task: str, row_count: int | None) -> list[TokenRows]:
    """Return as many rows and tokens as ours has. In a complete training set, sorted batches have almost no padding."""
    dataset = load_encoded_task(harness.model, harness.data, task, row_count)[1]
    rows = np.split(dataset.input_ids, dataset.starts[1:])[:BATCH_SIZE]
    lengths = [round(part.mean()) for part in np.array_split(np.sort(dataset.lengths), len(dataset) // BATCH_SIZE)]
    return [[np.resize(row, length).tolist() for row in rows] for length in lengths]


def create_step_job(harness: Harness, method: str, step_count: int) -> dict[str, Any]:
    """Each step is one epoch of the same rows, with no cache."""
    job = {
        "method": method,
        "tasks": harness.task,
        "max_train_examples": BATCH_SIZE,
        "epochs": step_count,
        "cache_gb": 0,
    }
    return job | {"average_weights": False} | (NO_REQUANTIZATION if method.startswith("mp-") else {})


def create_peer_step(harness: Harness, method: str) -> tuple[Peer, Callable[[], object]]:
    """A side method's peer runs only the backbone's forward pass."""
    peer = Peer(harness, "frozen" if method in SIDE_METHODS else method)
    inputs = peer.create_inputs(create_peer_batches(harness, harness.task, BATCH_SIZE)[0])
    return peer, partial(peer.run_backbone if method in SIDE_METHODS else peer.train_step, *inputs)


def measure_steps(harness: Harness) -> None:
    warmup_count = 3 if harness.device.type == "cuda" else 1  # a GPU also captures its graphs

    def measure_method(method: str) -> list[str]:
        (_, run_peer_step), peer_seconds = create_peer_step(harness, method), []

        @contextmanager
        def alternate_with_peer(step: int) -> Iterator[None]:
            yield
            peer_seconds.append(harness.measure_seconds(run_peer_step))

        with wrap_steps(alternate_with_peer):
            seconds = read_step_seconds(
                harness.run_job(**create_step_job(harness, method, warmup_count + REPEAT_COUNT))
            )
        return [method, *format_comparison(*(median(each[warmup_count:]) for each in (seconds, peer_seconds)))]

    header = ["Method", "Ours, s", "Peer, s", "Speedup"]
    print_table(f"A step on {harness.task}", header, map(measure_method, harness.methods))


def measure_peaks(harness: Harness) -> None:
    """Over two steps, as the second holds the optimizer's state."""

    def measure_method(method: str) -> list[str]:
        train = partial(harness.run_job, **create_step_job(harness, method, step_count=2))
        peak_bytes = measure_tensor_peak(train, harness.device)[0]
        peer, run_peer_step = create_peer_step(harness, method)
        weight_bytes = sum(parameter.nbytes for parameter in peer.model.parameters())

        def run_peer_steps() -> None:
            run_peer_step()
            run_peer_step()

        peer_bytes = weight_bytes + measure_allocation_peak(run_peer_steps, harness.device)
        return [method, *(f"{size / 2**30:.2f}" for size in (peak_bytes, peer_bytes))]

    header = ["Method", "Ours, GiB", "Peer, GiB"]
    print_table(f"The peak of tensors on {harness.task}", header, map(measure_method, harness.methods))


def measure_epochs(harness: Harness) -> None:
    """SHERL on all of CoLA from an empty cache. The run has three epochs, and the last two are extrapolated to 19."""
    shutil.rmtree(harness.cache_directory, ignore_errors=True)
    run_directory = harness.run_job(method="sherl", tasks="cola", labels="digits", epochs=3)
    step_seconds, record = read_step_seconds(run_directory), RunRecord.load(run_directory)
    steps_per_epoch = len(step_seconds) // 3
    later_seconds = sum(step_seconds[steps_per_epoch:]) / 2
    first_seconds = record.seconds - 2 * later_seconds  # with loading, features and every checkpoint
    batches = create_peer_batches(harness, "cola", None)
    mean_length = mean(len(batch[0]) for batch in batches)
    batch, peer = min(batches, key=lambda batch: abs(len(batch[0]) - mean_length)), Peer(harness, "sherl")
    run_peer_step = partial(peer.train_step, *peer.create_inputs(batch))
    run_peer_step()
    peer_seconds = harness.measure_in_turn(run_peer_step)[0] * steps_per_epoch
    rows = [
        ["First epoch, with loading and features", *format_comparison(first_seconds, peer_seconds)],
        ["A later epoch", *format_comparison(later_seconds, peer_seconds)],
        ["20 epochs", *format_comparison(first_seconds + 19 * later_seconds, 20 * peer_seconds)],
    ]
    print_table("SHERL on CoLA", ["", "Ours, s", "Peer, s", "Speedup"], rows)


def count_forward_flops(pretrained: PretrainedWeights, lengths: np.ndarray) -> int:
    """Count T5's useful matmuls only: those with weights, and attention's without padding."""
    config, shapes = pretrained.config, pretrained.backbone.tensor_shapes
    encoder_count, decoder_count = (
        sum(math.prod(shape) for name, shape in shapes.items() if name.startswith(stack.name) and len(shape) == 2)
        for stack in pretrained.backbone.stacks
    )
    attention_count = 2 * config.num_heads * (config.d_kv * (lengths**2).sum() + config.d_model * lengths.sum())
    return 2 * (encoder_count * lengths.sum() + decoder_count * len(lengths) + attention_count * config.num_layers)


def measure_features(harness: Harness) -> None:
    pretrained, row_count = PretrainedWeights(harness.model), 3000
    hidden_size, intermediate_size = pretrained.config.d_model, pretrained.config.d_ff
    inputs, weight = (
        torch.randn(size, hidden_size, device=harness.device).to(harness.compute_dtype)
        for size in (4096, intermediate_size)
    )
    matmul_seconds = min(harness.measure_seconds(lambda: inputs @ weight.T) for _ in range(10))
    peak_throughput = 2 * inputs.numel() * intermediate_size / matmul_seconds

    def measure_tasks() -> Iterator[list[str]]:
        run = SavedRun(harness.run_job(method="sherl", tasks="cola", max_steps=1, max_train_examples=MIN_ROW_COUNT))
        assert isinstance(run.predictor.loader, FeatureLoader)
        extractor = run.predictor.loader.extractor
        for task in TASKS:
            dataset = load_encoded_task(harness.model, harness.data, task, row_count)[1]
            windows = split_by_token_budget(np.arange(row_count), dataset.lengths, extractor.window_tokens)
            rows = windows[len(windows) // 2]
            batches, lengths = split_by_token_budget(rows, dataset.lengths, extractor.max_tokens), dataset.lengths[rows]
            offsets, vector_counts = np.zeros(row_count, np.int64), extractor.config.count_vectors(lengths)
            offsets[rows] = extractor.reserve_scratch(int(vector_counts.sum())) + vector_counts.cumsum() - vector_counts
            extract_window = partial(extractor.extract_features, dataset, batches, offsets)
            seconds = min(harness.measure_seconds(extract_window) for _ in range(3))
            throughput = count_forward_flops(pretrained, lengths) / seconds
            token_milliseconds = 1e3 * seconds / lengths.sum()
            yield [task, f"{token_milliseconds:.3f}", f"{throughput / 1e9:,.0f}", f"{throughput / peak_throughput:.0%}"]

    title = f"Computing features; one large matmul runs at {peak_throughput / 1e9:,.0f} GFLOP/s"
    print_table(title, ["Task", "ms a token", "GFLOP/s", "Fraction"], measure_tasks())


def measure_seeds(harness: Harness) -> None:
    def measure_method(method: str) -> list[str]:
        job = {
            "method": method,
            "tasks": "mnli",
            "max_train_examples": count_timed_rows(harness, "mnli"),
            "epochs": harness.uncached_epoch_count,
            "cache_gb": 0,
        }
        one_seed, three_seeds = (
            compute_mean_step_seconds(harness.run_job(**job, seeds=seeds)) for seeds in ("0", "0,1,2")
        )
        return [method, f"{one_seed:.2f}", f"{three_seeds:.2f}", f"{three_seeds / one_seed:.2f}x"]

    methods = [method for method in harness.methods if method in ("sherl", "lst", "unipt")]
    header = ["Method", "One, s a step", "Three", "Ratio"]
    print_table("Three seeds in one pass, on MNLI with no cache", header, map(measure_method, methods))
