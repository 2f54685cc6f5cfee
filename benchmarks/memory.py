"""The peak of allocated tensors over a complete run on 100 rows of 128 tokens, against the paper's and `plan`'s."""

import gc
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Harness, print_table
from benchmarks.synthetic import create_random_glue
from dist_glue.config.settings import Settings
from dist_glue.models.loading import PretrainedWeights
from dist_glue.planning.table import plan_methods
from dist_glue.reporting.published import get_published_figures
from dist_glue.runs.records import RunRecord
from dist_glue.runtime.device_memory import measure_device_memory
from dist_glue.utils.text import convert_to_memory_unit


def measure_allocation_peak(function: Callable[[], object], device: torch.device) -> int:
    """A GPU's allocator tracks its peak. On a CPU the profiler records every allocation, even inside kernels."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = [
        (event.start_ns(), event.nbytes()) for event in profile.kineto_results.events() if event.name() == "[memory]"
    ]
    return max(accumulate(size for _, size in sorted(events)))


def measure_tensor_peak(train: Callable[[], Path], device: torch.device) -> tuple[int, RunRecord]:
    """On a GPU a job resets the allocator's peak for each phase, so its record has the figure."""
    directories: list[Path] = []
    peak_bytes = measure_allocation_peak(lambda: directories.append(train()), device)
    record = RunRecord.load(directories[0])
    return max(peak.peak_bytes for peak in record.memory) if device.type == "cuda" else peak_bytes, record


def measure_method_peak(harness: Harness, model: str, method: str, **overrides: Any) -> tuple[int, float, RunRecord]:
    """Return the measured peak, `plan`'s estimate of it, and the run's record."""
    if not (data := harness.scratch_directory / "long-rows").exists():
        create_random_glue(data, length=128)
    shutil.rmtree(harness.cache_directory, ignore_errors=True)
    job = {"model": model, "method": method, "data": data, "tasks": "cola", "max_length": 128}
    # New labels, as on a user's file: digits on a T5, and otherwise a linear head with the ensemble.
    job |= {"labels": "digits"} if PretrainedWeights(model).backbone.language_head else {"ensemble": True}
    job |= {"max_train_examples": 100, "max_eval_examples": 16, "max_steps": 2 if harness.device.type == "cpu" else 4}
    job |= overrides
    peak, record = measure_tensor_peak(partial(harness.run_job, **job), harness.device)
    settings = Settings.from_values(harness.create_settings(**job))
    plan = plan_methods(settings, 1, measure_device_memory(harness.device, None))[method]
    return peak, plan.estimate.peak_bytes, record


def measure_memory(harness: Harness) -> None:
    def measure_methods(model: str) -> Iterator[list[str]]:
        published = get_published_figures([model])
        for method in harness.methods:
            if published and method not in published:
                continue
            peak, planned, record = measure_method_peak(harness, model, method)
            measured_sizes = (convert_to_memory_unit(peak), convert_to_memory_unit(record.inference_bytes))
            published_sizes = published[method][1:3] if published else (torch.nan, torch.nan)
            cells = []
            for size, published_size in zip(measured_sizes, published_sizes, strict=True):
                cells += [f"{size:.2f}", published_size, f"{size / published_size:.2f}"]
            yield [Path(model).name, method, *cells, f"{planned / peak - 1:+.0%}"]

    comparison = ["Published", "Ratio"]
    header = ["Backbone", "Method", "Peak", *comparison, "Weights at inference", *comparison, "`plan`'s error"]
    models = dict.fromkeys((harness.model, harness.large_model))
    print_table("Memory, in MiB/1000", header, (row for model in models for row in measure_methods(model)))
