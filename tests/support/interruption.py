"""Interrupts jobs, and compares the resumed runs with uninterrupted ones."""

import json
import signal
import sys
import time
from pathlib import Path

from support.launching import KILLER, Ranks, create_driver_command, wait_until
from support.outputs import assert_equal_weights, get_only_run, read_csv, read_losses, read_scalars

STEP_COUNT = 12


def create_resumable_case(model, root, name, **overrides):
    """Four steps for each epoch, each of several micro-batches. The output and the cache are in `root / name`."""
    data = {"tasks": "sample", "max_train_examples": 40, "max_eval_examples": 10, "batch_size": 10, "max_tokens": 70}
    paths = {"output": root / name, "cache_dir": root / name / "cache", "cache_gb": 1}
    return {"model": model, "max_steps": STEP_COUNT, "save_every": 3} | data | paths | overrides


def kill_job_during_write(case, name_substring, write_number):
    with Ranks(1, [sys.executable, KILLER, json.dumps(case, default=str), name_substring, str(write_number)]) as job:
        assert job.wait() == [-signal.SIGKILL], job.output


def kill_job_after_delay(case, delay_seconds):
    """The delay starts when the run's directory is created, as the job has no state before that."""
    with Ranks(1, create_driver_command([case])) as job:
        wait_until(lambda: any(case["output"].glob("*/")))
        time.sleep(delay_seconds)
        job.processes[0].kill()
        # Under a varying load, the job may finish before the delay expires.
        assert job.wait() in ([-signal.SIGKILL], [0]), job.output


def assert_equal_outputs(actual_output, expected_output):
    actual, expected = get_only_run(actual_output), get_only_run(expected_output)
    assert_equal_weights(actual, expected)
    assert read_losses(actual) == read_losses(expected)
    assert [int(row["step"]) for row in read_csv(actual / "steps.csv")] == list(range(1, STEP_COUNT + 1))
    assert read_scalars(actual)["sample/train/loss"] == read_scalars(expected)["sample/train/loss"]
    assert len(read_scalars(actual)["sample_final/dev/score"]) == 1
    assert read_csv(actual / "evaluations.csv") == read_csv(expected / "evaluations.csv")
    assert read_csv(Path(actual_output, "metrics.csv")) == read_csv(Path(expected_output, "metrics.csv"))
    assert [len(read_csv(Path(actual_output, name))) for name in ("runs.csv", "memory.csv")] == [1, 4]
    assert _list_name_prefixes(actual) == _list_name_prefixes(expected)


def _list_name_prefixes(directory):
    """The name of a TensorBoard event file ends with a timestamp."""
    return sorted(path.name[:10] for path in directory.iterdir())
