"""Starts real ranks."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.fork_server import ForkedProcess

TRAIN = [sys.executable, "-m", "dist_glue.train"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
TESTS_DIRECTORY = Path(__file__).parents[1]
ROOT = TESTS_DIRECTORY.parent
DRIVER = str(Path(__file__).with_name("driver.py"))
KILLER = str(Path(__file__).with_name("killer.py"))
SMALL = "google-t5/t5-small"
# Under these, losses must agree across ranks, stages and cache settings.
EXACT = {"dropout": 0, "precision": "fp32"}


def format_flags(**settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _supports_fork_server(command):
    """CUDA can't be used after a fork, and other scripts may patch the libraries before they import them."""
    is_known_command = command[: len(TRAIN)] == TRAIN or str(command[1]) in (DRIVER, KILLER)
    return is_known_command and "DIST_GLUE_TEST_GPU" not in os.environ


class Ranks:
    """Processes that get torch's rank variables, and `variables`. They are killed on exit from the context.

    They are forked from the fork server, unless the test sets `fresh_interpreter`, or `variables`, which a library may
    read on import.
    """

    def __init__(self, count, command, *, fresh_interpreter=False, **variables):
        rendezvous = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
        uses_fork_server = _supports_fork_server(command) and not fresh_interpreter and not variables
        self.log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.processes = []
        for rank in range(count):
            environment = os.environ | rendezvous | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | variables
            if uses_fork_server:
                self.processes.append(ForkedProcess(command[1:], environment, self.log.name))
            else:
                self.processes.append(subprocess.Popen(command, env=environment, stdout=self.log, stderr=self.log))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def wait(self, timeout=900):
        return [process.wait(timeout) for process in self.processes]


def create_driver_command(cases):
    return [sys.executable, DRIVER, json.dumps(cases, default=str)]


def launch(rank_count, cases, **options):
    """Run many jobs in one launch, and return its output. `options` are those of `Ranks`.

    A case is the training settings, and may have a `fault` (see driver.py).
    """
    with Ranks(rank_count, create_driver_command(cases), **options) as job:
        assert job.wait() == [0] * rank_count, job.output
        return job.output


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within timeout={timeout} s"
        time.sleep(0.01)
    return result
