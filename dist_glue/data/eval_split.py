"""Selects a custom task's eval rows by a hash of the text, so that a row's split is independent of other rows."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import xxhash

from dist_glue.objectives.base import Objective

EVAL_FRACTION = 0.1
MAX_EVAL_ROW_COUNT = 10_000
_ZERO_WIDTH = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _normalize_text(text: str) -> str:
    if not text.isascii():
        text = _ZERO_WIDTH.sub("", unicodedata.normalize("NFKC", text))
    return "".join(text.casefold().split())


def hash_texts(texts: Iterable[str]) -> int:
    """Return a row's 64-bit hash, which ignores letter case, whitespace and the order of a pair."""
    return xxhash.xxh3_64_intdigest("\n".join(sorted(map(_normalize_text, texts))).encode())


def compute_sampling_keys(text_hashes: np.ndarray) -> np.ndarray:
    """Return a deterministic sort key for each row. Duplicates get distinct keys, so they are sampled independently."""
    order = text_hashes.argsort(kind="stable")
    sorted_hashes = text_hashes[order]
    occurrences = np.empty(len(order), dtype=np.uint64)
    occurrences[order] = np.arange(len(order)) - sorted_hashes.searchsorted(sorted_hashes)
    return (text_hashes + occurrences) * _ODD_MULTIPLIER


def _get_eval_fraction(row_count: int) -> float:
    """Halve EVAL_FRACTION as needed. A continuous function of `row_count` would reassign rows on every edit."""
    fraction = EVAL_FRACTION
    while fraction * row_count > MAX_EVAL_ROW_COUNT:
        fraction /= 2
    return fraction


def select_eval_rows(objective: Objective, labels: np.ndarray, text_hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose hash is in the lowest part of the range. Rows with one hash form a group.

    If the hashes assign all of a class to one split, one of its groups is reassigned to the other split.
    """
    hashes, group_indices, group_sizes = np.unique(text_hashes, return_inverse=True, return_counts=True)
    fraction = _get_eval_fraction(len(labels))
    is_oversized = group_sizes > fraction * len(labels)  # larger than the expected eval split
    is_eval = (hashes < int(fraction * 2**64)) & ~is_oversized

    train_strata, eval_strata = objective.stratify_groups(labels, group_indices)
    must_train = np.zeros(len(hashes), dtype=bool)
    for groups in train_strata:
        training_groups = groups[~is_eval[groups]]
        must_train[(training_groups if len(training_groups) else groups)[-1]] = True
    is_eval &= ~must_train
    for groups in eval_strata:
        candidates = groups[~must_train[groups]]
        if len(candidates) and not is_eval[groups].any():
            is_eval[candidates[is_oversized[candidates].argmin()]] = True
    return is_eval[group_indices]
