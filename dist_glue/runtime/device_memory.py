"""How much memory a rank has, and keeping its allocator under a limit."""

import ctypes
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

GIB = 2**30
CUDA_CONTEXT_BYTES = int(0.7 * GIB)  # what a process takes on a GPU outside torch's allocator
CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller's name in CGROUP_MEMBERSHIP, for versions 2 and 1: the limit's file, and the unreclaimable usage.
CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt
LIMITED_MMAP_THRESHOLD, DEFAULT_MMAP_THRESHOLD = 2**21, 2**25
MAX_TRIM_THRESHOLD = 2**31 - 1


@dataclass(frozen=True)
class DeviceMemory:
    """One rank's memory, in bytes."""

    on_gpu: bool
    total_bytes: int  # up to `limit_bytes`. Defaults depend on this, which is the same whenever a job resumes
    free_bytes: float = math.inf  # including what this process has for its runtime
    limit_bytes: int | None = None  # --device-gb

    @property
    def usable_bytes(self) -> float:
        return min(self.free_bytes, self.limit_bytes or math.inf)


def measure_device_memory(device: torch.device, limit_bytes: int | None, host_rank_count: int = 1) -> DeviceMemory:
    """CPU ranks divide the memory of their host, or of their container."""
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) + CUDA_CONTEXT_BYTES
    else:
        host = psutil.virtual_memory()
        totals, frees = zip((host.total, host.available), *_read_cgroup_memory(), strict=True)
        # Beyond about a GiB, what this process holds is its caller's data.
        runtime_bytes = min(psutil.Process().memory_info().rss, GIB)
        total_bytes, free_bytes = min(totals) // host_rank_count, min(frees) // host_rank_count + runtime_bytes
    return DeviceMemory(device.type == "cuda", min(total_bytes, limit_bytes or total_bytes), free_bytes, limit_bytes)


def _read_cgroup_memory() -> Iterator[tuple[int, int]]:
    """Yield the limit and the free bytes of this process's cgroup and of its ancestors, which Slurm limits."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        (limit_filename, usage_key), group = CGROUP_FILES[controller], Path(path.lstrip("/"))
        for directory in (CGROUP_ROOT / controller / ancestor for ancestor in (group, *group.parents)):
            with suppress(OSError, ValueError):  # a group outside the container, or the limit "max"
                limit_bytes = int((directory / limit_filename).read_text())
                statistics = dict(entry.split() for entry in (directory / "memory.stat").read_text().splitlines())
                yield limit_bytes, limit_bytes - int(statistics.get(usage_key, 0))


@contextmanager
def limit_allocator(device: torch.device, limit_bytes: float | None) -> Iterator[None]:
    """Under a limit, keep freed memory from accumulating: an estimate counts only live tensors."""
    if device.type != "cuda":
        # glibc keeps freed blocks below the first threshold in its heap, where fragmentation can double the resident
        # set. Without a limit the heap isn't trimmed either, as each step would fault its activations' pages in again.
        thresholds = (DEFAULT_MMAP_THRESHOLD, MAX_TRIM_THRESHOLD) if limit_bytes is None else (LIMITED_MMAP_THRESHOLD,)
        _set_heap_thresholds(*thresholds)
        try:
            yield
        finally:
            _set_heap_thresholds(DEFAULT_MMAP_THRESHOLD)
    elif limit_bytes is None:
        yield
    else:
        previous_fraction = torch.cuda.get_per_process_memory_fraction(device)
        fraction = (limit_bytes - CUDA_CONTEXT_BYTES) / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(max(fraction, 0.0), previous_fraction), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(previous_fraction, device)


def _set_heap_thresholds(mmap_bytes: int, trim_bytes: int | None = None) -> None:
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, mmap_bytes)
        libc.mallopt(M_TRIM_THRESHOLD, trim_bytes or 2 * mmap_bytes)  # as glibc pairs them


def compute_device_cache_budget(device: torch.device, limit_bytes: int | None, spare_bytes: float) -> int:
    """Return the bytes that the feature cache may use on a GPU: what the job doesn't need, and under half of all."""
    if device.type != "cuda":
        return 0
    total_bytes = measure_device_memory(device, limit_bytes).total_bytes
    free_bytes = min(torch.cuda.mem_get_info(device)[0], total_bytes - torch.cuda.memory_reserved(device))
    return int(max(0, min(free_bytes - total_bytes // 2, spare_bytes)))
