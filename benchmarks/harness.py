"""What the sections have in common: the inputs, running our trainer, and printing a table."""

import contextlib
import csv
import io
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

import torch

from dist_glue import train
from dist_glue.config.settings import Settings
from dist_glue.runtime.hardware import resolve_compute_dtype
from dist_glue.training.run import Run
from dist_glue.training.trainer import StepOutput, Trainer

SIDE_METHODS = ("sherl", "lst", "unipt", "mp-ismoe-sherl", "mp-ismoe-unipt")
PEFT_METHODS = ("lora", "adapter", "bitfit", "full", "prompt")
TASKS = ("cola", "mrpc", "mnli")
REPEAT_COUNT = 3


@dataclass
class Harness:
    model: str
    large_model: str
    data: str
    scratch_directory: Path
    precision: str
    methods: tuple[str, ...]
    cores: tuple[int, ...]  # the command's CPU affinity at its start
    device: torch.device = field(default_factory=lambda: torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    task: str = "qqp"  # of the comparisons with a peer
    model_directory: Path | None = None  # for random models that outlive the command
    _job_indices: itertools.count = field(default_factory=itertools.count)

    @property
    def compute_dtype(self) -> torch.dtype:
        return resolve_compute_dtype(self.precision, self.device)

    @property
    def uncached_epoch_count(self) -> int:
        """A GPU spends its first epoch on warm-up, as its peer does."""
        return 3 if self.device.type == "cuda" else 1

    @property
    def cache_directory(self) -> Path:
        return self.scratch_directory / "cache"

    def create_settings(self, **overrides: Any) -> dict[str, Any]:
        paths = {"output": self.scratch_directory / f"runs{next(self._job_indices)}", "cache_dir": self.cache_directory}
        defaults = {"model": self.model, "data": self.data, "precision": self.precision}
        if overrides.get("method") == "prompt":
            defaults["set"] = ["length=100", "head_lr=0"]  # the peer's, and the published table's
        return defaults | paths | {"splits": "dev", "max_eval_examples": 4} | overrides

    def run_job(self, **overrides: Any) -> Path:
        """Return the directory of the job's first run."""
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return train.run(Settings.from_values(self.create_settings(**overrides)))[0]

    def measure_seconds(self, function: Callable[[], object]) -> float:
        def read_clock() -> float:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter()

        start_time = read_clock()
        function()
        return read_clock() - start_time

    def measure_in_turn(self, *functions: Callable[[], object]) -> list[float]:
        """Return each function's median time. They alternate, so that a change of load affects all of them."""
        rounds = [[self.measure_seconds(function) for function in functions] for _ in range(REPEAT_COUNT)]
        return [median(seconds) for seconds in zip(*rounds, strict=True)]


@contextlib.contextmanager
def wrap_steps(get_context: Callable[[int], contextlib.AbstractContextManager]) -> Iterator[None]:
    """Run each training step within `get_context(step)`, and save no checkpoint, which for `full` takes 9 GB."""
    run_step = Trainer._run_step

    def run_wrapped_step(trainer: Trainer) -> StepOutput:
        with get_context(trainer.step):
            return run_step(trainer)

    with patch.object(Trainer, "_run_step", run_wrapped_step), patch.object(Run, "save_checkpoint"):
        yield


def format_comparison(seconds: float, peer_seconds: float) -> list[str]:
    return [f"{seconds:,.1f}", f"{peer_seconds:,.1f}", f"{peer_seconds / seconds:.2f}x"]


def read_step_seconds(run_directory: Path) -> list[float]:
    with (run_directory / "steps.csv").open() as stream:
        return [float(row["seconds"]) for row in csv.DictReader(stream)]


def compute_mean_step_seconds(run_directory: Path, epoch_count: int | None = None) -> float:
    """Use the fastest epoch after the first, which warms up and captures the graphs; or else the only epoch."""
    seconds_by_epoch = defaultdict(list)
    with (run_directory / "steps.csv").open() as stream:
        for row in csv.DictReader(stream):
            seconds_by_epoch[row["epoch"]].append(float(row["seconds"]))
    means = [mean(seconds) for seconds in seconds_by_epoch.values()][:epoch_count]
    return min(means[1:] or means)


def format_train_command(settings: dict[str, Any]) -> list[str]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "dist_glue.train", *flags]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, each row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
