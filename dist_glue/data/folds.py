"""The training rows that a run holds out, to calibrate it or to cross-validate a probe."""

import numpy as np
import xxhash

from dist_glue.data.eval_split import hash_texts
from dist_glue.objectives.base import Objective

FOLD_COUNT = 5
# Up to this many rows, each is worth more than the time to train again without it.
MAX_CROSS_VALIDATED_ROW_COUNT = 2000
MIN_CALIBRATION_ROW_COUNT, MAX_CALIBRATION_ROW_COUNT = 240, 1000
CALIBRATION_FRACTION = 0.07


def assign_quantiles(objective: Objective, texts: tuple[list[str], ...], labels: np.ndarray) -> np.ndarray:
    """Return a pseudorandom number in [0, 1) for each row, or infinity for rows that must be trained on.

    Copies of a text get the same number. The first fold, which a large run holds out part of, never has all of a class.
    """
    # Hashed again, because the eval splits have taken both ends of the range of `hash_texts`.
    hashes = (xxhash.xxh3_64_intdigest(hash_texts(row).to_bytes(8)) for row in zip(*texts, strict=True))
    _, group_indices = np.unique(np.fromiter(hashes, np.uint64, len(labels)), return_inverse=True)
    must_train = np.zeros(group_indices.max() + 1, bool)
    for groups in objective.stratify_groups(labels, group_indices)[0]:
        must_train[groups[-1]] |= groups[0] == groups[-1] or groups[-1] < len(must_train) / FOLD_COUNT
    return np.where(must_train[group_indices], np.inf, group_indices / len(must_train))


def split_folds(quantiles: np.ndarray, min_row_count: int) -> list[np.ndarray]:
    """Return as many of the FOLD_COUNT folds as have `min_row_count` rows together."""
    folds: list[np.ndarray] = []
    for index in range(FOLD_COUNT):
        rows = np.flatnonzero(np.floor(quantiles * FOLD_COUNT) == index)
        if 0 < len(rows) < len(quantiles) and sum(map(len, folds)) < min_row_count:
            folds.append(rows)
    return folds


def select_calibration_rows(quantiles: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the rows that the run itself holds out, and the folds that additional runs do. One of them is empty."""
    if len(quantiles) <= MAX_CROSS_VALIDATED_ROW_COUNT:
        return np.arange(0), split_folds(quantiles, MIN_CALIBRATION_ROW_COUNT)
    row_count = np.clip(CALIBRATION_FRACTION * len(quantiles), MIN_CALIBRATION_ROW_COUNT, MAX_CALIBRATION_ROW_COUNT)
    return np.flatnonzero(quantiles < row_count / len(quantiles)), []
