"""The summary table that a job prints when it ends."""

from collections.abc import Iterator

from dist_glue.data.task_names import GLUE_TASK_NAMES, SAMPLE, SPLITS
from dist_glue.runs.execution import format_settings, get_peak_bytes, get_peak_settings
from dist_glue.runs.labels import format_run_label
from dist_glue.runs.records import Metric, RunRecord
from dist_glue.utils.text import (
    MEMORY_UNIT,
    align_columns,
    convert_to_memory_unit,
    format_row_count,
    replace_control_characters,
)

MAX_CLASSES_SHOWN = 10


def format_terminal_summary(records: list[RunRecord]) -> str:
    """Return a line for each finished run, then the confusion matrices of custom tasks."""
    records = [record for record in records if record.is_finished]
    if not records:
        return "No run has finished."
    available_columns = {
        (metric.split, metric.metric)
        for record in records
        for metric in record.metrics
        if metric.metric == "score" or record.task not in GLUE_TASK_NAMES
    }
    columns = [
        (split, metric) for split in SPLITS for metric in ("score", "macro_f1") if (split, metric) in available_columns
    ]
    titles = [f"{split} (rows)" if metric == "score" else "macro F1" for split, metric in columns]
    rows = [["model", "method", "task", "seed", *titles, "trainable", "peak", "seconds"]]
    distinct_settings = dict.fromkeys(map(get_peak_settings, records))
    settings_marks = {
        settings: f" [{number}]" if len(distinct_settings) > 1 else ""
        for number, settings in enumerate(distinct_settings, 1)
    }
    for record in records:
        scores = {(metric.split, metric.metric): metric for metric in record.metrics}
        peak = f"{convert_to_memory_unit(get_peak_bytes(record)):.2f}{settings_marks[get_peak_settings(record)]}"
        rows.append(
            [
                *(record.model, format_run_label(record), record.task, str(record.seed)),
                *(_format_score(record, scores.get(column)) for column in columns),
                *(f"{record.trainable_percent:.2f}%", peak, f"{record.seconds:,.0f}"),
            ]
        )
    lines = [*align_columns(rows, 3), f"peak: the highest rank's memory, in {MEMORY_UNIT}"]
    lines += [f" {mark} measured with {format_settings(settings)}" for settings, mark in settings_marks.items()]
    if any(metric.examples < metric.full_examples for record in records for metric in record.metrics):
        lines.append("* scored on a sample")
    lines += dict.fromkeys(
        f"* {replace_control_characters(record.task)}: "
        f"trained on {format_row_count(record.train_examples, record.full_train_examples)} rows"
        for record in records
        if record.is_trained_on_sample
    )
    return "\n".join(lines + [line for record in records for line in _format_confusion_matrices(record)])


def _format_score(record: RunRecord, metric: Metric | None) -> str:
    if metric is None:
        return "-"
    mark = "*" if record.is_trained_on_sample or metric.examples < metric.full_examples else ""
    row_count = f" ({format_row_count(metric.examples, metric.full_examples)})" if metric.metric == "score" else ""
    return f"{metric.value:.1f}{mark}{row_count}"


def _format_confusion_matrices(record: RunRecord) -> Iterator[str]:
    classes = record.task_definition.get("classes", ())
    if record.task in (*GLUE_TASK_NAMES, SAMPLE) or len(classes) > MAX_CLASSES_SHOWN:
        return
    for split, matrix in record.confusion.items():
        yield "\n" + replace_control_characters(
            f"{record.task}, {format_run_label(record)}, seed {record.seed}, {split}:"
        )
        counts = [[name, *(f"{count:,}" for count in row)] for name, row in zip(classes, matrix, strict=False)]
        yield from align_columns([["true \\ predicted", *classes], *counts])
