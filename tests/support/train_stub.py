"""Replaces dist_glue.train in launcher tests that need no training, as importing torch is slow.

It writes `rank<rank>.json`, then waits for the symlink `exit<rank>`, whose target is its exit code.
"""

import dataclasses
import json
import os
import signal
import sys
import time
from pathlib import Path

from dist_glue.distributed.launch import detect_rank_info


def main():
    rank_info = detect_rank_info()
    rank = rank_info.rank

    def save_and_exit(signal_number, _frame):
        Path(f"saved{rank}").touch()
        sys.exit(128 + signal_number)

    signal.signal(signal.SIGUSR1, save_and_exit)
    report = {"flags": sys.argv[1:], "has_token": "HF_TOKEN" in os.environ, "pid": os.getpid()}
    temporary_path = Path(f"rank{rank}.tmp")
    temporary_path.write_text(json.dumps(report | dataclasses.asdict(rank_info)))
    temporary_path.rename(f"rank{rank}.json")
    while not (exit_link := Path(f"exit{rank}")).is_symlink():
        time.sleep(0.05)
    sys.exit(int(exit_link.readlink().name))


if __name__ == "__main__":
    main()
