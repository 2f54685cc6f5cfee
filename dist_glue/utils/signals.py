"""Temporary signal handlers."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def handle_signals(signal_numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install `handler` for the block, in the main thread only. SIGHUP stays ignored under `nohup`."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in signal_numbers:
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
                previous_handlers[signal_number] = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Unwind the stack on SIGTERM and SIGHUP, so that partial outputs are deleted."""
    with handle_signals((signal.SIGTERM, signal.SIGHUP), lambda signal_number, _: sys.exit(128 + signal_number)):
        yield
