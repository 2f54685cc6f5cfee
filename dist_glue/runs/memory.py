"""A rank's peak memory per phase: allocated memory on a GPU, and the process's resident set size on a CPU."""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from dist_glue.runs.records import PHASES, MemoryPeak
from dist_glue.runs.resident_memory import read_resident_bytes, read_resident_peak_bytes, reset_resident_peak


class MemoryMeter:
    def __init__(self, device: torch.device, rank: int, inherited_bytes: int = 0) -> None:
        self.device, self.rank = device, rank
        self.inherited_bytes = inherited_bytes  # resident, but not this run's: subtracted from a CPU's peak
        self.count_weight_bytes: Callable[[], int] = lambda: 0  # returns the size of the currently loaded weights
        self.graph_bytes = 0  # CUDA graph memory that torch doesn't count as allocated: added to the peak
        self.cache_bytes = 0  # the feature cache's device tier: subtracted from the peak
        self.max_cache_bytes = 0  # the largest device tier of any rank so far
        self._phase = PHASES[0]
        self._peaks: list[MemoryPeak] = []
        self._reset_peak()

    def read_current_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated(self.device) + self.graph_bytes - self.cache_bytes
        return read_resident_bytes() - self.inherited_bytes

    def get_peak(self, phase: str) -> MemoryPeak:
        return next(peak for peak in self.get_peaks() if peak.phase == phase)

    def include_peak(self, phase: str, peak_bytes: int, weight_bytes: int = 0) -> None:
        """Merge in a peak of `phase` that this run depends on, but that another run measured."""
        peak = self.get_peak(phase)
        reserved_bytes = peak.reserved_bytes and peak_bytes
        self._peaks.append(
            replace(peak, peak_bytes=peak_bytes, reserved_bytes=reserved_bytes, weight_bytes=weight_bytes)
        )

    def start_phase(self, phase: str) -> None:
        self.record_peak()
        self._phase = phase
        self._reset_peak()

    def record_peak(self) -> None:
        """Call this before freeing weights, so that the phase's `weight_bytes` includes them."""
        self._peaks = self.get_peaks()

    @contextmanager
    def exclude_interval(self) -> Iterator[None]:
        """Enclose a change of `graph_bytes` or `cache_bytes`, which must be constant while a GPU's peak is measured."""
        self.record_peak()
        try:
            yield
        finally:
            if self.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self.device)

    def get_peaks(self) -> list[MemoryPeak]:
        if self.device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated(self.device) + self.graph_bytes - self.cache_bytes
            reserved_bytes = torch.cuda.max_memory_reserved(self.device)
        else:
            peak_bytes, reserved_bytes = read_resident_peak_bytes() - self.inherited_bytes, None
        host, weight_bytes = socket.gethostname(), self.count_weight_bytes()
        current = MemoryPeak(self.rank, host, str(self.device), self._phase, peak_bytes, reserved_bytes, weight_bytes)
        return merge_peaks([*self._peaks, current])

    def _reset_peak(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            reset_resident_peak()


def merge_peaks(peaks: Iterable[MemoryPeak]) -> list[MemoryPeak]:
    """Return the maximum for each rank and phase."""
    merged: dict[tuple[int, int], MemoryPeak] = {}
    for peak in peaks:
        key = (peak.rank, PHASES.index(peak.phase))
        previous = merged.get(key, peak)
        merged[key] = replace(
            peak,
            peak_bytes=max(peak.peak_bytes, previous.peak_bytes),
            reserved_bytes=peak.reserved_bytes and max(peak.reserved_bytes, previous.reserved_bytes or 0),
            weight_bytes=max(peak.weight_bytes, previous.weight_bytes),
        )
    return [merged[key] for key in sorted(merged)]
