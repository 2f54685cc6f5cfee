"""slurm.sh and srun, with real Slurm daemons on two hosts."""

import pytest
from support.launcher_jobs import (
    TORCHRUN,
    TRAIN_MODULE,
    UNQUOTED_FLAGS,
    create_launcher_command,
    find_files_with_token,
    install_train_stub,
    read_stub_reports,
    request_stub_exit,
)
from support.launching import ACCELERATE, format_flags, wait_until
from support.outputs import find_runs, read_csv, read_losses
from support.reference_run import RESUME_STEP, STEP_COUNT, assert_contains_only_cache
from support.services import TIMEOUT_SECONDS


def test_sbatch_passes_flags_and_exit_code_and_stores_no_token(start_job, hosts, slurm):
    install_train_stub([hosts[0].working_directory])
    job = start_job(
        *slurm.command_prefix, *create_launcher_command("slurm", "--wait", "--nodelist=node0"), "--", *UNQUOTED_FLAGS
    )
    (report,) = read_stub_reports(job, [hosts[0].working_directory])
    assert report["flags"] == UNQUOTED_FLAGS
    assert list(slurm.directory.glob("state/*/*/environment"))
    assert not find_files_with_token(slurm.directory, hosts[0].working_directory)
    request_stub_exit([hosts[0].working_directory], 0, 7)
    job.assert_exit_code(7)


def test_array_task_near_time_limit_saves_and_requeues_only_itself(hosts, slurm):
    install_train_stub([host.working_directory for host in hosts])
    array_id = slurm.run_client(
        *create_launcher_command("slurm", "--parsable", "--array=0-1", "--exclusive", "--time=60"), "--"
    )
    wait_until(lambda: all((host.working_directory / "rank0.json").exists() for host in hosts), TIMEOUT_SECONDS)
    slurm.run_client("scontrol", "update", f"JobId={array_id}_1", "TimeLimit=3")
    slurm.wait_for_state(f"{array_id}_1", "PENDING", "TIMEOUT")
    assert slurm.query_field(f"{array_id}_1", "State") == "PENDING"
    assert sum((host.working_directory / "saved0").exists() for host in hosts) == 1
    assert (slurm.query_field(f"{array_id}_0", "State"), slurm.query_field(f"{array_id}_0", "RestartCnt")) == (
        "RUNNING",
        "0",
    )
    slurm.run_client("scancel", array_id)
    wait_until(lambda: not slurm.run_client("squeue", "--noheader"), TIMEOUT_SECONDS)


def test_sbatch_resumes_after_requeue_and_saves_when_cancelled(reference_run, hosts, slurm):
    run = reference_run.copy_stopped_run(hosts[0].working_directory)
    job_id = slurm.run_client(
        *create_launcher_command("slurm", "--parsable", "--nodes=2", "--time=60"), "--", *reference_run.flags
    )
    wait_until(run.has_trained, TIMEOUT_SECONDS)
    slurm.run_client("scancel", "--signal=USR1", job_id)
    slurm.wait_for_state(job_id, "PENDING")
    requeue_step = run.check_stopped()

    wait_until(lambda: run.has_passed_step(requeue_step), TIMEOUT_SECONDS)
    slurm.run_client("scancel", job_id)
    slurm.wait_for_state(job_id, "CANCELLED")
    assert run.check_stopped() > requeue_step
    log = (hosts[0].working_directory / f"slurm-{job_id}.out").read_text()
    assert f"Resuming at step {RESUME_STEP}" in log
    assert f"Resuming at step {requeue_step}" in log
    assert_contains_only_cache(hosts[1].working_directory)


def test_array_tasks_write_to_one_output_directory(reference_run, hosts, slurm, tmp_path):
    grid = format_flags(seeds="0,1", seeds_together=1, output=tmp_path / "runs")
    array_id = slurm.run_client(
        *create_launcher_command("slurm", "--parsable", "--array=0-1"), "--", *reference_run.flags, *grid
    )
    for task in (0, 1):
        slurm.wait_for_state(f"{array_id}_{task}", "COMPLETED", "FAILED")
    logs = "".join(log.read_text() for host in hosts for log in host.working_directory.glob("slurm-*.out"))
    assert slurm.query_field(array_id, "State").split() == ["COMPLETED"] * 2, logs
    assert logs.count(f"{STEP_COUNT}/{STEP_COUNT} steps") == 2, logs
    rows = read_csv(tmp_path / "runs/runs.csv")
    assert sorted((row["seed"], row["status"]) for row in rows) == [("0", "finished"), ("1", "finished")]
    assert read_losses(find_runs(tmp_path / "runs")["sherl", "sample", 0]) == pytest.approx(
        reference_run.losses, rel=1e-3
    )


def test_accelerate_under_srun_joins_other_tasks(start_job, hosts, slurm):
    working_directories = [host.working_directory for host in hosts]
    install_train_stub(working_directories)
    job = start_job(*slurm.command_prefix, "srun", "--nodes=2", "--ntasks=2", *ACCELERATE, *TRAIN_MODULE)
    reports = read_stub_reports(job, working_directories)
    actual = [(report["rank"], report["world_size"], report["master"]) for report in reports]
    assert actual == [(0, 2, "node0"), (1, 2, "node0")]
    for rank in (0, 1):
        request_stub_exit(working_directories, rank, 0)
    job.assert_exit_code(0)


def test_independent_torchruns_under_srun_are_rejected(start_job, hosts, slurm):
    job = start_job(
        *slurm.command_prefix, "srun", "--nodes=2", "--ntasks=2", *TORCHRUN, *TRAIN_MODULE, "--tasks", "sample"
    )
    job.assert_exit_code(1)
    assert "srun python -m dist_glue.train" in job.output
