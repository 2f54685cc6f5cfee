"""Frozen weights that stay in their files, and are on the device one block at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from dist_glue.models.weight_formats import StoredWeight
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weight_provider import WeightProvider

READER_THREAD_COUNT = 4


@dataclass(eq=False)
class StreamedWeight:
    provider: "StreamedWeightProvider" = field(repr=False)
    loader: WeightLoader = field(repr=False)
    name: str
    block_index: int | None  # None for the embedding, which is read by rows

    @property
    def shape(self) -> tuple[int, ...]:
        return self.loader.weights.tensor_shapes[self.name]

    @property
    def byte_count(self) -> int:
        return self.loader.weight_format.count_bytes(self.shape)

    def load_weight(self) -> StoredWeight:
        if self.block_index is None:
            return self.loader.load_matrix(self.name).to(self.provider.device)
        return self.provider.load_weight(self, self.block_index)

    def select_rows(self, indices: Tensor) -> tuple[StoredWeight, Tensor]:
        distinct_indices, positions = indices.cpu().unique(return_inverse=True)
        rows, device = self.loader.load_rows(self.name, distinct_indices), self.provider.device
        return rows.to(device), positions.to(device, non_blocking=True)


class StreamedWeightProvider(WeightProvider):
    """Using a weight releases any other block's, so neither pass needs a hook.

    On a CPU a weight is read when it is first used, while the kernel reads the next block into the page cache.
    """

    is_resident = False
    buffered_block_count = 1

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__(device)
        self._blocks: list[list[StreamedWeight]] = []  # in the order of the forward pass
        self._is_building = False
        self._active_index: int | None = None
        self._loaded: dict[StreamedWeight, StoredWeight] = {}  # of the active block

    def build_block[M: nn.Module](self, create_module: Callable[[], M]) -> M:
        self._blocks.append([])
        self._is_building = True
        try:
            module = create_module()
        finally:
            self._is_building = False
        block_bytes = sum(weight.byte_count for weight in self._blocks[-1])
        self.buffer_bytes = max(self.buffer_bytes, self.buffered_block_count * block_bytes)
        if not self._blocks[-1]:
            self._blocks.pop()
        return self.move_module(module)

    def defer_weight(self, loader: WeightLoader, name: str) -> StreamedWeight | None:
        if not self._is_building:
            return None
        loader.weights.check_shape(name)
        is_embedding = name == loader.backbone.embedding_name
        weight = StreamedWeight(self, loader, name, None if is_embedding else len(self._blocks) - 1)
        if not is_embedding:
            self._blocks[-1].append(weight)
        self.deferred_bytes += weight.byte_count
        return weight

    @contextmanager
    def gather_parameters(self, module: nn.Module) -> Iterator[None]:
        try:
            yield
        finally:
            self._loaded = {}

    def load_weight(self, weight: StreamedWeight, block_index: int) -> StoredWeight:
        if block_index != self._active_index or not self._loaded:
            is_backward = self._active_index == block_index + 1
            self._active_index, self._loaded = block_index, {}
            upcoming = range(block_index - 1, -1, -1) if is_backward else range(block_index + 1, len(self._blocks))
            self._activate_block(block_index, upcoming)
        if weight not in self._loaded:
            self._loaded[weight] = weight.loader.load_matrix(weight.name).to(self.device)
        return self._loaded[weight]

    def _activate_block(self, block_index: int, upcoming_indices: range) -> None:
        for index in upcoming_indices[:1]:
            for weight in self._blocks[index]:
                weight.loader.weights.start_readahead(weight.name)


class CudaStreamedWeightProvider(StreamedWeightProvider):
    """While a block runs, a second stream copies the next, and threads read the one after it into pinned memory."""

    buffered_block_count = 2

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._copy_stream, self._pool = torch.cuda.Stream(device), ThreadPoolExecutor(READER_THREAD_COUNT)
        self._reads: dict[int, list[Future[StoredWeight]]] = {}  # by block index
        self._copies: dict[int, dict[StreamedWeight, StoredWeight]] = {}

    def _activate_block(self, block_index: int, upcoming_indices: range) -> None:
        if block_index not in self._copies:
            self._finish_copies()
            self._start_copy(block_index)
        self._loaded = self._finish_copies()[block_index]
        self._reads = {index: self._reads.get(index) or self._start_read(index) for index in upcoming_indices[:2]}
        for index in upcoming_indices[:1]:
            self._start_copy(index)

    def _start_read(self, block_index: int) -> list[Future[StoredWeight]]:
        reads = []
        for weight in self._blocks[block_index]:
            pinned = weight.loader.weight_format.allocate(weight.shape, pin_memory=True)
            reads.append(self._pool.submit(weight.loader.load_matrix, weight.name, pinned))
        return reads

    def _start_copy(self, block_index: int) -> None:
        sources = [read.result() for read in self._reads.pop(block_index, None) or self._start_read(block_index)]
        # The targets belong to the compute stream, and may reuse memory that its queued kernels still read.
        targets = {
            weight: weight.loader.weight_format.allocate(weight.shape, device=self.device)
            for weight in self._blocks[block_index]
        }
        self._copy_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._copy_stream):
            for target, source in zip(targets.values(), sources, strict=True):
                for target_part, source_part in zip(target.parts, source.parts, strict=True):
                    target_part.copy_(source_part, non_blocking=True)
                    target_part.record_stream(self._copy_stream)  # in case the provider is freed during the copy
        self._copies[block_index] = targets

    def _finish_copies(self) -> dict[int, dict[StreamedWeight, StoredWeight]]:
        """The host waits too. If it ran ahead of the GPU, it would pin one block after another."""
        self._copy_stream.synchronize()
        copies, self._copies = self._copies, {}
        return copies


def create_local_provider(device: torch.device, streams_backbone: bool) -> WeightProvider:
    if not streams_backbone:
        return WeightProvider(device)
    return CudaStreamedWeightProvider(device) if device.type == "cuda" else StreamedWeightProvider(device)
