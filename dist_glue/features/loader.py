"""Turns micro-batches into a network's inputs: packed tokens, or the frozen backbone's features."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.sampler import MicroBatch, split_by_token_budget
from dist_glue.features.cache_reader import CacheReader
from dist_glue.features.collation import Collator, create_layout, create_packed_batch
from dist_glue.features.extractor import FeatureExtractor
from dist_glue.features.taps import Features
from dist_glue.runtime.executors import BatchInputs
from dist_glue.runtime.hardware import seed_generators

MicroBatchIterator = Generator[tuple[MicroBatch, BatchInputs]]


class TokenLoader:
    def __init__(self, collator: Collator) -> None:
        self.collator = collator

    @property
    def has_read_corrupt_row(self) -> bool:
        return False

    def iterate_inputs(
        self, dataset: TokenizedDataset, micro_batches: list[MicroBatch], skip_count: int = 0, seed_key: tuple = ()
    ) -> MicroBatchIterator:
        """Yield each micro-batch after the first `skip_count`, with its host tensors.

        Training passes a `seed_key`, which seeds the dropout of a side method's backbone.
        """
        for micro_batch in micro_batches[skip_count:]:
            yield micro_batch, self.collator.collate_batch(dataset, micro_batch.rows)

    def load_batch(self, inputs: BatchInputs, tap_indices: dict[str, Tensor] | None = None) -> Any:
        """Return the network's argument, from `inputs` on the device. This runs inside the CUDA graph."""
        return create_packed_batch(inputs)


class FeatureLoader(TokenLoader):
    """Rows that are not resident in the feature buffer are read from disk, or else computed."""

    def __init__(self, extractor: FeatureExtractor) -> None:
        super().__init__(extractor.collator)
        self.extractor, self.cache_reader = extractor, CacheReader()

    @property
    def has_read_corrupt_row(self) -> bool:
        return self.cache_reader.has_read_corrupt_row

    def load_batch(self, inputs: BatchInputs, tap_indices: dict[str, Tensor] | None = None) -> Features:
        return self.extractor.buffer.gather_features(create_layout(inputs), inputs.tensors["offsets"], tap_indices)

    def iterate_inputs(
        self, dataset: TokenizedDataset, micro_batches: list[MicroBatch], skip_count: int = 0, seed_key: tuple = ()
    ) -> MicroBatchIterator:
        extractor, index = self.extractor, self.cache_reader.get_index(dataset)
        offsets, vector_counts = index.buffer_offsets.copy(), extractor.config.count_vectors(dataset.lengths)
        is_missing = index.is_missing
        is_on_disk = ~is_missing & (offsets < 0)
        disk_rows = [micro_batch.rows[is_on_disk[micro_batch.rows]] for micro_batch in micro_batches]
        windows = [(window, rows[is_missing[rows]]) for window, rows in self._split_windows(micro_batches)]
        # Scratch space: a double buffer for micro-batches from disk, then a region for a window of computed rows.
        region_size = max((int(vector_counts[rows].sum()) for rows in disk_rows), default=0)
        window_size = max((int(vector_counts[rows].sum()) for _, rows in windows), default=0)
        scratch_offset = extractor.reserve_scratch(2 * region_size + window_size)

        def allocate_rows(rows: np.ndarray, region_index: int) -> Tensor:
            start = scratch_offset + region_index * region_size
            offsets[rows] = start + np.cumsum(vector_counts[rows]) - vector_counts[rows]
            return extractor.buffer.vectors[start : start + int(vector_counts[rows].sum())]

        with ThreadPoolExecutor(1) as pool:
            reads = (
                self.cache_reader.start_read(pool, index, rows, vector_counts, allocate_rows(rows, read_index % 2))
                if len(rows)
                else None
                for read_index, rows in enumerate(disk_rows[skip_count:])
            )
            finish_read = next(reads, None)
            # Windows don't depend on `skip_count`, so a resumed run computes the same matmuls as an uninterrupted one.
            for window, rows in windows:
                if window.stop <= skip_count:
                    continue
                if uses_dropout := bool(seed_key and extractor.dropout_p):
                    seed_generators(extractor.device, *seed_key, window.start)
                if extractor.weight_loader.provider.requires_forward(len(rows) > 0):
                    allocate_rows(rows, region_index=2)
                    batches = split_by_token_budget(rows, dataset.lengths, extractor.max_tokens)
                    extractor.extract_features(dataset, batches, offsets, training=uses_dropout)
                for micro_batch in micro_batches[max(window.start, skip_count) : window.stop]:
                    if finish_read:
                        finish_read()
                    finish_read = next(reads, None)
                    yield micro_batch, self.collator.collate_batch(dataset, micro_batch.rows, offsets, with_ids=False)

    def _split_windows(self, micro_batches: list[MicroBatch]) -> Iterator[tuple[range, np.ndarray]]:
        """Yield the indices of each window's micro-batches, and their rows."""
        start = token_count = 0
        for end, micro_batch in enumerate(micro_batches, 1):
            token_count += micro_batch.token_count
            if end == len(micro_batches) or token_count + micro_batches[end].token_count > self.extractor.window_tokens:
                yield range(start, end), np.concatenate([member.rows for member in micro_batches[start:end]])
                start, token_count = end, 0
