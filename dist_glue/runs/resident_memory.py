"""The resident set of this process, on Linux with glibc."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def read_resident_bytes() -> int:
    """Return the resident set size, after releasing freed heap memory to the kernel."""
    ctypes.CDLL(None).malloc_trim(0)
    return _read_status_bytes("VmRSS")


def read_resident_peak_bytes() -> int:
    return _read_status_bytes("VmHWM")


def reset_resident_peak() -> None:
    ctypes.CDLL(None).malloc_trim(0)  # otherwise the new peak includes freed heap memory
    with suppress(OSError):  # some sandboxes reject this; the peak then covers the process's lifetime
        Path("/proc/self/clear_refs").write_text("5")


def _read_status_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class ResidentBaseline:
    """The resident memory with which a run would start in a new process, excluding its data."""

    def __init__(self) -> None:
        self._initial_bytes: int | None = None
        self._engine_bytes: int | None = None

    def initialize(self, data_bytes: int) -> None:
        """Only the process's first job sets the baseline. `data_bytes` is the size of all its tasks' data."""
        if self._initial_bytes is None:
            self._initial_bytes = read_resident_bytes() - data_bytes

    @contextmanager
    def measure_inherited_bytes(self, data_bytes: int, uses_engine: bool) -> Iterator[int]:
        """Enclose a run. Yield the resident bytes that belong to earlier runs and to other tasks."""
        assert self._initial_bytes is not None
        start_bytes = read_resident_bytes()
        expected_bytes = self._initial_bytes + data_bytes + uses_engine * (self._engine_bytes or 0)
        yield max(0, start_bytes - expected_bytes)
        # The first DeepSpeed engine imports some 900 modules. Every run with an engine would, so each counts them.
        if uses_engine and self._engine_bytes is None:
            self._engine_bytes = max(0, read_resident_bytes() - start_bytes)


resident_baseline = ResidentBaseline()
