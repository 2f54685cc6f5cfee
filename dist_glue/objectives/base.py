"""The interface between a kind of label and the rest of the package. It doesn't import torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from dist_glue.objectives.analysis import Analysis
from dist_glue.objectives.calibration import MIN_PROBABILITY
from dist_glue.objectives.label_column import LabelColumn

if TYPE_CHECKING:
    from torch import Tensor

    from dist_glue.objectives.verbalizer import Verbalizer

Strata = list[np.ndarray]


@dataclass(frozen=True)
class Objective(ABC):
    """A network outputs a distribution over `label_words`."""

    kind: ClassVar[str]  # as --label-kind names it
    prediction_types: ClassVar[dict[str, type]]  # of the columns that `create_prediction_columns` returns
    # Whether a second output position distinguishes label words that have the same first token.
    allows_second_position: ClassVar[bool]
    has_exclusive_outputs: ClassVar[bool] = True  # if False, each output has its own probability
    calibration_fields: ClassVar[tuple[str, ...]] = ()  # those that `fit_calibration` sets

    label_words: tuple[str, ...]
    metric_names: tuple[str, ...]
    score_metric_names: tuple[str, ...]  # the metrics whose mean is `score`

    # The head and the loss

    def create_verbalizer(self, tokenizer: Any) -> "Verbalizer":
        from dist_glue.objectives.verbalizer import Verbalizer

        return Verbalizer.from_words(self.label_words, tokenizer, self.allows_second_position)

    def with_digit_words(self) -> Self:
        """Apply `--labels digits`."""
        return self

    @abstractmethod
    def compute_targets(self, labels: np.ndarray) -> np.ndarray:
        """Return float32 distributions, [rows, label words]."""

    def compute_balancing_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return a factor for each column of the targets, with which every class has the same total weight."""
        raise NotImplementedError

    def smooth_targets(self, targets: "Tensor", smoothing: float) -> "Tensor":
        """Apply label smoothing, where it doesn't bias predictions."""
        return targets

    def normalize_logits(self, logits: "Tensor") -> "Tensor":
        return logits.log_softmax(-1)

    def compute_loss(self, log_probabilities: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the cross-entropy, summed over rows. A row of `targets` is scaled by that row's weight."""
        return -(log_probabilities * targets).sum()

    # Predictions

    def compute_calibrated_probabilities(self, log_probabilities: "Tensor") -> "Tensor":
        return log_probabilities.exp()

    def calibrate(self, probabilities: np.ndarray) -> np.ndarray:
        import torch

        log_probabilities = torch.from_numpy(np.log(probabilities.clip(MIN_PROBABILITY)))
        return self.compute_calibrated_probabilities(log_probabilities).numpy()

    def fit_calibration(self, probabilities: np.ndarray, labels: np.ndarray, is_balanced: bool) -> Self:
        """`probabilities` are uncalibrated, and of rows that were not trained on."""
        return self

    def with_calibration(self, calibration: Mapping[str, Any]) -> Self:
        return replace(self, **{name: calibration[name] for name in self.calibration_fields if name in calibration})

    def get_calibration(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.calibration_fields}

    @property
    @abstractmethod
    def output_values(self) -> Sequence[str | float]:
        """The class name or number that each label word represents."""

    @abstractmethod
    def decode_predictions(self, probabilities: np.ndarray) -> np.ndarray:
        """Map [rows, label words] to labels."""

    @abstractmethod
    def format_labels(self, labels: np.ndarray) -> list[Any]:
        """Return labels or predictions as class names or numbers, for output."""

    def create_prediction_columns(self, probabilities: np.ndarray) -> dict[str, list[Any]]:
        return {"prediction": self.format_labels(self.decode_predictions(probabilities))}

    def describe_decoding(self) -> dict[str, Any]:
        """Return what a reader of exported probabilities needs, beside `output_values`."""
        return {"kind": self.kind}

    @abstractmethod
    def parse_output_cells(self, cells: list[str]) -> np.ndarray:
        """The inverse of writing `format_labels` to a CSV file."""

    @abstractmethod
    def compute_weighted_scores(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return `score` for each row of `weights`, which counts how often a resample has each row."""

    def compute_confidences(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray | None:
        """Return for each row the probability by which `analyze_predictions` ranks it, if it is wrong."""
        return None

    @abstractmethod
    def analyze_predictions(
        self, labels: np.ndarray, predictions: np.ndarray, confidences: np.ndarray | None
    ) -> Analysis: ...

    def compute_metrics(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        """Return each metric, and `score`. A metric that is undefined, as for constant predictions, is 0."""
        values = {name: float(self._compute_metric(name, labels, predictions)) for name in self.metric_names}
        return values | {"score": sum(values[name] for name in self.score_metric_names) / len(self.score_metric_names)}

    @abstractmethod
    def _compute_metric(self, name: str, labels: np.ndarray, predictions: np.ndarray) -> float: ...

    def compute_calibration_error(self, labels: np.ndarray, probabilities: np.ndarray) -> float | None:
        return None

    def compute_confusion_matrix(self, labels: np.ndarray, predictions: np.ndarray) -> list[list[int]] | None:
        return None

    def find_collapsed_class(self, predictions: Sequence[Any]) -> str | None:
        """Return the class, if all of the formatted `predictions` are equal."""
        return None

    # A custom task's labels

    @abstractmethod
    def parse_labels(self, column: LabelColumn) -> np.ndarray:
        """Return the value of each of the column's distinct cells."""

    def align_eval_labels[C: LabelColumn](self, column: C, training_column: LabelColumn) -> C:
        """Return the eval file's `column`, with its labels formatted as in `training_column`."""
        return column

    def with_classes_of(self, column: LabelColumn) -> Self:
        """Return a copy with the classes appended that only `column` has."""
        return self

    def estimate_training_labels(self, row_count: int) -> np.ndarray | None:
        """For `exclude_outliers`, from what a stored run has."""
        return None

    def exclude_outliers[C: LabelColumn](self, column: C, training_labels: np.ndarray | None) -> C:
        return column

    @abstractmethod
    def describe_labels(self, labels: np.ndarray) -> str: ...

    @abstractmethod
    def stratify_groups(self, labels: np.ndarray, group_indices: np.ndarray) -> tuple[Strata, Strata]:
        """Return the strata that need a group in training, and those that need one in evaluation.

        Each stratum is an ascending array of group indices.
        """

    @abstractmethod
    def stratify_rows(self, labels: np.ndarray, quantile_count: int) -> np.ndarray:
        """Return each row's stratum under split version 1, which must not change."""

    def create_class_labels(self) -> np.ndarray:
        """Return the label of a row that has only that class, for each class."""
        return np.arange(0)

    def fit_training_labels(self, labels: np.ndarray) -> Self:
        return self

    # GLUE's files, where `class_cells` is each class's cell in the file

    def parse_glue_labels(self, cells: list[Any], class_cells: Sequence[object]) -> tuple[np.ndarray, np.ndarray, str]:
        """Return the labels, a mask of the valid ones, and a description of a valid cell."""
        raise NotImplementedError

    def format_glue_labels(self, predictions: np.ndarray, class_cells: Sequence[str]) -> list[str]:
        raise NotImplementedError
