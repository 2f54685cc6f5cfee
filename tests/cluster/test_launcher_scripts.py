"""The options and commands of the scripts in launchers/. No rank is started."""

import os
import shlex

import pytest
from support.launcher_jobs import (
    LAUNCHERS_DIRECTORY,
    TOKEN,
    create_launcher_command,
)
from support.launching import TRAIN
from support.services import require_program, run_command


def test_shellcheck_passes():
    assert run_command(require_program("shellcheck", "shellcheck"), *sorted(LAUNCHERS_DIRECTORY.glob("[a-z]*"))) == ""


@pytest.mark.parametrize(
    ("name", "options", "command_count"),
    [("local", "--ranks 3", 3), ("mpi", "--ranks=3", 1), ("ssh", "--hosts a:2,me@b", 3), ("slurm", "--nodes 2", 1)],
)
def test_dry_run_prints_commands_without_token(start_job, name, options, command_count):
    training_flags = ["--train-file", "it's a file.csv"]
    job = start_job(*create_launcher_command(name, *options.split(), "--dry-run"), "--", *training_flags)
    job.assert_exit_code(0)
    assert [shlex.split(line)[-5:] for line in job.output.splitlines()].count(
        [*TRAIN, *training_flags]
    ) == command_count
    assert TOKEN not in job.output


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("local", "--ranks 0", "--ranks: expected an integer"),
        ("local", "--ranks --method sherl", "--ranks needs a value"),
        ("local", "--rank 2 -- --method sherl", "unknown option --rank"),
        ("local", "--nodes 2 --node 2 --master a", "--node: expected 0 to 1"),
        ("local", "--nodes 2", "--nodes needs --master"),
        ("local", "--ranks 2 --method sherll", "sherll"),
        ("mpi", "--ranks 2 --hosts a", "not both"),
        ("ssh", "--method sherl", "--hosts is required"),
        ("ssh", "--hosts a:many", "--hosts: expected"),
        ("slurm", "--nodes 2 --method sherl", "put -- between"),
    ],
)
def test_invalid_options_are_rejected_by_name(start_job, name, arguments, message):
    job = start_job(*create_launcher_command(name, *arguments.split()))
    job.assert_exit_code(2)
    assert job.output.startswith("error: ")
    assert message in job.output


@pytest.mark.parametrize("name", ["slurm", "mpi"])
def test_torch_variables_reach_other_hosts(name):
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "TORCH_NCCL_BLOCKING_WAIT": "1"}
    hosts = ["--hosts", "a:1,b:1"] if name == "mpi" else []
    command = run_command(*create_launcher_command(name, "--dry-run", *hosts, "--"), env=os.environ | variables)
    assert all(variable in command for variable in variables)
