"""Splits global batches into micro-batches. Every rank computes the same split, so no communication is needed."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class MicroBatch:
    rows: np.ndarray  # this rank's, longest first. If empty, the rank runs a padding row to join the collectives
    token_count: int  # on the rank that has the most
    global_batch: np.ndarray
    is_last: bool  # of the global batch


def create_epoch_batches(rows: np.ndarray, batch_size: int, shuffle_seed: int, epoch: int) -> list[np.ndarray]:
    # RandomState's stream is the same in every version of numpy.
    return split_into_batches(np.random.RandomState([shuffle_seed, epoch]).permutation(rows), batch_size)


def split_into_batches(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


def split_by_token_budget(rows: np.ndarray, lengths: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    parts = _split_evenly(_sort_longest_first(rows, lengths), lengths, math.ceil(lengths[rows].sum() / max_tokens))
    return [part for part in parts if len(part)]


def _sort_longest_first(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return rows[np.argsort(-lengths[rows], kind="stable")]


def _split_evenly(rows: np.ndarray, lengths: np.ndarray, part_count: int) -> list[np.ndarray]:
    """Return consecutive parts whose token counts differ by about one row."""
    row_lengths = lengths[rows]
    boundaries = row_lengths.sum() * np.arange(1, part_count) / part_count
    return np.split(rows, np.searchsorted(np.cumsum(row_lengths) - row_lengths, boundaries))


@dataclass(frozen=True)
class TokenBatchSampler:
    """Ranks in one cache group share a feature cache. A row always goes to the same group, so it is cached once."""

    rank: int
    cache_groups: tuple[int, ...]  # of each rank
    max_tokens: int

    def get_cache_group_ranks(self, rank: int) -> list[int]:
        return [other for other, group in enumerate(self.cache_groups) if group == self.cache_groups[rank]]

    def select_cache_group_rows(self, rows: np.ndarray, rank: int) -> np.ndarray:
        return rows[np.array(self.cache_groups)[rows % len(self.cache_groups)] == self.cache_groups[rank]]

    def split_batch(self, global_batch: np.ndarray, lengths: np.ndarray) -> list[MicroBatch]:
        sorted_rows = _sort_longest_first(global_batch, lengths)
        rows_by_rank: dict[int, np.ndarray] = {}
        for first_rank in {self.cache_groups.index(group) for group in self.cache_groups}:
            ranks, rows = self.get_cache_group_ranks(first_rank), self.select_cache_group_rows(sorted_rows, first_rank)
            rows_by_rank |= {rank: rows[index :: len(ranks)] for index, rank in enumerate(ranks)}
        token_count = max(int(lengths[rows].sum()) for rows in rows_by_rank.values())
        part_count = min(math.ceil(token_count / self.max_tokens), max(map(len, rows_by_rank.values())))
        return [
            MicroBatch(rows, math.ceil(token_count / part_count), global_batch, is_last=index == part_count - 1)
            for index, rows in enumerate(_split_evenly(rows_by_rank[self.rank], lengths, part_count))
        ]
