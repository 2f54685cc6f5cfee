"""A task and its labelled rows, from a user's files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dist_glue.data.custom_rows import CustomFiles, FileRows, read_eval_rows, read_training_rows
from dist_glue.data.examples import Examples
from dist_glue.data.task_names import SAMPLE
from dist_glue.data.tasks import GLUE, Task
from dist_glue.errors import UserError
from dist_glue.objectives.base import Objective
from dist_glue.objectives.detection import detect_objective, prepare_eval_column


@dataclass(frozen=True)
class FileExamples(Examples):
    """The rows of one file that are not excluded."""

    text_hashes: np.ndarray
    messages: tuple[str, ...]  # log lines: the file's format, and the skipped and excluded rows


def define_task(rows: FileRows, objective: Objective) -> Task:
    source = rows.path
    stem = Path(source.absolute().name.removesuffix(".gz")).stem if isinstance(source, Path) else source.name.lower()
    # Under a GLUE task's name, its scores would be compared with the published ones.
    name = f"own-{stem}" if stem in (*GLUE, SAMPLE) else stem
    prompts = ("sentence",) if len(rows.text_columns) == 1 else ("sentence1", "sentence2")
    has_indexed_classes = bool(rows.stored_classes) and rows.stored_classes == tuple(objective.output_values)
    return Task(name, "", prompts, rows.text_columns, objective, has_indexed_classes)


def read_custom_task(files: CustomFiles, max_length: int | None = None) -> tuple[Task, dict[str, FileExamples]]:
    """Return the task and its parts: `train`, and `dev` if `files.eval_file` is set. `max_length` truncates texts."""
    objective, training_rows = detect_objective(
        read_training_rows(files, max_length), files.label_kind, files.label_separator
    )
    parts = {"train": _build_examples(training_rows, objective)}
    if not np.ptp(parts["train"].labels, axis=0).any():
        label = training_rows.labels[0]
        raise UserError(
            f"{label.location} and every row after it have the label {label.text!r}. "
            "Training requires two distinct labels: add rows with another label, or check --label-column"
        )
    if files.eval_file:
        rows = read_eval_rows(files.eval_file, files.read_options, training_rows, max_length)
        rows = prepare_eval_column(rows, training_rows, objective)
        parts["dev"] = _build_examples(rows, objective, parts["train"].labels)
    return define_task(training_rows, objective), parts


def _build_examples(rows: FileRows, objective: Objective, training_labels: np.ndarray | None = None) -> FileExamples:
    rows = objective.exclude_outliers(rows, training_labels)
    examples = rows.build_examples(objective.parse_labels(rows))
    text_hashes = rows.text_hashes[examples.source_indices]
    return FileExamples(examples.texts, examples.labels, examples.source_indices, text_hashes, rows.messages)
