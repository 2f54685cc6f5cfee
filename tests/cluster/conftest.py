"""Two hosts with real sshd and Slurm daemons, started once for all launcher tests."""

import os
from contextlib import suppress

import psutil
import pytest
from support.launcher_jobs import TOKEN, LauncherJob, list_process_tree
from support.reference_run import ReferenceRun
from support.services import create_hosts, kill_processes, start_slurm_cluster, start_ssh_servers


@pytest.fixture(scope="module", autouse=True)
def remove_interface_variables():
    """An earlier job in this process has set these to loopback, and the launchers would pass them to other hosts."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.pop(name, None)


@pytest.fixture
def start_job(tmp_path, monkeypatch):
    """Start commands in `tmp_path` with HF_TOKEN set, and kill their remaining processes after the test."""
    variables = {"HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "hub", "TMPDIR": tmp_path}
    variables |= {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    jobs = []

    def start_command(*command):
        log_path = tmp_path / f"job{len(jobs)}.log"
        jobs.append(LauncherJob(list(map(str, command)), log_path, cwd=tmp_path, start_new_session=True))
        return jobs[-1]

    yield start_command
    for job in jobs:
        with suppress(psutil.NoSuchProcess):
            kill_processes(list_process_tree(job.process))


@pytest.fixture(scope="session")
def session_hosts(tmp_path_factory):
    with create_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture
def hosts(session_hosts):
    for host in session_hosts:
        host.clear_working_directory()
    return session_hosts


@pytest.fixture(scope="session")
def ssh_config(session_hosts, tmp_path_factory):
    with start_ssh_servers(session_hosts, tmp_path_factory.mktemp("ssh")) as config_path:
        yield config_path


@pytest.fixture(scope="session")
def slurm(session_hosts, tmp_path_factory):
    with start_slurm_cluster(session_hosts, tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def reference_run(tiny_model, tmp_path_factory):
    return ReferenceRun(tiny_model, tmp_path_factory.mktemp("reference"))
