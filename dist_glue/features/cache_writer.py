"""Fills the feature cache before training. The ranks of a cache group divide the work and share the result."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from time import perf_counter

import numpy as np
import torch
import xxhash
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.packing import concatenate_ranges
from dist_glue.data.sampler import TokenBatchSampler, split_by_token_budget
from dist_glue.features.cache import FORMAT_VERSION, FeatureCache, Shard
from dist_glue.features.cache_reader import CacheIndex
from dist_glue.features.loader import FeatureLoader

CAPTURE_AFTER_SHARDS = 4  # shards are sorted by length and computed once, so only a frequent shape amortizes a capture
TIMED_SHARD_COUNT = 3  # written before comparing the write time with the compute time

DatasetShard = tuple[TokenizedDataset, Shard]


class CacheWriter:
    """Shards depend on the set of rows, but not on their order or the seed, so other runs reuse them.

    `reduce_any` is a collective: it returns whether its argument is true on any rank.
    """

    def __init__(
        self,
        cache: FeatureCache,
        loader: FeatureLoader,
        sampler: TokenBatchSampler,
        backbone_fingerprint: str,
        datasets: list[TokenizedDataset],
        reduce_any: Callable[[bool], bool],
    ) -> None:
        self.cache, self.sampler, self.datasets, self.reduce_any = cache, sampler, datasets, reduce_any
        self.extractor, self.reader = loader.extractor, loader.cache_reader
        self.reader.indices = {dataset: CacheIndex.create_empty(len(dataset)) for dataset in datasets}
        digest = self._hash_settings(backbone_fingerprint)
        self.shards = [(dataset, shard) for dataset in datasets for shard in self._create_shards(dataset, digest)]

    @property
    def total_bytes(self) -> int:
        return sum(shard.feature_bytes for _, shard in self.shards)

    @property
    def has_rows_on_disk(self) -> bool:
        return any((index.descriptors >= 0).any() for index in self.reader.indices.values())

    def update_index(self) -> bool:
        """Add the shards on disk to the reader's index. Return True if every row is in one of the two tiers."""
        indices = self.reader.indices
        for dataset, shard in self.shards:
            if opened := self.cache.open_shard(shard):
                indices[dataset].descriptors[shard.rows] = opened.descriptor
                indices[dataset].checksums[shard.rows] = opened.checksums
                indices[dataset].file_offsets[shard.rows] = shard.byte_offsets[:-1]
        return not any(index.is_missing[self._get_group_rows(dataset)].any() for dataset, index in indices.items())

    def evict_other_entries(self) -> None:
        if self.sampler.rank == self.sampler.get_cache_group_ranks(self.sampler.rank)[0]:
            self.cache.evict_entries([shard for _, shard in self._select_within_budget(self.cache.budget_bytes)])

    def list_missing_shards(self) -> list[DatasetShard]:
        """Return this rank's part of the shards that fit the disk budget and are not on disk."""
        ranks = self.sampler.get_cache_group_ranks(self.sampler.rank)
        assigned = self._select_within_budget(self.cache.budget_bytes)[ranks.index(self.sampler.rank) :: len(ranks)]
        return [(dataset, shard) for dataset, shard in assigned if self.cache.open_shard(shard) is None]

    def write_shards(
        self, pending: list[DatasetShard], only_if_faster: bool, on_progress: Callable[[int], None]
    ) -> None:
        """Stop if a write fails or, with `only_if_faster`, if writing takes longer than computing."""
        compute_seconds, write_seconds, written_count = 0.0, 0.0, 0
        for dataset, shards in self._pop_windows(pending):
            start_time = perf_counter()
            outputs = self._compute_in_scratch(dataset, shards)
            computed_time = perf_counter()
            is_stored = all(self.cache.write_shard(shard, outputs.pop(0)) for shard in shards)
            compute_seconds += computed_time - start_time
            write_seconds += perf_counter() - computed_time
            written_count += len(shards)
            is_slower = written_count >= TIMED_SHARD_COUNT and write_seconds > compute_seconds
            if not is_stored or (only_if_faster and is_slower):
                pending.clear()
            on_progress(sum(len(shard.rows) for shard in shards))

    def compute_first_window(self) -> None:
        """Compute the longest rows' features and discard them, to measure the memory that this takes."""
        self._compute_in_scratch(*next(self._pop_windows(list(self.shards))))

    def compute_peaks_key(self, *settings: object) -> str:
        """Hash the shards, and the `settings` on which the memory to compute them depends."""
        return xxhash.xxh3_128_hexdigest(repr([settings, [shard.key for _, shard in self.shards]]).encode())

    def delete_corrupt_shards(self) -> None:
        for _, shard in self.shards:
            self.cache.delete_if_corrupt(shard)

    def allocate_device_tier(self, budget_bytes: int) -> int:
        """Assign offsets in the feature buffer to the shards that fit `budget_bytes`. Return their size in bytes."""
        extractor, selected = self.extractor, self._select_within_budget(budget_bytes)
        vector_count = sum(self._count_vectors(shard) for _, shard in selected)
        scratch_capacity = 0
        if len(selected) < len(self.shards):  # growing the buffer later would copy the tier
            max_shard_size = max(self._count_vectors(shard) for _, shard in self.shards)
            scratch_capacity = 3 * max_shard_size * extractor.window_tokens // extractor.shard_tokens
        start = extractor.buffer.reallocate(scratch_capacity, vector_count)
        for dataset, shard in selected:
            start += len(self._allocate_shard(shard, self.reader.indices[dataset].buffer_offsets, start))
        return vector_count * extractor.config.vector_bytes

    def fill_device_tier(self, on_progress: Callable[[], None]) -> None:
        """Read the allocated shards from disk, and compute the others."""
        pending = []
        with ThreadPoolExecutor(1) as pool:
            for dataset, shard in self.shards:
                index = self.reader.indices[dataset]
                if (start := int(index.buffer_offsets[shard.rows[0]])) < 0:
                    break
                if index.descriptors[shard.rows[0]] < 0:
                    pending.append((dataset, shard))
                    continue
                output = self.extractor.buffer.vectors[start : start + self._count_vectors(shard)]
                vector_counts = self.extractor.config.count_vectors(dataset.lengths)
                self.reader.start_read(pool, index, shard.rows, vector_counts, output)()
        for dataset, shards in self._pop_windows(pending):
            self._compute_shards(dataset, shards, self.reader.indices[dataset].buffer_offsets)
            on_progress()

    def _pop_windows(self, pending: list[DatasetShard]) -> Iterator[tuple[TokenizedDataset, list[Shard]]]:
        """Remove one window of shards from `pending` at a time, until every rank's list is empty."""
        while self.reduce_any(bool(pending)):
            dataset = pending[0][0] if pending else self.datasets[0]
            shard_count = self.extractor.window_tokens // self.extractor.shard_tokens
            shards = [shard for owner, shard in pending[:shard_count] if owner is dataset]
            del pending[: len(shards)]
            yield dataset, shards

    def _compute_in_scratch(self, dataset: TokenizedDataset, shards: list[Shard]) -> list[Tensor]:
        start = self.extractor.reserve_scratch(sum(map(self._count_vectors, shards)))
        offsets = np.zeros(len(dataset), np.int64)
        starts = accumulate(map(self._count_vectors, shards), initial=start)
        outputs = [self._allocate_shard(shard, offsets, next(starts)) for shard in shards]
        self._compute_shards(dataset, shards, offsets)
        if self.extractor.device.type == "cuda":
            torch.cuda.synchronize()
        return outputs

    def _compute_shards(self, dataset: TokenizedDataset, shards: list[Shard], offsets: np.ndarray) -> None:
        max_tokens = self.extractor.max_tokens
        batches = [rows for shard in shards for rows in split_by_token_budget(shard.rows, dataset.lengths, max_tokens)]
        self.extractor.extract_features(dataset, batches, offsets, capture_after=CAPTURE_AFTER_SHARDS)

    def _allocate_shard(self, shard: Shard, offsets: np.ndarray, start: int) -> Tensor:
        """Set the `offsets` of the shard's rows from `start` on, and return that slice of the feature buffer."""
        offsets[shard.rows] = start + shard.byte_offsets[:-1] // self.extractor.config.vector_bytes
        return self.extractor.buffer.vectors[start : start + self._count_vectors(shard)]

    def _count_vectors(self, shard: Shard) -> int:
        return shard.feature_bytes // self.extractor.config.vector_bytes

    def _select_within_budget(self, budget_bytes: int) -> list[DatasetShard]:
        totals = accumulate(shard.file_bytes for _, shard in self.shards)
        return [entry for entry, total in zip(self.shards, totals, strict=True) if total <= budget_bytes]

    def _get_group_rows(self, dataset: TokenizedDataset) -> np.ndarray:
        return self.sampler.select_cache_group_rows(np.arange(len(dataset)), self.sampler.rank)

    def _hash_settings(self, backbone_fingerprint: str) -> xxhash.xxh3_128:
        extractor, weight_loader = self.extractor, self.extractor.weight_loader
        inputs = (dict(extractor.config.taps), extractor.output_prefix.tolist(), str(extractor.compute_dtype))
        settings: tuple = (FORMAT_VERSION, backbone_fingerprint, weight_loader.weight_format.name, *inputs)
        settings += (weight_loader.linear_format.name,) if weight_loader.linear_format else ()
        digest = xxhash.xxh3_128(repr(settings).encode())
        for key in sorted(weight_loader.patch):
            digest.update(key.encode() + weight_loader.patch[key].numpy().tobytes())
        return digest

    def _create_shards(self, dataset: TokenizedDataset, settings_digest: xxhash.xxh3_128) -> Iterator[Shard]:
        config = self.extractor.config
        for rows in split_by_token_budget(self._get_group_rows(dataset), dataset.lengths, self.extractor.shard_tokens):
            lengths, digest = dataset.lengths[rows], settings_digest.copy()
            input_ids = dataset.input_ids[concatenate_ranges(dataset.starts[rows], lengths)]
            digest.update(lengths.tobytes() + input_ids.tobytes())
            byte_offsets = np.concatenate([[0], np.cumsum(config.count_vectors(lengths) * config.vector_bytes)])
            yield Shard(digest.hexdigest(), rows, byte_offsets)
