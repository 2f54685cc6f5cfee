"""Scores a saved run on a labelled table."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dist_glue.data.custom_rows import read_labelled_rows
from dist_glue.data.tables.memory_table import TableSource
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.tasks import Task
from dist_glue.objectives.detection import prepare_scored_column
from dist_glue.utils.console import Console

CHUNK_ROW_COUNT = 8192
MAX_TEXT_LENGTH = 300  # of a listed mistake


@dataclass(frozen=True)
class EvaluationInput:
    source: TableSource
    text_columns: tuple[str, ...] | None = None
    label_column: str | None = None
    read_options: ReadOptions | None = None


def evaluate_table(
    task: Task,
    max_length: int,
    train_row_count: int,
    compute_probabilities: Callable[[tuple[list[str], ...]], np.ndarray],
    table: EvaluationInput,
    console: Console,
) -> dict[str, Any]:
    """The table is read and checked to its end before `compute_probabilities` is called."""
    rows = read_labelled_rows(
        table.source, task, table.text_columns, table.label_column, table.read_options, max_length
    )
    rows = prepare_scored_column(rows, task.objective, has_indexed_classes=task.has_indexed_classes)
    rows = task.objective.exclude_outliers(rows, task.objective.estimate_training_labels(train_row_count))
    objective = task.objective.with_classes_of(rows)
    # In the order of the file, which `Examples` doesn't keep.
    examples = rows.build_examples(objective.parse_labels(rows))
    examples = examples.select_rows(examples.source_indices.argsort())
    for message in rows.messages:
        console.log_info(message)

    chunks = []
    with console.create_progress_bar("evaluate", "row") as progress_bar:
        progress_bar.start(len(examples))
        for start in range(0, len(examples), CHUNK_ROW_COUNT):
            chunks.append(
                compute_probabilities(tuple(column[start : start + CHUNK_ROW_COUNT] for column in examples.texts))
            )
            progress_bar.advance(len(chunks[-1]))
    known_count = len(task.objective.label_words)
    probabilities = np.pad(np.concatenate(chunks), [(0, 0), (0, len(objective.label_words) - known_count)])

    labels, predictions = examples.labels, objective.decode_predictions(probabilities)
    metrics = objective.compute_metrics(labels, predictions)
    if (error := objective.compute_calibration_error(labels, probabilities)) is not None:
        metrics["calibration_error"] = error
    analysis = objective.analyze_predictions(labels, predictions, objective.compute_confidences(labels, probabilities))
    mistakes = examples.select_rows(indices := np.array(analysis.mistake_indices, np.int64))
    columns = {
        "row": mistakes.source_indices.tolist(),
        "texts": [[text[:MAX_TEXT_LENGTH] for text in row] for row in zip(*mistakes.texts, strict=True)],
        "label": objective.format_labels(mistakes.labels),
        **objective.create_prediction_columns(probabilities[indices]),
    }
    unseen_names = set(objective.output_values[known_count:])
    details = asdict(analysis)
    del details["mistake_indices"]
    return {
        **metrics,
        "rows": len(examples),
        "unseen_labels": {scores.name: scores.rows for scores in analysis.classes if scores.name in unseen_names},
        **details,
        "mistakes": [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)],
    }
