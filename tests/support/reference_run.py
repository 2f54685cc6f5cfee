"""A run on one process, whose losses each launcher must reproduce after it resumes from an early checkpoint."""

import shutil

import pytest

from dist_glue.runs.records import RunRecord
from support.launching import EXACT, format_flags, launch
from support.outputs import get_only_run, read_losses

STEP_COUNT, RESUME_STEP = 80, 2


class ReferenceRun:
    def __init__(self, model, directory):
        settings = {"model": model, "tasks": "sample", "method": "sherl", "batch_size": 8, "max_steps": STEP_COUNT}
        settings |= EXACT
        self.flags = format_flags(**settings, cache_dir="cache", output="my runs")
        self.stopped_directory = directory / "stopped"
        stopped_case = settings | {"output": self.stopped_directory, "fault": ["stop", 0, RESUME_STEP]}
        launch(1, [settings | {"output": directory / "complete"}, stopped_case])
        self.losses = read_losses(get_only_run(directory / "complete"))

    def copy_stopped_run(self, working_directory):
        return ResumedRun(shutil.copytree(self.stopped_directory, working_directory / "my runs"), self.losses)


class ResumedRun:
    def __init__(self, output_directory, expected_losses):
        self.directory, self.expected_losses = get_only_run(output_directory), expected_losses

    def has_passed_step(self, step):
        return (self.directory / "steps.csv").read_text().count("\n") - 1 > step

    def has_trained(self):
        """Whether it has run enough steps for a wrong update to change the losses."""
        return self.has_passed_step(RESUME_STEP + 6)

    def check_progress(self, world_size, status):
        """Return the number of logged steps."""
        record, losses = RunRecord.load(self.directory), read_losses(self.directory)
        assert (record.world_size, record.status) == (world_size, status)
        assert losses == pytest.approx(self.expected_losses[: len(losses)], rel=1e-3)
        return len(losses)

    def check_stopped(self, world_size=2):
        """Return the last step, which must have a checkpoint."""
        step = self.check_progress(world_size, "running")
        assert step > RESUME_STEP
        assert (self.directory / f"checkpoint-{step:09}.safetensors").exists()
        return step

    def check_finished(self, world_size=2):
        assert self.check_progress(world_size, "finished") == STEP_COUNT


def assert_contains_only_cache(working_directory):
    assert [path.name for path in working_directory.iterdir()] == ["cache"]
