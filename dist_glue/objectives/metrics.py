"""Metrics of predictions. All are scaled by 100, except the calibration error, `rmse` and `mae`.

Importing scikit-learn for these would add 80 MB to each rank's resident peak. The tests compare them with it.
"""

from collections.abc import Callable

import numpy as np

CALIBRATION_BIN_COUNT = 15


def _compute_percentage(numerator: float, denominator: float) -> float:
    return 100 * numerator / denominator if denominator else 0.0


def compute_percentages(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return np.divide(100.0 * numerators, denominators, out=np.zeros(numerators.shape), where=denominators != 0)


def _compute_class_f1(counts: np.ndarray) -> np.ndarray:
    return 200 * counts.diagonal() / np.maximum(counts.sum(0) + counts.sum(1), 1)


def _compute_macro_f1(counts: np.ndarray) -> float:
    """Average over the classes that occur in the labels or the predictions, as in scikit-learn."""
    return _compute_class_f1(counts)[counts.sum(0) + counts.sum(1) > 0].mean()


def _compute_matthews(counts: np.ndarray) -> float:
    row_count, label_counts, prediction_counts = counts.sum(), counts.sum(1), counts.sum(0)
    label_variance = row_count**2 - label_counts @ label_counts
    prediction_variance = row_count**2 - prediction_counts @ prediction_counts
    covariance = counts.trace() * row_count - label_counts @ prediction_counts
    return _compute_percentage(covariance, np.sqrt(label_variance * prediction_variance))


def _compute_pearson(labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a correlation for each row of `weights`. The first two arguments broadcast to its shape."""

    def center(values: np.ndarray) -> np.ndarray:
        values = values - values[..., :1]  # so that a constant leaves no rounding noise
        return values - (weights * values).sum(1, keepdims=True) / weights.sum(1, keepdims=True)

    labels, predictions = center(labels), center(predictions)
    variances = (weights * labels**2).sum(1) * (weights * predictions**2).sum(1)
    return compute_percentages((weights * labels * predictions).sum(1), np.sqrt(variances))


def _compute_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each value's rank, for each row of `weights`. Tied values get their mean rank."""
    _, unique_indices, tie_counts = np.unique(values, return_inverse=True, return_counts=True)
    tie_weights = np.add.reduceat(weights[:, values.argsort()], tie_counts.cumsum() - tie_counts, 1)
    return (tie_weights.cumsum(1) - tie_weights / 2)[:, unique_indices]


def compute_correlations(name: str, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`weights` is [resamples, rows], and counts how often each row occurs."""
    if name == "spearman":
        labels, predictions = _compute_ranks(labels, weights), _compute_ranks(predictions, weights)
    return _compute_pearson(labels, predictions, weights)


_CLASSIFICATION_METRICS: dict[str, Callable[[np.ndarray], float]] = {
    "accuracy": lambda counts: _compute_percentage(counts.trace(), counts.sum()),
    "f1": lambda counts: _compute_class_f1(counts)[1],
    "macro_f1": _compute_macro_f1,
    "matthews": _compute_matthews,
}
_ERROR_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "rmse": lambda labels, predictions: np.sqrt(np.mean((labels - predictions) ** 2)),
    "mae": lambda labels, predictions: np.mean(np.abs(labels - predictions)),
}


def compute_classification_metric(name: str, confusion_matrix: list[list[int]] | np.ndarray) -> float:
    return _CLASSIFICATION_METRICS[name](np.array(confusion_matrix, dtype=np.float64))  # Matthews overflows int64


def assign_calibration_bins(confidences: np.ndarray) -> np.ndarray:
    return np.minimum(confidences * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(np.int64)


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """The expected calibration error, from 0 to 1, over bins of equal width."""
    bins = assign_calibration_bins(confidences)
    return np.abs(np.bincount(bins, confidences - is_correct)).sum().item() / len(bins)


def compute_multi_label_metric(name: str, labels: np.ndarray, predictions: np.ndarray) -> float:
    """Macro F1 averages over the classes that occur in the labels or the predictions."""
    matches, totals = 2 * (labels & predictions).sum(0), labels.sum(0) + predictions.sum(0)
    if name == "micro_f1":
        return _compute_percentage(matches.sum(), totals.sum())
    return _compute_percentage((matches / totals.clip(1)).sum(), int(np.count_nonzero(totals)))


def compute_regression_metric(name: str, labels: np.ndarray, predictions: np.ndarray) -> float:
    labels, predictions = labels.astype(np.float64), predictions.astype(np.float64)
    if name in _ERROR_METRICS:
        return _ERROR_METRICS[name](labels, predictions)
    return compute_correlations(name, labels, predictions, np.ones((1, len(labels))))[0]
