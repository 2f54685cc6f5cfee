"""Runs the scripts in launchers/, and inspects the processes that they start."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

import dist_glue
from support.launching import ROOT, TRAIN, wait_until
from support.services import TIMEOUT_SECONDS

LAUNCHERS_DIRECTORY = ROOT / "launchers"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TRAIN_MODULE = TRAIN[1:]
TOKEN = f"hf_{os.urandom(12).hex()}"
# Arguments that a shell would split, expand or drop.
UNQUOTED_FLAGS = [
    "--train-file",
    'it\'s a "file".csv',
    "",
    "$HOME `id` *",
    "two\nlines",
    "back\\slash;",
    "--dry-run",
    "é",
]


def create_launcher_command(name, *options):
    return [LAUNCHERS_DIRECTORY / f"{name}.sh", "--python", sys.executable, *options]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def list_process_tree(process):
    return [process, *process.children(recursive=True)]


def find_files_with_token(*directories):
    paths = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    return [path for path in paths if TOKEN.encode() in path.read_bytes()]


class LauncherJob:
    def __init__(self, command, log_path, **options):
        self.log_path = log_path
        with log_path.open("w") as stream:
            self.process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, **options)

    @property
    def output(self):
        return self.log_path.read_text()

    def wait_until(self, condition):
        """Fail at once if the launcher exits first."""
        wait_until(lambda: condition() or not is_alive(self.process), TIMEOUT_SECONDS)
        assert condition(), self.output

    def assert_exit_code(self, expected):
        assert self.process.wait(TIMEOUT_SECONDS) == expected, self.output


def install_train_stub(working_directories):
    """`python -m` searches the working directory first. The package's other modules stay the real ones."""
    for directory in working_directories:
        (directory / "dist_glue").mkdir(exist_ok=True)
        (directory / "dist_glue/__init__.py").write_text(f"__path__.append({dist_glue.__path__[0]!r})")
        shutil.copyfile(Path(__file__).with_name("train_stub.py"), directory / "dist_glue/train.py")


def read_stub_reports(job, working_directories):
    paths = [directory / f"rank{rank}.json" for rank, directory in enumerate(working_directories)]
    job.wait_until(lambda: all(path.exists() for path in paths))
    return [json.loads(path.read_text()) for path in paths]


def request_stub_exit(working_directories, rank, exit_code):
    (working_directories[rank] / f"exit{rank}").symlink_to(str(exit_code))  # creating a symlink is atomic
