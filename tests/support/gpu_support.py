"""Launches `gpu_driver.py`, and reads what it observed."""

import json
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from support.launching import Ranks
from support.outputs import get_only_run, read_losses

GPU_DRIVER = str(Path(__file__).with_name("gpu_driver.py"))


@dataclass(frozen=True)
class Outcome:
    output_directory: Path

    @property
    def raw_observations(self):
        return json.loads((self.output_directory / "observations0.json").read_text())

    @property
    def observations(self):
        assert "error" not in self.raw_observations, self.raw_observations["error"]
        return self.raw_observations

    @property
    def steps(self):
        return [Counter(step) for step in self.observations["steps"]]

    @property
    def totals(self):
        return Counter(self.observations["totals"])

    @property
    def run_directory(self):
        assert self.observations
        return get_only_run(self.output_directory)

    @property
    def losses(self):
        return read_losses(self.run_directory)

    @property
    def gradients(self):
        assert self.observations
        tensors = load_file(self.output_directory / "gradients0")
        return [tensors[str(step)] for step in range(len(tensors))]


def launch_gpu_cases(root, cases, rank_count=1, launch_count=1):
    """Divide `cases`, which maps names to settings, among parallel launches. Return an Outcome for each name."""
    paths = {name: {"output": root / name, "cache_dir": root / name / "cache"} for name in cases}
    case_list = [paths[name] | case for name, case in cases.items()]
    with ExitStack() as stack:
        jobs = []
        for index in range(launch_count):
            file = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
            file.write_text(json.dumps(case_list[index::launch_count], default=str))
            jobs.append(stack.enter_context(Ranks(rank_count, [sys.executable, GPU_DRIVER, file])))
        for job in jobs:
            assert job.wait() == [0] * rank_count, job.output
    return {name: Outcome(root / name) for name in cases}
