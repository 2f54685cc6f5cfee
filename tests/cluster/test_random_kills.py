"""A job that is killed at a random time resumes to the results of an uninterrupted job."""

import os
import random
from functools import partial

import pytest
from support.driver import run_case
from support.interruption import (
    assert_equal_outputs,
    create_resumable_case,
    kill_job_after_delay,
    kill_job_during_write,
)

from dist_glue.runs.records import RunRecord

KILL_COUNT = int(os.environ.get("DIST_GLUE_TEST_KILLS", "3"))  # for each method


@pytest.mark.parametrize("method", ["sherl", "mp-ismoe-sherl", "full"])
def test_resume_after_sigkill_at_random_times(tiny_model, tmp_path, method):
    create_case, rng = partial(create_resumable_case, tiny_model, tmp_path, method=method), random.Random(method)
    (uninterrupted,) = run_case(create_case("uninterrupted"))
    for index in range(KILL_COUNT):
        case = create_case(f"killed{index}")
        if index % 5 == 0:
            kill_job_during_write(case, "checkpoint", rng.randint(1, 4))
        elif index % 5 == 1:
            kill_job_during_write(case, *(("weights", 1) if method == "full" else (".taps", rng.randint(1, 4))))
        else:
            kill_job_after_delay(case, rng.uniform(0.05, 0.9) * RunRecord.load(uninterrupted).seconds)
        run_case(case)
        assert_equal_outputs(case["output"], uninterrupted.parent)
