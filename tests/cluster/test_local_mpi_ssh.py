"""The launchers that supervise their ranks, local.sh, mpi.sh and ssh.sh, with real mpirun and sshd."""

import ipaddress
import os
import signal
from contextlib import suppress

import psutil
import pytest
from support.launcher_jobs import (
    TOKEN,
    UNQUOTED_FLAGS,
    create_launcher_command,
    find_files_with_token,
    install_train_stub,
    is_alive,
    list_process_tree,
    read_stub_reports,
    request_stub_exit,
)
from support.launching import wait_until
from support.reference_run import RESUME_STEP, assert_contains_only_cache
from support.services import require_program

TOPOLOGIES = ["local on one host", "mpi on one host", "mpi on two hosts", "ssh on two hosts"]


@pytest.fixture
def topology(request, tmp_path):
    """A launcher's command for two ranks, and each rank's working directory."""
    name, _, host_layout = request.param.partition(" on ")
    if name == "mpi":
        require_program("mpirun", "openmpi-bin")
    if host_layout == "one host":
        return [*create_launcher_command(name, "--ranks", 2), "--"], [tmp_path, tmp_path]
    hosts, config = request.getfixturevalue("hosts"), request.getfixturevalue("ssh_config")
    options = ["-F", config] if name == "ssh" else ["--mca", "plm_rsh_agent", f"ssh -F {config}"]
    command = create_launcher_command(name, "--hosts", "node0:1,node1:1", *options)
    return [*hosts[0].command_prefix, *command, "--"], [host.working_directory for host in hosts]


def assert_loopback_only(job):
    """Open MPI has no setting that binds mpirun's control port to loopback."""
    addresses = []
    for process in list_process_tree(job.process):
        with suppress(psutil.NoSuchProcess):
            if process.name() != "mpirun":
                addresses += [
                    connection.laddr.ip
                    for connection in process.net_connections()
                    if connection.status == psutil.CONN_LISTEN
                ]
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


def start_stub_job(start_job, topology):
    command, working_directories = topology
    install_train_stub(working_directories)
    job = start_job(*command, *UNQUOTED_FLAGS)
    reports = read_stub_reports(job, working_directories)
    return job, reports, [psutil.Process(report["pid"]) for report in reports]


@pytest.mark.parametrize("topology", TOPOLOGIES, indirect=True)
def test_ranks_receive_flags_and_token_and_rank_failure_terminates_job(start_job, topology, tmp_path):
    job, reports, ranks = start_stub_job(start_job, topology)
    actual = [(report["flags"], report["world_size"], report["has_token"]) for report in reports]
    assert actual == [(UNQUOTED_FLAGS, 2, True)] * 2
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if TOKEN in " ".join(command)]
    assert not find_files_with_token(tmp_path, *topology[1])
    request_stub_exit(topology[1], 1, 7)
    job.assert_exit_code(7)
    wait_until(lambda: not any(map(is_alive, ranks)))


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
@pytest.mark.parametrize("topology", TOPOLOGIES, indirect=True)
def test_ranks_exit_with_launcher(start_job, topology, stop_signal):
    job, _, ranks = start_stub_job(start_job, topology)
    process_tree = list_process_tree(job.process)
    os.killpg(job.process.pid, stop_signal)
    job.assert_exit_code(130 if stop_signal == signal.SIGINT else -stop_signal)
    wait_until(lambda: not any(map(is_alive, ranks + process_tree)))
    assert (topology[1][0] / "saved0").exists() or (topology[1][1] / "saved1").exists()


def test_host_without_sshd_terminates_job(start_job, hosts, ssh_config):
    install_train_stub([hosts[0].working_directory])
    job = start_job(
        *hosts[0].command_prefix,
        *create_launcher_command("ssh", "--hosts", "node0,node1", "-F", ssh_config, "-p", 2222),
        "--",
    )
    job.assert_exit_code(255)
    assert "Connection refused" in job.output


@pytest.mark.parametrize("topology", TOPOLOGIES, indirect=True)
def test_launcher_resumes_with_equal_losses_and_saves_on_signal(reference_run, start_job, topology):
    command, working_directories = topology
    run = reference_run.copy_stopped_run(working_directories[0])
    job = start_job(*command, *reference_run.flags)
    job.wait_until(run.has_trained)
    is_single_host = working_directories[0] == working_directories[1]
    if is_single_host:
        assert_loopback_only(job)
    job.process.terminate()
    job.assert_exit_code(143)
    run.check_stopped()
    assert f"Resuming at step {RESUME_STEP}" in job.output
    if not is_single_host:
        assert_contains_only_cache(working_directories[1])
