"""Locates rows in the feature cache, and reads them from disk in the background."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.features.cache import CHECKSUM_DTYPE


@dataclass(frozen=True)
class CacheIndex:
    """The location of each row of a dataset in the cache's two tiers; -1 where a tier lacks the row."""

    buffer_offsets: np.ndarray  # in vectors
    descriptors: np.ndarray
    file_offsets: np.ndarray  # in bytes
    checksums: np.ndarray

    @classmethod
    def create_empty(cls, row_count: int) -> "CacheIndex":
        buffer_offsets, descriptors, file_offsets = np.full((3, row_count), -1)
        return cls(buffer_offsets, descriptors, file_offsets, np.zeros(row_count, CHECKSUM_DTYPE))

    @property
    def is_missing(self) -> np.ndarray:
        return (self.buffer_offsets < 0) & (self.descriptors < 0)


class CacheReader:
    def __init__(self) -> None:
        self.indices: dict[TokenizedDataset, CacheIndex] = {}
        self.has_read_corrupt_row = False  # such a row is read as zeros, so that all ranks can finish the step

    def get_index(self, dataset: TokenizedDataset) -> CacheIndex:
        return self.indices.get(dataset) or CacheIndex.create_empty(len(dataset))

    def start_read(
        self, pool: ThreadPoolExecutor, index: CacheIndex, rows: np.ndarray, vector_counts: np.ndarray, output: Tensor
    ) -> Callable[[], None]:
        """Start to read `rows`. The returned function waits until their copy to `output` is enqueued."""
        staging = output if output.is_cpu else torch.empty(output.shape, dtype=output.dtype, pin_memory=True)
        future = pool.submit(_read_rows, staging, index, rows, vector_counts[rows])

        def finish_read() -> None:
            self.has_read_corrupt_row |= not future.result()
            if staging is not output:
                output.copy_(staging, non_blocking=True)

        return finish_read


def _read_rows(output: Tensor, index: CacheIndex, rows: np.ndarray, vector_counts: np.ndarray) -> bool:
    """Fill the host tensor `output`. If a row is corrupt, zero `output` and return False.

    A memory map would count the entire cache in the resident peak.
    """
    buffers = np.split(output.view(torch.uint8).numpy(), np.cumsum(vector_counts)[:-1])
    locations = zip(index.descriptors[rows], index.file_offsets[rows], index.checksums[rows].tolist(), strict=True)
    with suppress(OSError):
        for buffer, (descriptor, offset, checksum) in zip(buffers, locations, strict=True):
            os.preadv(descriptor, [buffer.data], offset)
            if xxhash.xxh3_64_intdigest(buffer.data) != checksum:
                break
        else:
            return True
    output.zero_()
    return False
