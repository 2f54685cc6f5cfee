"""A cluster on this machine: two hosts in separate namespaces, with real sshd and Slurm daemons."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support.launching import wait_until

ADDRESSES = {"node0": "10.77.0.1", "node1": "10.77.0.2"}
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
WORKING_DIRECTORY = Path("/run/work")  # a separate directory on each host
TIMEOUT_SECONDS = 600


def require_program(program, package):
    return shutil.which(program, path=SEARCH_PATH) or pytest.skip(f"{program} is missing: install {package}")


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Host:
    """It has a separate network, hostname, /etc/hosts and /run. Its only route leads to the other host."""

    def __init__(self, name, directory, stack):
        self.name, self.namespace, self.ip = name, f"dist-glue-{os.getpid()}-{name}", require_program("ip", "iproute2")
        if subprocess.run([self.ip, "netns", "add", self.namespace], capture_output=True).returncode:
            pytest.skip("creating network namespaces needs root")
        stack.callback(run_command, self.ip, "netns", "delete", self.namespace)
        stack.callback(lambda: kill_processes(self.list_processes()))
        # As on Debian and Ubuntu, a host resolves its hostname to a loopback address.
        address_by_name = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}
        hosts_file = directory / f"{name}.hosts"
        hosts_file.write_text("".join(f"{address} {host}\n" for host, address in address_by_name.items()))
        setup = (
            f"hostname {name} && mount --bind {hosts_file} /etc/hosts && mount -t tmpfs -o mode=755 run /run && "
            f"mkdir /run/sshd {WORKING_DIRECTORY} && echo ready && exec cat"
        )
        command = [self.ip, "netns", "exec", self.namespace, "unshare", "--uts", "--mount", "sh", "-c", setup]
        namespace_process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert namespace_process.stdout.readline() == b"ready\n"
        self.command_prefix = [
            "nsenter",
            f"--target={namespace_process.pid}",
            "--net",
            "--uts",
            "--mount",
            "env",
            f"--chdir={WORKING_DIRECTORY}",
        ]
        self.working_directory = Path(
            f"/proc/{namespace_process.pid}/root{WORKING_DIRECTORY}"
        )  # its path outside the namespaces

    def run_ip_command(self, arguments):
        run_command(self.ip, "-n", self.namespace, *arguments.split())

    def list_processes(self):
        processes = []
        for pid in run_command(self.ip, "netns", "pids", self.namespace).split():
            with suppress(psutil.NoSuchProcess):
                processes.append(psutil.Process(int(pid)))
        return processes

    def clear_working_directory(self):
        run_command(*self.command_prefix, "find", ".", "-mindepth", "1", "-delete")

    def is_listening(self, port):
        return bool(run_command(*self.command_prefix, require_program("ss", "iproute2"), "-Hltn", f"sport = {port}"))

    @contextmanager
    def start_daemon(self, *command, **environment):
        with subprocess.Popen([*self.command_prefix, *command], env={"PATH": SEARCH_PATH} | environment) as process:
            try:
                yield
            finally:
                process.kill()


@contextmanager
def create_hosts(directory):
    with ExitStack() as stack:
        first, second = hosts = [Host(name, directory, stack) for name in ADDRESSES]
        first.run_ip_command(f"link add veth0 type veth peer name veth0 netns {second.namespace}")
        for host in hosts:
            host.run_ip_command(f"address add {ADDRESSES[host.name]}/24 dev veth0")
            host.run_ip_command("link set veth0 up")
            host.run_ip_command("link set lo up")
        yield hosts


@contextmanager
def start_ssh_servers(hosts, directory):
    """Yield the client's config file."""
    sshd = require_program("sshd", "openssh-server")
    for key in ("host", "user"):
        run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key)
    (directory / "known_hosts").write_text(f"{','.join(ADDRESSES)} {(directory / 'host.pub').read_text()}")
    (directory / "client").write_text(f"IdentityFile {directory}/user\nUserKnownHostsFile {directory}/known_hosts\n")
    (directory / "server").write_text(
        f"HostKey {directory}/host\nAuthorizedKeysFile {directory}/user.pub\nStrictModes no\nPidFile none\n"
        f"PasswordAuthentication no\nKbdInteractiveAuthentication no\nSetEnv HOME={directory}\n"
    )
    with ExitStack() as stack:
        for host in hosts:
            stack.enter_context(
                host.start_daemon(sshd, "-D", "-f", directory / "server", "-E", directory / f"{host.name}.log")
            )
            wait_until(lambda host=host: host.is_listening(22))
        yield directory / "client"


SLURM_CONF = """\
ClusterName=test
SlurmctldHost=node0({node0})
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/controller.log
SlurmdLogFile={directory}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
KillWait=120
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node0 NodeAddr={node0} CPUs=2
NodeName=node1 NodeAddr={node1} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, controller_host, directory):
        self.directory = directory
        self.command_prefix = [*controller_host.command_prefix, f"SLURM_CONF={directory}/slurm.conf"]

    def run_client(self, *command):
        return run_command(*self.command_prefix, *command).strip()

    def query_field(self, job_id, name):
        return self.run_client("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={name}:40")

    def wait_for_state(self, job_id, *states):
        def has_reached_state():
            time.sleep(0.3)  # each query starts a process
            return self.query_field(job_id, "State") in states

        wait_until(has_reached_state, TIMEOUT_SECONDS)


@contextmanager
def start_slurm_cluster(hosts, directory):
    munged, controller, worker = (
        require_program("munged", "munge"),
        require_program("slurmctld", "slurmctld"),
        require_program("slurmd", "slurmd"),
    )
    require_program("sbatch", "slurm-client")
    (directory / "slurm.conf").write_text(SLURM_CONF.format(directory=directory, **ADDRESSES))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "munge.key-file").touch(0o600)
    (directory / "munge.key-file").write_bytes(os.urandom(128))
    files = [f"--{name}={directory}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")]
    slurm, conf = Slurm(hosts[0], directory), str(directory / "slurm.conf")
    with ExitStack() as stack:
        stack.enter_context(hosts[0].start_daemon(munged, "--foreground", "--force", *files))
        wait_until((directory / "munge.socket").exists)
        stack.enter_context(hosts[0].start_daemon(controller, "-D", SLURM_CONF=conf))
        wait_until(lambda: hosts[0].is_listening(6817))
        for host in hosts:
            stack.enter_context(host.start_daemon(worker, "-D", "-N", host.name, SLURM_CONF=conf))
        wait_until(lambda: slurm.run_client("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        yield slurm
