"""Runs `plan` and a short training job with the same settings."""

import torch

from benchmarks.memory import measure_tensor_peak
from dist_glue.config.settings import Settings
from dist_glue.planning.table import plan_methods
from dist_glue.runtime.device_memory import measure_device_memory
from support.driver import run_case
from support.launching import SMALL


def estimate_and_measure(method, output_directory, **overrides):
    """Return the estimate, the measured peak of allocated tensors, and the run's record, on T5-small."""
    settings = {
        "model": SMALL,
        "tasks": "sample",
        "method": method,
        "max_steps": 3,
        "max_tokens": 1024,
        "precision": "fp32",
    }
    settings |= {"output": output_directory, "cache_dir": output_directory / "cache", "cache_gb": 1} | overrides
    device = torch.device("cpu")
    peak, record = measure_tensor_peak(lambda: run_case(settings)[0], device)
    estimate = plan_methods(Settings.from_values(settings), 1, measure_device_memory(device, None))[method].estimate
    return estimate, peak, record
