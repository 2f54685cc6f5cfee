"""A fault on one rank terminates every rank, with a message that names the rank and the cause."""

from contextlib import ExitStack

import pytest
from support.driver import run_case
from support.launching import Ranks, create_driver_command
from support.outputs import get_only_run

from dist_glue.errors import UserError

EXIT_TIMEOUT_SECONDS = 240
# The --timeout for faults that only a timeout detects. Other faults use one above EXIT_TIMEOUT_SECONDS.
TIMEOUT_BY_FAULT = {"stall": 20, "freeze": 60}


def create_case(model, output_directory, **overrides):
    data = {"tasks": "sample", "max_train_examples": 20, "max_eval_examples": 4, "batch_size": 10}
    return data | {"model": model, "output": output_directory, "max_steps": 6} | overrides


def start_faulty_job(model, output_directory, fault, rank):
    case = create_case(model, output_directory, fault=[fault, rank, 3], timeout=TIMEOUT_BY_FAULT.get(fault, 600))
    return Ranks(2, create_driver_command([case]))


def assert_job_fails(job, output_directory, fault, message):
    live_processes = job.processes[:1] if fault == "freeze" else job.processes
    assert all(process.wait(EXIT_TIMEOUT_SECONDS) != 0 for process in live_processes)
    assert message in job.output and job.output.count("error: ") == 1
    assert ("Traceback" in job.output) == (fault == "raise")
    checkpoints = get_only_run(output_directory).glob("checkpoint-*")
    assert [path.name for path in checkpoints] == ["checkpoint-000000002.safetensors"]


@pytest.fixture(scope="module", autouse=True)
def timeout_jobs(tiny_model, tmp_path_factory):
    """Each fault's job and output directory. They start first, so that their timeouts overlap the other tests."""
    with ExitStack() as stack:
        directories = {fault: tmp_path_factory.mktemp(fault) for fault in TIMEOUT_BY_FAULT}
        yield {
            fault: (stack.enter_context(start_faulty_job(tiny_model, directory, fault, rank=1)), directory)
            for fault, directory in directories.items()
        }


@pytest.mark.parametrize(
    ("fault", "rank", "message"),
    [
        ("die", 1, "error: rank 1 died or is frozen"),
        ("die", 0, "error: rank 0 died or is frozen"),
        ("raise", 1, "error: rank 1: ZeroDivisionError: a bug"),
        ("nan", 1, "on rank 1 is not finite at step 3"),
    ],
)
def test_fault_on_one_rank_terminates_both_ranks(tiny_model, tmp_path, fault, rank, message):
    with start_faulty_job(tiny_model, tmp_path, fault, rank) as job:
        assert_job_fails(job, tmp_path, fault, message)


def test_out_of_memory_error_names_max_tokens(tiny_model, tmp_path):
    with pytest.raises(UserError, match="Lower --max-tokens"):
        run_case(create_case(tiny_model, tmp_path, fault=["out_of_memory", 0, 1]))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_infinite_gradient_with_finite_loss_is_error_at_every_stage(tiny_model, tmp_path, stage):
    with pytest.raises(UserError, match=r"not finite.*Lower --lr"):
        run_case(create_case(tiny_model, tmp_path, zero=stage, fault=["infinite_gradient", 0, 3]))


@pytest.mark.parametrize(
    ("fault", "message"), [("freeze", "error: rank 1 died or is frozen"), ("stall", "error: rank 1 stalled at ")]
)
def test_unresponsive_rank_terminates_job_after_timeout(timeout_jobs, fault, message):
    assert_job_fails(*timeout_jobs[fault], fault, message)
