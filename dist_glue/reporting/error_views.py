"""What the page shows of one run's errors."""

from dataclasses import astuple, dataclass

import numpy as np

from dist_glue.reporting.stored_predictions import StoredPredictions
from dist_glue.reporting.tables import Table, get_task_title

MAX_VIEW_COUNT = 50  # in one table


@dataclass(frozen=True)
class MatrixCell:
    index: int
    count: int
    fraction: float  # of its row

    @property
    def text(self) -> str:
        return str(self.count) if self.count < 1000 else f"{self.count / 1000:.0f}k"


@dataclass(frozen=True)
class ErrorView:
    title: str
    classes: list[tuple]
    confused_pairs: list[tuple]
    calibration: list[tuple]
    mistake_header: tuple[str, ...]
    mistakes: list[tuple]
    matrix_rows: list[tuple[str, list[MatrixCell]]]


def build_error_views(table: Table, predictions: dict[str, StoredPredictions]) -> list[ErrorView]:
    """Return one for the first seed of each row and task."""
    titles = {
        record.run_id: f"{row.score_label}, {get_task_title(task)}, seed {record.seed}"
        for row in table.measured
        for task, (record, *_) in row.runs.items()
        if record.run_id in predictions
    }
    return [_build_view(title, predictions[run_id]) for run_id, title in list(titles.items())[:MAX_VIEW_COUNT]]


def _build_view(title: str, run: StoredPredictions) -> ErrorView:
    objective = run.objective
    analysis = objective.analyze_predictions(run.labels, run.predictions, run.confidences)
    indices = analysis.mistake_indices
    columns = {"Row": [run.rows[index] for index in indices]}
    for name, values in (("Label", run.labels), ("Prediction", run.predictions)):
        columns[name] = [
            ", ".join(each) if isinstance(each, list) else each for each in objective.format_labels(values[indices])
        ]
    if run.confidences is not None:
        columns["Probability"] = run.confidences[indices].tolist()
    matrix_rows = [
        (
            str(name),
            [
                MatrixCell(index, counts[index], counts[index] / sum(counts))
                for index in np.flatnonzero(counts).tolist()
            ],
        )
        for name, counts in zip(
            objective.output_values, objective.compute_confusion_matrix(run.labels, run.predictions) or (), strict=False
        )
    ]
    return ErrorView(
        title,
        classes=[astuple(scores) for scores in sorted(analysis.classes, key=lambda scores: scores.f1)],
        confused_pairs=list(map(astuple, analysis.confused_pairs)),
        calibration=list(map(astuple, analysis.calibration)),
        mistake_header=tuple(columns),
        mistakes=list(zip(*columns.values(), strict=True)),
        matrix_rows=matrix_rows,
    )
