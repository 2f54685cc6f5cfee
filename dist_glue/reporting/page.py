"""One HTML file with every table and its charts. It has no scripts and loads nothing."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from dist_glue.reporting.error_views import build_error_views
from dist_glue.reporting.ranking import build_rankings, flag_least_memory, flag_top_scores
from dist_glue.reporting.stored_predictions import StoredPredictions
from dist_glue.reporting.tables import INTERVALS_TITLE, Cell, Row, Table, format_tasks, get_task_title
from dist_glue.runs.curves import MAX_CURVE_POINTS, Point, read_curves
from dist_glue.runs.execution import get_peak_bytes
from dist_glue.runs.records import PHASES, MemoryPeak, RunRecord
from dist_glue.utils.collections import group_by
from dist_glue.utils.text import MEMORY_UNIT, convert_to_memory_unit

MAX_RANKS_SHOWN = 8
_TRAIN_MEMORY_COLUMN, _FIRST_TASK_COLUMN = 2, 4


@dataclass(frozen=True)
class _Line:
    series_index: int  # selects the color and the dash pattern
    seed: int
    points: list[Point]


@dataclass(frozen=True)
class _RankPeaks:
    """The run with a row's highest peak."""

    row: Row
    record: RunRecord
    peaks_by_rank: dict[int, list[MemoryPeak]]


def render_page(
    tables: list[Table], run_directories: dict[str, Path], predictions: dict[str, StoredPredictions]
) -> str:
    """Both mappings are keyed by run id. A run without a directory has no curves."""
    environment = Environment(
        loader=PackageLoader("dist_glue.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "cell": Cell.from_value,
        "in_memory_unit": convert_to_memory_unit,
        "task_title": get_task_title,
        "task_titles": format_tasks,
    }
    sections = [
        {
            "table": table,
            "rankings": build_rankings(table),
            "best_cells": _find_best_cells(table),
            "error_views": build_error_views(table, predictions),
            "rank_peaks": [_select_rank_peaks(row) for row in table.measured if row.train_memory],
            **_collect_curves(table, run_directories),
        }
        for table in tables
    ]
    run_ids = {run.run_id for table in tables for row in table.measured for runs in row.runs.values() for run in runs}
    return environment.get_template("page.html").render(
        sections=sections,
        run_count=len(run_ids),
        memory_unit=MEMORY_UNIT,
        phases=PHASES,
        intervals_title=INTERVALS_TITLE,
        max_curve_points=MAX_CURVE_POINTS,
    )


def _find_best_cells(table: Table) -> set[tuple[int, int]]:
    """Return (row index, column index) pairs, among the measured rows."""
    rows = table.measured
    flags = {}
    for column, tasks in enumerate(table.task_sets, _FIRST_TASK_COLUMN):
        top_flags, has_best = flag_top_scores(rows, tasks)
        flags[column] = top_flags if has_best else []
    flags[_TRAIN_MEMORY_COLUMN] = flag_least_memory(rows, [row.train_memory for row in rows])
    return {(index, column) for column in flags for index, is_best in enumerate(flags[column]) if is_best}


def _collect_curves(table: Table, run_directories: dict[str, Path]) -> dict[str, object]:
    """Return the series' labels, and the lines by task and chart title."""
    labels: list[str] = []
    charts: dict[str, dict[str, list[_Line]]] = {task: defaultdict(list) for task in table.tasks}
    remaining_directories = dict(run_directories)  # a run can be in several rows, but is drawn once
    for row in table.measured:
        curves = [
            (task, title, _Line(len(labels), record.seed, points))
            for task, records in row.runs.items()
            for record in records
            if (directory := remaining_directories.pop(record.run_id, None))
            for title, points in read_curves(directory).items()
        ]
        for task, title, line in curves:
            charts[task][title].append(line)
        if curves:
            # With the marks, since the rows of two samples have the same label.
            marks = ",".join(sorted({mark for score in row.scores.values() for mark in score.marks}))
            labels.append(f"{row.score_label} [{marks}]" if marks else row.score_label)
    return {
        "series_labels": labels,
        "charts": {task: task_charts for task, task_charts in charts.items() if task_charts},
    }


def _select_rank_peaks(row: Row) -> _RankPeaks:
    record = max((record for records in row.memory_runs.values() for record in records), key=get_peak_bytes)
    by_rank = group_by(record.memory, lambda peak: peak.rank)
    highest_first = sorted(by_rank, key=lambda rank: -max(peak.peak_bytes for peak in by_rank[rank]))
    return _RankPeaks(row, record, {rank: by_rank[rank] for rank in sorted(highest_first[:MAX_RANKS_SHOWN])})
