"""One class for each row. Labels are int64 class indices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from dist_glue.objectives import analysis, metrics
from dist_glue.objectives.base import Objective, Strata
from dist_glue.objectives.calibration import minimize_with_prior
from dist_glue.objectives.label_column import LabelColumn, apply_stored_classes, are_integers
from dist_glue.objectives.label_parsing import find_class_indices, list_unseen_classes, match_class_names
from dist_glue.utils.spreadsheet import escape_formula

if TYPE_CHECKING:
    from torch import Tensor

MAX_LISTED_CLASSES = 10
UNIFORM_WEIGHTS = np.array([0, *np.geomspace(0.004, 0.6, 30).round(4)])


def describe_class_counts(classes: tuple[str, ...], counts: np.ndarray) -> str:
    entries = [f"{name!r} ({count:,})" for name, count in zip(classes, counts[:MAX_LISTED_CLASSES], strict=False)]
    remainder = f" and {len(counts) - len(entries):,} more" if len(counts) > len(entries) else ""
    empty_class_note = f"; {np.sum(counts == 0):,} of them without rows" if 0 in counts else ""
    return f"Labels: {len(counts):,} classes, {', '.join(entries)}{remainder}{empty_class_note}"


@dataclass(frozen=True)
class Classification(Objective):
    kind = "classes"
    prediction_types: ClassVar[dict[str, type]] = {"prediction": str, "probability": float}
    allows_second_position = False
    calibration_fields = ("temperature", "uniform_weight")

    classes: tuple[str, ...]
    temperature: float = 1.0
    uniform_weight: float = 0.0  # of the uniform distribution in each prediction, which accounts for wrong labels

    @classmethod
    def from_classes(
        cls,
        classes: tuple[str, ...],
        metric_names: tuple[str, ...] = ("accuracy", "macro_f1"),
        score_metric_names: tuple[str, ...] = ("accuracy",),
    ) -> Self:
        return cls(classes, metric_names, score_metric_names, classes)

    def with_digit_words(self) -> Self:
        return replace(self, label_words=tuple(map(str, range(len(self.classes)))))

    def compute_targets(self, labels: np.ndarray) -> np.ndarray:
        targets = np.zeros((len(labels), len(self.classes)), np.float32)
        targets[np.arange(len(labels)), labels] = 1
        return targets

    def compute_balancing_weights(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels, minlength=len(self.classes))
        return (len(labels) / np.count_nonzero(counts) / counts.clip(1)).astype(np.float32)

    def smooth_targets(self, targets: "Tensor", smoothing: float) -> "Tensor":
        return targets * (1 - smoothing) + targets.mean(1, keepdim=True) * smoothing

    def compute_calibrated_probabilities(self, log_probabilities: "Tensor") -> "Tensor":
        probabilities = (log_probabilities / self.temperature).softmax(-1)
        return (1 - self.uniform_weight) * probabilities + self.uniform_weight / len(self.classes)

    def fit_calibration(self, probabilities: np.ndarray, labels: np.ndarray, is_balanced: bool) -> Self:
        """The loss is that of the predicted class's probability. No prediction changes."""
        is_correct, weights = probabilities.argmax(1) == labels, UNIFORM_WEIGHTS[:, None]

        def compute_losses(log_temperature: float) -> np.ndarray:
            """Return one for each uniform weight. A nonzero one must gain a nat, as by Akaike's criterion."""
            scaled = replace(self, temperature=math.exp(log_temperature), uniform_weight=0).calibrate(probabilities)
            confidence = (1 - weights) * scaled.max(1) + weights / len(self.classes)
            return (UNIFORM_WEIGHTS > 0) - np.log(np.where(is_correct, confidence, 1 - confidence).clip(1e-12)).sum(1)

        log_temperature = minimize_with_prior(lambda value: compute_losses(value).min(), radius=3)
        uniform_weight = UNIFORM_WEIGHTS[compute_losses(log_temperature).argmin()].item()
        return replace(self, temperature=math.exp(log_temperature), uniform_weight=uniform_weight)

    @property
    def output_values(self) -> Sequence[str]:
        return self.classes

    def decode_predictions(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(1)

    def format_labels(self, labels: np.ndarray) -> list[str]:
        return [self.classes[index] for index in labels.tolist()]

    def create_prediction_columns(self, probabilities: np.ndarray) -> dict[str, list[Any]]:
        return super().create_prediction_columns(probabilities) | {"probability": probabilities.max(1).tolist()}

    def _compute_metric(self, name: str, labels: np.ndarray, predictions: np.ndarray) -> float:
        return metrics.compute_classification_metric(name, self.compute_confusion_matrix(labels, predictions))

    def compute_calibration_error(self, labels: np.ndarray, probabilities: np.ndarray) -> float:
        return metrics.compute_calibration_error(probabilities.max(1), probabilities.argmax(1) == labels)

    def parse_output_cells(self, cells: list[str]) -> np.ndarray:
        index_by_cell = {escape_formula(name): index for index, name in enumerate(self.classes)}
        return np.array([index_by_cell[cell] for cell in cells], np.int64)

    def compute_weighted_scores(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.score_metric_names == ("accuracy",):  # a confusion matrix for each resample is slow with many classes
            return metrics.compute_percentages(weights @ (labels == predictions), weights.sum(1))
        size = len(self.classes)
        matrices = (weights @ np.eye(size**2)[labels * size + predictions]).reshape(-1, size, size)
        names = self.score_metric_names
        return np.mean(
            [[metrics.compute_classification_metric(name, counts) for counts in matrices] for name in names], 0
        )

    def compute_confidences(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.max(1)

    def analyze_predictions(
        self, labels: np.ndarray, predictions: np.ndarray, confidences: np.ndarray | None
    ) -> analysis.Analysis:
        assert confidences is not None
        counts = np.array(self.compute_confusion_matrix(labels, predictions))
        return analysis.Analysis(
            analysis.rank_mistakes(confidences * (labels != predictions)),
            analysis.list_class_scores(self.classes, counts.diagonal(), counts.sum(1), counts.sum(0)),
            analysis.list_confused_pairs(self.classes, counts),
            analysis.list_calibration_bins(confidences, labels == predictions),
        )

    def with_classes_of(self, column: LabelColumn) -> Self:
        classes = self.classes + list_unseen_classes(column.labels, self.classes)
        return replace(self, classes=classes, label_words=classes)

    def create_class_labels(self) -> np.ndarray:
        return np.arange(len(self.classes))

    def compute_confusion_matrix(self, labels: np.ndarray, predictions: np.ndarray) -> list[list[int]]:
        """Return row counts by [true class][predicted class]."""
        counts = np.zeros((len(self.classes), len(self.classes)), np.int64)
        np.add.at(counts, (labels, predictions), 1)
        return counts.tolist()

    def find_collapsed_class(self, predictions: Sequence[Any]) -> str | None:
        return predictions[0] if len(set(predictions)) == 1 else None

    def parse_labels(self, column: LabelColumn) -> np.ndarray:
        return np.array(find_class_indices(column.labels, self.classes))

    def align_eval_labels[C: LabelColumn](self, column: C, training_column: LabelColumn) -> C:
        """Either file may have class indices and the other names."""
        if column.stored_classes and (
            training_column.stored_classes
            or set(self.classes) <= set(column.stored_classes)
            or not are_integers(training_column.labels)
        ):
            column = apply_stored_classes(column)
        return replace(column, labels=match_class_names(column.labels, self.classes))

    def describe_labels(self, labels: np.ndarray) -> str:
        return describe_class_counts(self.classes, np.bincount(labels, minlength=len(self.classes)))

    def stratify_groups(self, labels: np.ndarray, group_indices: np.ndarray) -> tuple[Strata, Strata]:
        order = np.lexsort((group_indices, labels))
        strata = np.split(group_indices[order], np.flatnonzero(np.diff(labels[order])) + 1)
        return strata, strata

    def stratify_rows(self, labels: np.ndarray, quantile_count: int) -> np.ndarray:
        return labels

    def parse_glue_labels(self, cells: list[Any], class_cells: Sequence[object]) -> tuple[np.ndarray, np.ndarray, str]:
        index_by_cell = {cell: index for index, cell in enumerate(class_cells)}
        labels = np.array([index_by_cell.get(cell, -1) for cell in cells], dtype=np.int64)
        return labels, labels >= 0, "one of " + ", ".join(map(str, class_cells))

    def format_glue_labels(self, predictions: np.ndarray, class_cells: Sequence[str]) -> list[str]:
        return [class_cells[index] for index in predictions.astype(np.int64).tolist()]
