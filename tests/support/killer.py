"""Runs a job, and kills it with SIGKILL halfway through writing a file.

Arguments: the job's settings as JSON, a substring of the file's name, and which write of such a file, from 1.
"""

import json
import os
import signal
import sys
from pathlib import Path

from support.driver import run_case


def kill_during_write(name_substring, write_number):
    original_fsync, write_count = os.fsync, 0

    def fsync(descriptor):
        nonlocal write_count
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        write_count += name_substring in path.name
        if write_count == write_number:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        original_fsync(descriptor)

    os.fsync = fsync


if __name__ == "__main__":
    kill_during_write(sys.argv[2], int(sys.argv[3]))
    run_case(json.loads(sys.argv[1]))
