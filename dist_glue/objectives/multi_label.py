"""Any number of classes for each row. Labels are uint8 indicators, [rows, classes]."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from dist_glue.errors import UserError
from dist_glue.objectives import analysis, metrics
from dist_glue.objectives.base import Objective, Strata
from dist_glue.objectives.calibration import MAX_LOGIT, compute_logits, fit_platt_scaling
from dist_glue.objectives.classification import describe_class_counts
from dist_glue.objectives.label_column import LabelColumn
from dist_glue.objectives.label_lists import detect_separator, split_labels
from dist_glue.objectives.label_parsing import (
    Label,
    find_class_indices,
    list_classes,
    list_unseen_classes,
    match_class_names,
)

if TYPE_CHECKING:
    from torch import Tensor

MAX_INDICATOR_COUNT = 1_000_000_000  # each takes a byte
THRESHOLDS = np.arange(5, 96) / 100
SMOOTHING_WINDOW = 9  # thresholds whose scores are averaged, as one threshold's is noisy


def _compute_log_complements(log_probabilities: "Tensor") -> "Tensor":
    return log_probabilities.expm1().neg().clamp_min(1e-30).log()


@dataclass(frozen=True)
class MultiLabel(Objective):
    """A network outputs each class's own probability."""

    kind = "multi"
    prediction_types: ClassVar[dict[str, type]] = {"prediction": list}
    allows_second_position = False
    has_exclusive_outputs = False
    calibration_fields = ("temperature", "logit_offset", "threshold", "requires_label")

    separator: str | None = None  # between the names in a cell
    temperature: float = 1.0
    logit_offset: float = 0.0
    threshold: float = 0.5
    requires_label: bool = False  # whether a row with no class above `threshold` gets its most probable one

    @classmethod
    def from_column(cls, column: LabelColumn, separator: str | None) -> Self:
        separator = separator or detect_separator(column.labels)
        names = [name for names in split_labels(column, separator) for name in names]
        if not names:
            raise UserError(f"{column.path} has no labels: every list in {column.label_column!r} is empty")
        classes, row_count = column.stored_classes or list_classes(names), len(column.source_indices)
        if len(classes) * row_count > MAX_INDICATOR_COUNT:
            raise UserError(
                f"{column.path} has {row_count:,} rows of {len(classes):,} classes, and their product's limit is "
                f"{MAX_INDICATOR_COUNT:,}. Train on a sample of it"
            )
        return cls(classes, ("micro_f1", "macro_f1"), ("micro_f1",), separator)

    def compute_targets(self, labels: np.ndarray) -> np.ndarray:
        """The classes that are present, then those that are absent, so that scaling a row scales its loss."""
        return np.concatenate([labels, 1 - labels], 1).astype(np.float32)

    def compute_balancing_weights(self, labels: np.ndarray) -> np.ndarray:
        return (len(labels) / 2 / self.compute_targets(labels).sum(0).clip(1)).astype(np.float32)

    def normalize_logits(self, logits: "Tensor") -> "Tensor":
        from torch.nn.functional import logsigmoid

        return logsigmoid(logits)

    def compute_loss(self, log_probabilities: "Tensor", targets: "Tensor") -> "Tensor":
        present, absent = targets.chunk(2, 1)
        return -(log_probabilities * present + _compute_log_complements(log_probabilities) * absent).sum()

    def compute_calibrated_probabilities(self, log_probabilities: "Tensor") -> "Tensor":
        logits = log_probabilities - _compute_log_complements(log_probabilities)
        # fp32 can't tell larger ones apart by their probabilities, so an exported model would disagree on them.
        return (logits.clamp_max(MAX_LOGIT) / self.temperature + self.logit_offset).sigmoid()

    def fit_calibration(self, probabilities: np.ndarray, labels: np.ndarray, is_balanced: bool) -> Self:
        """Platt scaling, then the threshold with the best micro F1, or macro F1 if the classes are balanced.

        All classes share the threshold: on calibrated probabilities that maximizes micro F1.
        """
        scale, offset = fit_platt_scaling(compute_logits(probabilities).flatten(), labels.flatten())
        fitted = replace(self, temperature=1 / scale, logit_offset=offset, requires_label=bool(labels.any(1).all()))
        calibrated, metric_name = fitted.calibrate(probabilities), "macro_f1" if is_balanced else "micro_f1"
        candidates = [replace(fitted, threshold=threshold) for threshold in THRESHOLDS.tolist()]
        scores = [self._compute_metric(metric_name, labels, each.decode_predictions(calibrated)) for each in candidates]
        smoothed = np.convolve(scores, np.ones(SMOOTHING_WINDOW), "same").round(9)
        best_indices = np.flatnonzero(smoothed == smoothed.max())
        return candidates[best_indices[len(best_indices) // 2]]

    @property
    def output_values(self) -> Sequence[str]:
        return self.label_words

    def decode_predictions(self, probabilities: np.ndarray) -> np.ndarray:
        predictions = (probabilities >= self.threshold).astype(np.uint8)
        if self.requires_label:
            predictions[np.arange(len(predictions)), probabilities.argmax(1)] = 1
        return predictions

    def format_labels(self, labels: np.ndarray) -> list[list[str]]:
        return [list(compress(self.label_words, row)) for row in labels.tolist()]

    def _compute_metric(self, name: str, labels: np.ndarray, predictions: np.ndarray) -> float:
        return metrics.compute_multi_label_metric(name, labels, predictions)

    def describe_decoding(self) -> dict[str, Any]:
        return super().describe_decoding() | {"threshold": self.threshold, "requires_label": self.requires_label}

    def parse_output_cells(self, cells: list[str]) -> np.ndarray:
        index_by_name = {name: index for index, name in enumerate(self.label_words)}
        return self._create_indicators([[index_by_name[name] for name in json.loads(cell)] for cell in cells])

    def compute_weighted_scores(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        match_counts, totals = (labels & predictions).sum(1), (labels + predictions).sum(1)
        return metrics.compute_percentages(2 * weights @ match_counts, weights @ totals)

    def compute_confidences(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """The largest distance of a class's probability from its label."""
        return np.abs(probabilities - labels).max(1)

    def analyze_predictions(
        self, labels: np.ndarray, predictions: np.ndarray, confidences: np.ndarray | None
    ) -> analysis.Analysis:
        """A pair is a missed class and a wrongly predicted one, in the same row."""
        missed, added = (labels > predictions).astype(np.float32), (labels < predictions).astype(np.float32)
        error_counts = (missed + added).sum(1)
        return analysis.Analysis(
            analysis.rank_mistakes(error_counts if confidences is None else confidences * (error_counts > 0)),
            analysis.list_class_scores(
                self.label_words, (labels & predictions).sum(0), labels.sum(0), predictions.sum(0)
            ),
            analysis.list_confused_pairs(self.label_words, missed.T @ added),
        )

    def with_classes_of(self, column: LabelColumn) -> Self:
        names = [name for names in self._split_cells(column) for name in names]
        return replace(self, label_words=self.label_words + list_unseen_classes(names, self.label_words))

    def _split_cells(self, column: LabelColumn) -> list[list[Label]]:
        name_lists = split_labels(column, self.separator or detect_separator(column.labels))
        names = iter(match_class_names([name for names in name_lists for name in names], self.label_words))
        return [[next(names) for _ in cell] for cell in name_lists]

    def _create_indicators(self, index_lists: list[list[int]]) -> np.ndarray:
        indicators = np.zeros((len(index_lists), len(self.label_words)), np.uint8)
        for row, indices in zip(indicators, index_lists, strict=True):
            row[indices] = 1
        return indicators

    def parse_labels(self, column: LabelColumn) -> np.ndarray:
        name_lists = self._split_cells(column)
        indices = iter(find_class_indices([name for names in name_lists for name in names], self.label_words))
        return self._create_indicators([[next(indices) for _ in names] for names in name_lists])

    def create_class_labels(self) -> np.ndarray:
        return np.eye(len(self.label_words), dtype=np.uint8)

    def describe_labels(self, labels: np.ndarray) -> str:
        return f"{describe_class_counts(self.label_words, labels.sum(0))}; {labels.sum(1).mean():.2f} in a row"

    def stratify_groups(self, labels: np.ndarray, group_indices: np.ndarray) -> tuple[Strata, Strata]:
        strata = [np.unique(group_indices[column > 0]) for column in labels.T if column.any()]
        return strata, strata

    def stratify_rows(self, labels: np.ndarray, quantile_count: int) -> np.ndarray:
        return labels.argmax(1)
