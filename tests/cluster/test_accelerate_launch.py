"""Real launches by accelerate and torchrun, on one host and on two."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.accelerate_launching import create_case, run_accelerate, run_accelerate_driver, write_accelerate_config
from support.launcher_jobs import TORCHRUN, TRAIN_MODULE, create_launcher_command, is_alive
from support.launching import ACCELERATE, TRAIN, find_free_port, format_flags, wait_until
from support.outputs import get_only_run, read_csv
from support.reference_run import RESUME_STEP, STEP_COUNT, assert_contains_only_cache
from support.services import ADDRESSES, kill_processes

from dist_glue.runs.records import RunRecord

USE_DEEPSPEED = "accelerate launch --use_deepspeed --num_processes 2 -m dist_glue.train"
MULTI_CPU = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_CPU\nnum_processes: 2\nuse_cpu: true\n"


@pytest.fixture
def case(tiny_model, tmp_path):
    return create_case(tiny_model, tmp_path / "runs")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--num_processes 2", USE_DEEPSPEED),
        ("--cpu --num_processes=2", USE_DEEPSPEED),
        ("--config_file multi_cpu.yaml", USE_DEEPSPEED),
        (
            "--use_deepspeed --num_machines 2 --machine_rank 0 --num_processes 2",
            "--deepspeed_multinode_launcher standard",
        ),
    ],
)
def test_accelerate_with_too_few_processes_is_rejected(start_job, tmp_path, monkeypatch, options, advice):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")  # for the `deepspeed` command
    (tmp_path / "multi_cpu.yaml").write_text(MULTI_CPU)
    job = start_job(*ACCELERATE, *options.split(), *TRAIN_MODULE, "--tasks", "sample", "--model", tmp_path)
    job.assert_exit_code(1)
    assert advice in job.output
    assert not (tmp_path / "runs").exists()


def test_ranks_print_one_error_for_fsdp(case, tmp_path):
    config_file = write_accelerate_config(tmp_path, distributed_type="FSDP")
    result = run_accelerate("--config_file", config_file, *TRAIN[1:], *format_flags(**case))
    assert result.returncode != 0 and result.stderr.count("error: accelerate's use_fsdp") == 1, result.stderr
    assert not case["output"].exists()


def test_one_process_uses_all_cores_and_requested_precision(case, tmp_path):
    config_file = write_accelerate_config(tmp_path, distributed_type="NO", num_processes=1, mixed_precision="bf16")
    (state,) = run_accelerate_driver(tmp_path, ["--config_file", config_file], [case])
    script = "import torch; print(torch.get_num_threads())"
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert state["thread_count"] == int(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert RunRecord.load(get_only_run(case["output"])).overrides["precision"] == "bf16"


def test_cpu_option_trains_on_cpu_of_gpu_host(case, tmp_path):
    script = """
import sys
from support import simulated_cuda
simulated_cuda.install()
from dist_glue import train
train.main(sys.argv[1:])
"""
    environment = os.environ | {"ACCELERATE_USE_CPU": "True"}
    command = [sys.executable, "-c", script, *format_flags(**case, zero=2)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and ":cpu (" in result.stdout, result.stdout + result.stderr


def test_accelerate_launch_without_options_trains(reference_run, start_job, tmp_path):
    run = reference_run.copy_stopped_run(tmp_path)
    start_job(*ACCELERATE, *TRAIN_MODULE, *reference_run.flags).assert_exit_code(0)
    run.check_finished(world_size=1)


@pytest.mark.parametrize(
    "command",
    [
        [*ACCELERATE, "--use_deepspeed", "--num_processes", 2, "--main_process_port"],
        [*ACCELERATE, "--multi_gpu", "--num_processes", 2, "--main_process_port"],
        [*TORCHRUN, "--nproc-per-node", 2, "--master-port"],
    ],
    ids=["use_deepspeed", "multi_gpu", "torchrun"],
)
def test_ranks_join_under_torchrun_and_exit_with_it(reference_run, start_job, tmp_path, command):
    run = reference_run.copy_stopped_run(tmp_path)
    job = start_job(*command, find_free_port(), *TRAIN_MODULE, *reference_run.flags)
    job.wait_until(run.has_trained)
    ranks = job.process.children()
    job.process.kill()
    try:
        wait_until(lambda: not any(map(is_alive, ranks)))
    finally:
        kill_processes(ranks)
    assert len(ranks) == 2
    assert RESUME_STEP < run.check_progress(2, "running") < STEP_COUNT


def test_two_nodes_stop_together_and_accelerate_finishes_their_run(reference_run, start_job, hosts):
    run = reference_run.copy_stopped_run(hosts[0].working_directory)
    first, second = (
        start_job(
            *host.command_prefix,
            *create_launcher_command("local", *format_flags(ranks=1, nodes=2, node=node, master="node0")),
            *reference_run.flags,
        )
        for node, host in enumerate(hosts)
    )
    first.wait_until(run.has_trained)
    second.process.send_signal(signal.SIGUSR1)
    for job in (first, second):
        job.assert_exit_code(138)
    step = run.check_stopped()

    options = ["--use_deepspeed", "--deepspeed_multinode_launcher", "standard", "--num_machines", 2]
    options += ["--num_processes", 2, "--main_process_ip", ADDRESSES["node0"], "--main_process_port", 29501]
    jobs = [
        start_job(
            *host.command_prefix, *ACCELERATE, *options, "--machine_rank", node, *TRAIN_MODULE, *reference_run.flags
        )
        for node, host in enumerate(hosts)
    ]
    for job in jobs:
        job.assert_exit_code(0)
    assert f"Resuming at step {step}" in jobs[0].output
    run.check_finished()
    assert {row["host"] for row in read_csv(run.directory.parent / "memory.csv")} == set(ADDRESSES)
    assert_contains_only_cache(hosts[1].working_directory)
