"""Runs a function of micro-batches on the device: eagerly, or as a replayed CUDA graph."""

import gc
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_glue.data.batch_shapes import BatchShape
from dist_glue.runs.memory import MemoryMeter

MAX_GRAPHS_PER_FUNCTION = 32
_capture_lock = threading.Lock()  # a process can capture one graph at a time


@dataclass(frozen=True)
class BatchInputs:
    """All that differs between two calls of a function. `shape` determines the size of every tensor."""

    shape: BatchShape
    tensors: dict[str, Tensor]

    def to(self, device: torch.device) -> "BatchInputs":
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}
        return BatchInputs(self.shape, moved)


class Executor:
    """The interface, and its eager implementation."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run[T: Tensor | None](
        self, key: Hashable, function: Callable[..., T], *inputs: BatchInputs, capture_after: int = 1
    ) -> T:
        """Call `function` on device copies of the host's `inputs`. Calls with equal `key` must do the same work.

        Apart from `inputs`, `function` must read and write only tensors whose addresses stay fixed until `reset`.
        A graph executor runs each shape eagerly `capture_after` times before it captures it.
        """
        return function(*(batch.to(self.device) for batch in inputs))

    def reset(self) -> None:
        """Release the captured graphs."""


@dataclass(frozen=True)
class CapturedCall:
    graph: torch.cuda.CUDAGraph
    inputs: list[BatchInputs]
    output: Tensor | None

    def replay(self, inputs: tuple[BatchInputs, ...]) -> Tensor | None:
        for target, source in zip(self.inputs, inputs, strict=True):
            for name, tensor in source.tensors.items():
                target.tensors[name].copy_(tensor, non_blocking=True)
        self.graph.replay()
        return None if self.output is None else self.output.clone()  # the next graph reuses the pool's memory


class GraphExecutor(Executor):
    """One graph for each function and shape, all in one memory pool. Eager calls give the same results."""

    def __init__(self, device: torch.device, warn: Callable[[str], None], meter: MemoryMeter | None = None) -> None:
        super().__init__(device)
        self.warn, self.meter = warn, meter
        self.graphs: dict[Hashable, dict[tuple[BatchShape, ...], CapturedCall]] = {}
        self.has_failed = False
        self._eager_counts: Counter[tuple[Hashable, tuple[BatchShape, ...]]] = Counter()
        self._pool = torch.cuda.graph_pool_handle()

    def run[T: Tensor | None](
        self, key: Hashable, function: Callable[..., T], *inputs: BatchInputs, capture_after: int = 1
    ) -> T:
        shapes = tuple(batch.shape for batch in inputs)
        # A function's first call is eager, as it initializes libraries in ways that a capture forbids.
        is_warm = key in self.graphs
        graphs = self.graphs.setdefault(key, {})
        can_capture = is_warm and not self.has_failed and len(graphs) < MAX_GRAPHS_PER_FUNCTION
        if shapes not in graphs and can_capture and self._eager_counts[key, shapes] >= capture_after:
            try:
                graphs[shapes] = self._capture(function, inputs)
            except Exception as error:  # the eager call below raises it again, unless the capture caused it
                self.has_failed = True
                reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
                self.warn(f"CUDA graph capture failed, so execution is eager from here on: {reason}")
            if self.has_failed:
                self.reset()
        if shapes in graphs:
            return graphs[shapes].replay(inputs)  # type: ignore[return-value]
        self._eager_counts[key, shapes] += 1
        return super().run(key, function, *inputs)

    def reset(self) -> None:
        with self._measure_pool():
            self.graphs.clear()
            self._eager_counts.clear()
            self._pool = torch.cuda.graph_pool_handle()
            torch.cuda.empty_cache()

    def _capture(self, function: Callable[..., Tensor | None], inputs: tuple[BatchInputs, ...]) -> CapturedCall:
        static_inputs, graph = [batch.to(self.device) for batch in inputs], torch.cuda.CUDAGraph()
        with _capture_lock, self._measure_pool(), _capture_graph(graph, self._pool):
            output = function(*static_inputs)
        return CapturedCall(graph, static_inputs, output)

    @contextmanager
    def _measure_pool(self) -> Iterator[None]:
        """Between replays the pool's memory is reserved for the graphs, but torch doesn't count it as allocated."""
        with self.meter.exclude_interval() if self.meter else nullcontext():
            yield
            if self.meter:
                segments = (
                    entry for entry in torch.cuda.memory_snapshot() if tuple(entry["segment_pool_id"]) == self._pool
                )
                self.meter.graph_bytes = sum(segment["total_size"] - segment["allocated_size"] for segment in segments)


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> Iterator[None]:
    """`torch.cuda.graph`, after whose failure eager execution still works."""
    stream = torch.cuda.current_stream()
    try:
        # "thread_local" lets NCCL's watchdog thread query its events meanwhile.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"), _protect_capture():  # type: ignore[arg-type]
            yield
    except Exception:
        # An invalidated capture leaves its stream current, and the generator in capture mode until another ends.
        torch.cuda.set_stream(stream)
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            pass
        raise


@contextmanager
def _protect_capture() -> Iterator[None]:
    """Make a synchronization raise before it invalidates the capture, and keep gc from freeing a graph."""
    sync_mode, was_collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    gc.disable()
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(sync_mode)
        if was_collecting:
            gc.enable()


def create_executor(
    device: torch.device, cuda_graphs: bool | None, warn: Callable[[str], None], meter: MemoryMeter | None = None
) -> Executor:
    return GraphExecutor(device, warn, meter) if uses_graphs(device, cuda_graphs) else Executor(device)


def uses_graphs(device: torch.device, cuda_graphs: bool | None) -> bool:
    return device.type == "cuda" and cuda_graphs is not False
