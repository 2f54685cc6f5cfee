"""Measures the memory that code would allocate, by running it on fake tensors, which have shapes but no data."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode


def create_fake_mode() -> AbstractContextManager:
    """Tensors that are created within it are fake. It can be entered repeatedly."""
    return FakeTensorMode(allow_non_fake_inputs=True)


class _AllocationTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        # A view or an in-place result aliases an input's storage, so it allocates nothing.
        input_storage_ids = {id(value.untyped_storage()) for value in args if isinstance(value, torch.Tensor)}
        for output in result if isinstance(result, list | tuple) else [result]:
            if isinstance(output, torch.Tensor) and id(storage := output.untyped_storage()) not in input_storage_ids:
                self.live_bytes += storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, self.live_bytes)
                weakref.finalize(storage, self._record_deallocation, storage.nbytes())
        return result

    def _record_deallocation(self, byte_count: int) -> None:
        self.live_bytes -= byte_count


class Trace(NamedTuple):
    peak_bytes: int
    marked_bytes: int  # live when the function called its argument


def trace_allocations(function: Callable[[Callable[[], None]], object]) -> Trace | None:
    """Measure the tensors that `function` allocates. Return None if their sizes depend on their values."""
    marks = [0]
    try:
        with _AllocationTracker() as tracker:
            function(lambda: marks.append(tracker.live_bytes))
    except (DataDependentOutputException, DynamicOutputShapeException):
        return None
    return Trace(tracker.peak_bytes, marks[-1])
