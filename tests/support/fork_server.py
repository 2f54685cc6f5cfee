"""Runs Python commands in real processes that are forked from a server, which has already imported the libraries.

A process gets its own arguments, environment, working directory and output. Variables that a library reads on import
keep the server's values, and resident memory is shared, so tests of those need `subprocess`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.preload"])


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use. `arguments` are the interpreter's: a script, or `-m module`."""

    def __init__(self, arguments, environment, log_path):
        self.args = list(map(str, arguments))
        self._process = _context.Process(target=_run_command, args=(self.args, environment, log_path), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def kill(self):
        self._process.kill()


def _run_command(arguments, environment, log_path):
    os.environ.clear()
    os.environ.update(environment)
    with Path(log_path).open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
