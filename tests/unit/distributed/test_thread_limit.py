"""Whether OMP_NUM_THREADS comes from the launcher or from the user."""

import os
import subprocess

import pytest

from dist_glue.distributed import launch


@pytest.mark.parametrize("launcher_value", [None, "1"])
def test_thread_limit_is_torchrun_default_unless_inherited(monkeypatch, launcher_value):
    environment = {"OMP_NUM_THREADS": launcher_value} if launcher_value else {}
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as launcher:
        launcher.stdin.write(b"started\n")
        launcher.stdin.flush()
        launcher.stdout.readline()
        monkeypatch.setattr(os, "getppid", lambda: launcher.pid)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        assert not launch.has_launcher_thread_limit()
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
        assert launch.has_launcher_thread_limit() == (launcher_value is None)
