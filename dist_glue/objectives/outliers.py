"""Find the labels of a regression that are far outside the distribution of the others."""

import numpy as np

MAX_OUTLIER_FRACTION = 0.01
MIN_DISTANCE_RATIO = 5
_TAIL_FRACTION = 0.1
_MIN_TAIL_SIZE = 10
_TAIL_MULTIPLE = 7  # a Pareto sample's largest value exceeds this with probability exp(-7), under 0.1%


def find_outliers(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the labels beyond a gap in the distances from the median.

    The ratio across the gap must exceed MIN_DISTANCE_RATIO, and more for a heavy tail, so that prices are kept.
    """
    distances = np.abs(labels - np.median(labels))
    sorted_distances = np.sort(distances[distances > 0])[::-1]
    log_distances = np.log(sorted_distances)
    max_count = min(max(1, int(MAX_OUTLIER_FRACTION * len(labels))), len(sorted_distances) - _MIN_TAIL_SIZE)
    gaps = -np.diff(log_distances)[: max(0, max_count)]
    tail_size = max(_MIN_TAIL_SIZE, int(_TAIL_FRACTION * len(sorted_distances)))
    for gap_index in np.flatnonzero(gaps > np.log(MIN_DISTANCE_RATIO))[::-1]:
        tail = log_distances[gap_index + 1 :][:tail_size]
        tail_index = np.mean(tail[:-1] - tail[-1])  # Hill's estimator
        if gaps[gap_index] > _TAIL_MULTIPLE * tail_index:
            return distances >= sorted_distances[gap_index]
    return np.zeros(len(labels), dtype=bool)
