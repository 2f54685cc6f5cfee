"""A run's labels and predictions for one split, from its directory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dist_glue.data.tasks import Task
from dist_glue.objectives.base import Objective
from dist_glue.runs.prediction_files import read_predictions
from dist_glue.runs.records import RunRecord
from dist_glue.runs.warnings import log_warning


@dataclass(frozen=True)
class StoredPredictions:
    objective: Objective
    rows: list[str]  # indices in the source file
    labels: np.ndarray
    predictions: np.ndarray
    confidences: np.ndarray | None


def load_stored_predictions(record: RunRecord, directory: Path | None, split: str) -> StoredPredictions | None:
    """Return None if the run has only its lines in the CSV summaries, or if the file is missing or was edited."""
    if directory is None or (columns := read_predictions(directory, split)) is None:
        return None
    try:
        objective = Task.deserialize(record.task_definition).objective
        labels, predictions = (objective.parse_output_cells(columns[name]) for name in ("label", "prediction"))
        confidences = np.array(columns["probability"], float) if "probability" in columns else None
        score = next(metric for metric in record.metrics if (metric.split, metric.metric) == (split, "score"))
        if len(labels) == score.examples and np.isclose(
            objective.compute_metrics(labels, predictions)["score"], score.value, atol=0.01
        ):
            return StoredPredictions(objective, columns["row"], labels, predictions, confidences)
    except (KeyError, ValueError, TypeError):
        pass
    log_warning(f"the {split} predictions in {directory} don't give its score, so it has no interval")
    return None
