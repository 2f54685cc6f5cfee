"""Stop requests from a signal or the launcher's exit. The training loop saves a checkpoint on a request."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from dist_glue.distributed.launch import get_launcher_pid
from dist_glue.utils.console import is_notebook
from dist_glue.utils.signals import handle_signals

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
DUPLICATE_SIGNAL_SECONDS = 2  # a launcher forwards the Ctrl-C that the terminal has already sent
SAVE_TIMEOUT_SECONDS = 10  # for a rank whose launcher has exited


class StopRequested(SystemExit):
    """The job saved its state and stopped on request. The exit status is the shell's for that signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


class StopRequest:
    signal_number = 0
    received_at = 0.0


stop_request = StopRequest()


@contextmanager
def defer_signals() -> Iterator[None]:
    def record_signal(number: int, _: FrameType | None) -> None:
        if not stop_request.signal_number:
            stop_request.signal_number, stop_request.received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - stop_request.received_at > DUPLICATE_SIGNAL_SECONDS:
            if is_notebook():
                raise KeyboardInterrupt  # exiting would end the kernel
            os._exit(128 + number)  # a second Ctrl-C: exit without a new checkpoint

    try:
        with handle_signals(STOP_SIGNALS, record_signal):
            yield
    finally:
        stop_request.signal_number = 0


def exit_with_launcher() -> None:
    def poll_launcher(launcher_pid: int) -> None:
        while os.getppid() == launcher_pid:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SAVE_TIMEOUT_SECONDS)
        try:
            print("error: the launcher died; the same command resumes", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    if (launcher_pid := get_launcher_pid()) is not None:
        threading.Thread(target=poll_launcher, args=(launcher_pid,), daemon=True).start()
