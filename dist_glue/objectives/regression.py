"""One number for each row, predicted as the expected value of a distribution over anchors. Labels are float64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from dist_glue.errors import UserError
from dist_glue.objectives import analysis, metrics
from dist_glue.objectives.base import Objective, Strata
from dist_glue.objectives.label_column import LabelColumn
from dist_glue.objectives.label_parsing import parse_numbers
from dist_glue.objectives.outliers import find_outliers

# T5 was pre-trained to output STS-B's similarity as one of these.
SCALE_WORDS = tuple(f"{index / 5:.1f}" for index in range(26))
STSB_MAX_SCORE = 5


@dataclass(frozen=True)
class Regression(Objective):
    kind = "number"
    prediction_types: ClassVar[dict[str, type]] = {"prediction": float}
    allows_second_position = True

    label_words: tuple[str, ...] = SCALE_WORDS
    metric_names: tuple[str, ...] = ("pearson", "spearman", "rmse", "mae")
    score_metric_names: tuple[str, ...] = ("pearson", "spearman")
    anchors: tuple[float, ...] = tuple(map(float, SCALE_WORDS))  # each label word's number, ascending

    def compute_targets(self, labels: np.ndarray) -> np.ndarray:
        """A label is split between the two adjacent anchors, so that its expected value is the label."""
        anchors, rows = np.array(self.anchors), np.arange(len(labels))
        upper = np.searchsorted(anchors, labels).clip(1, len(anchors) - 1)
        interval = anchors[upper] - anchors[upper - 1]
        weight = np.divide(labels - anchors[upper - 1], interval, out=np.zeros(len(labels)), where=interval > 0)
        targets = np.zeros((len(labels), len(anchors)), np.float32)
        targets[rows, upper], targets[rows, upper - 1] = weight.clip(0, 1), 1 - weight.clip(0, 1)
        return targets

    @property
    def output_values(self) -> Sequence[float]:
        return self.anchors

    def decode_predictions(self, probabilities: np.ndarray) -> np.ndarray:
        anchors = np.array(self.anchors)
        # float32 probabilities sum to 1 only within 1e-7. That error must scale with the range, not the magnitude.
        return (anchors[0] + probabilities @ (anchors - anchors[0])).clip(anchors[0], anchors[-1])

    def format_labels(self, labels: np.ndarray) -> list[float]:
        return labels.tolist()

    def _compute_metric(self, name: str, labels: np.ndarray, predictions: np.ndarray) -> float:
        return metrics.compute_regression_metric(name, labels, predictions)

    def parse_output_cells(self, cells: list[str]) -> np.ndarray:
        return np.array(cells, np.float64)

    def compute_weighted_scores(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.mean(
            [metrics.compute_correlations(name, labels, predictions, weights) for name in self.score_metric_names], 0
        )

    def analyze_predictions(
        self, labels: np.ndarray, predictions: np.ndarray, confidences: np.ndarray | None
    ) -> analysis.Analysis:
        return analysis.Analysis(analysis.rank_mistakes(np.abs(labels - predictions)))

    def estimate_training_labels(self, row_count: int) -> np.ndarray:
        """Evenly spaced between the anchors, which are the training labels' quantiles."""
        return np.quantile(self.anchors, np.linspace(0, 1, row_count))

    def parse_labels(self, column: LabelColumn) -> np.ndarray:
        return np.array(parse_numbers(column.labels))

    def exclude_outliers[C: LabelColumn](self, column: C, training_labels: np.ndarray | None) -> C:
        """Detect an eval file's outliers jointly with `training_labels`, as the file may have too few rows."""
        values = self.parse_labels(column)
        row_values = values[column.label_indices]
        population = row_values if training_labels is None else np.concatenate([row_values, training_labels])
        is_outlier = np.isin(values, population[find_outliers(population)])
        if is_outlier.all():
            raise UserError(f"{column.path} has only labels far outside the training labels' range. Check their unit")
        return column.exclude_labels(is_outlier, "outliers, far outside the range of the other labels")

    def describe_labels(self, labels: np.ndarray) -> str:
        return f"Labels: numbers from {labels.min():.15g} to {labels.max():.15g}, trained as a regression"

    def stratify_groups(self, labels: np.ndarray, group_indices: np.ndarray) -> tuple[Strata, Strata]:
        extremes = [np.unique(group_indices[labels == value]) for value in (labels.min(), labels.max())]
        return extremes, [np.unique(group_indices)]

    def stratify_rows(self, labels: np.ndarray, quantile_count: int) -> np.ndarray:
        strata = labels.argsort(kind="stable").argsort() * quantile_count // len(labels)
        # The minimum and the maximum each get a separate stratum, so they stay in the training split.
        strata[[labels.argmin(), labels.argmax()]] = quantile_count, quantile_count + 1
        return strata

    def fit_training_labels(self, labels: np.ndarray) -> Self:
        """Set the anchors to quantiles of `labels`, so that each covers equally many rows."""
        return replace(self, anchors=tuple(np.quantile(labels, np.linspace(0, 1, len(self.label_words))).tolist()))

    def parse_glue_labels(self, cells: list[Any], class_cells: Sequence[object]) -> tuple[np.ndarray, np.ndarray, str]:
        # The hub stores float32. Text gets the same rounding, and six decimals restore 3.8 from 3.79999995.
        labels = np.array([_parse_float(cell) for cell in cells], dtype=np.float32).astype(np.float64).round(6)
        return labels, (labels >= 0) & (labels <= STSB_MAX_SCORE), f"a number from 0 to {STSB_MAX_SCORE}"

    def format_glue_labels(self, predictions: np.ndarray, class_cells: Sequence[str]) -> list[str]:
        return [f"{value:.3f}" for value in predictions.clip(0, STSB_MAX_SCORE).tolist()]


def _parse_float(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return math.nan
