"""Where predictions go wrong: each class's scores, confused pairs, calibration and confident mistakes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dist_glue.objectives.metrics import CALIBRATION_BIN_COUNT, assign_calibration_bins, compute_percentages

MAX_PAIR_COUNT, MAX_MISTAKE_COUNT = 20, 50


@dataclass(frozen=True)
class ClassScores:
    name: str
    precision: float
    recall: float
    f1: float
    rows: int


@dataclass(frozen=True)
class ConfusedPair:
    label: str
    prediction: str
    rows: int


@dataclass(frozen=True)
class CalibrationBin:
    min_probability: float
    max_probability: float
    mean_probability: float
    accuracy: float  # from 0 to 1
    rows: int


@dataclass(frozen=True)
class Analysis:
    """Field names are the keys of `evaluate`'s output."""

    mistake_indices: list[int]  # the most confident, or the largest, first
    classes: list[ClassScores] = field(default_factory=list)
    confused_pairs: list[ConfusedPair] = field(default_factory=list)
    calibration: list[CalibrationBin] = field(default_factory=list)


def list_class_scores(
    names: Sequence[str], match_counts: np.ndarray, label_counts: np.ndarray, prediction_counts: np.ndarray
) -> list[ClassScores]:
    """For the classes that occur in the labels or the predictions."""
    totals = label_counts + prediction_counts
    columns = [
        compute_percentages(match_counts, counts).tolist() for counts in (prediction_counts, label_counts, totals / 2)
    ]
    rows = zip(names, *columns, label_counts.tolist(), strict=True)
    return [ClassScores(*row) for row, total in zip(rows, totals, strict=True) if total]


def list_confused_pairs(names: Sequence[str], counts: np.ndarray) -> list[ConfusedPair]:
    """`counts` is by [label][prediction]."""
    errors = counts * (1 - np.eye(len(counts), dtype=counts.dtype))
    pairs = (divmod(index, len(counts)) for index in rank_mistakes(errors.flatten(), MAX_PAIR_COUNT))
    return [
        ConfusedPair(names[label], names[prediction], int(errors[label, prediction])) for label, prediction in pairs
    ]


def list_calibration_bins(confidences: np.ndarray, is_correct: np.ndarray) -> list[CalibrationBin]:
    indices, bins = assign_calibration_bins(confidences), []
    for index in np.unique(indices).tolist():
        members, bounds = indices == index, (index / CALIBRATION_BIN_COUNT, (index + 1) / CALIBRATION_BIN_COUNT)
        bins.append(
            CalibrationBin(
                *bounds, float(confidences[members].mean()), float(is_correct[members].mean()), int(members.sum())
            )
        )
    return bins


def rank_mistakes(severities: np.ndarray, limit: int = MAX_MISTAKE_COUNT) -> list[int]:
    """Return the indices of the largest nonzero `severities`."""
    indices = np.flatnonzero(severities)
    return indices[(-severities[indices]).argsort(kind="stable")[:limit]].tolist()
