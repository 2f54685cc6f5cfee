"""Builds tables from runs: means over seeds, and a row for each set of memory settings."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from dist_glue.data.task_names import GLUE_TASK_NAMES
from dist_glue.errors import UserError, create_unknown_name_error
from dist_glue.reporting import published
from dist_glue.reporting.bootstrap import Resamples
from dist_glue.reporting.grouping import Result, RunGroup, Settings, group_runs
from dist_glue.reporting.notes import ScoreMarks, build_notes
from dist_glue.reporting.row_settings import label_results
from dist_glue.reporting.tables import CPU_MARK, MULTI_RANK_MARK, Row, Table, Value
from dist_glue.reporting.task_columns import assign_columns
from dist_glue.runs.execution import (
    format_settings,
    get_memory_settings,
    get_peak_bytes,
    get_peak_settings,
    is_cpu_run,
)
from dist_glue.runs.records import RunRecord
from dist_glue.runs.warnings import log_warning
from dist_glue.utils.collections import group_by
from dist_glue.utils.text import convert_to_memory_unit


def select_results(records: list[RunRecord], split: str | None, tasks: Sequence[str]) -> list[Result]:
    """`split` defaults to paper_test if a run has it, and otherwise to dev. An empty `tasks` selects all tasks."""
    known_tasks = [*GLUE_TASK_NAMES, *sorted({record.task for record in records} - set(GLUE_TASK_NAMES))]
    for task in tasks:
        if task not in known_tasks:
            raise create_unknown_name_error("task", task, known_tasks)
    requested = [record for record in records if not tasks or record.task in tasks]
    results = [result for record in requested if (result := _select_result(record, split))]
    if not results:
        available = sorted({f"{record.task} on {metric.split}" for record in records for metric in record.metrics})
        listing = ", ".join(available) or "none"
        raise UserError(f"no run has a score for these tasks and this split. Available: {listing}")
    if unscored_ids := {record.run_id for record in requested} - {result.record.run_id for result in results}:
        log_warning(f"skipped {len(unscored_ids)} run(s) with no score on {split or 'any split'}")
    tables = group_by(assign_columns(results), lambda result: result.table_key).values()
    return [result for members in tables for result in label_results(members)]


def _select_result(record: RunRecord, split: str | None) -> Result | None:
    scores = {metric.split: metric for metric in record.metrics if metric.metric == "score"}
    # `split` applies only to GLUE's tasks.
    choices = [split] if split and record.task in GLUE_TASK_NAMES else [published.SPLIT, "dev", *scores]
    return next((Result(record, scores[choice], record.task) for choice in choices if choice in scores), None)


def build_tables(
    results: list[Result], tasks: Sequence[str], show_published: bool, resamples: dict[str, Resamples]
) -> list[Table]:
    """A GLUE task in `tasks` has a column even if no run has a score for it. `resamples` are by run id."""
    groups = group_by(results, lambda result: result.table_key)
    keys = sorted(groups, key=lambda key: (key[0], -groups[key][0].record.backbone_params, key))
    tables = [_build_table(groups[key], _get_model_name(groups[key], results), tasks, show_published) for key in keys]
    for row in (row for table in tables for row in table.measured):
        for task, records in row.runs.items():
            if all(record.run_id in resamples for record in records):
                row.resamples[task] = Resamples.average([resamples[record.run_id] for record in records])
    return tables


def _get_model_name(results: list[Result], all_results: list[Result]) -> str:
    name = min((result.record.model for result in results), key=len)
    fingerprints = {result.record.backbone_fingerprint for result in all_results if result.record.model == name}
    return name if len(fingerprints) == 1 else f"{name} (weights {results[0].record.backbone_fingerprint[:8]})"


def _order_columns(results: list[Result], requested_tasks: Sequence[str]) -> list[str]:
    task_by_column = {result.column: result.record.task for result in results}
    if results[0].record.task in GLUE_TASK_NAMES:
        glue_tasks = [task for task in dict.fromkeys(requested_tasks) if task in GLUE_TASK_NAMES]
        return glue_tasks or [task for task in GLUE_TASK_NAMES if task in task_by_column]
    positions = {task: index for index, task in enumerate(requested_tasks)}
    return sorted(task_by_column, key=lambda column: (positions.get(task_by_column[column], 0), column))


def _build_table(results: list[Result], model: str, requested_tasks: Sequence[str], show_published: bool) -> Table:
    first_result, columns = results[0], _order_columns(results, requested_tasks)
    is_glue = first_result.record.task in GLUE_TASK_NAMES
    groups = group_runs(results)
    common_settings = frozenset.intersection(*(group.settings for group in groups))
    marks = ScoreMarks(groups, columns)
    rows = [row for group in groups for row in _build_rows(group, columns, common_settings, marks)]
    for name, members in group_by(rows, lambda row: row.name).items():
        for row in members if name and len({(row.method, row.variant) for row in members}) > 1 else ():
            row.name = f"{name} ({', '.join(filter(None, (row.method, row.variant)))})"
    table = Table(
        model,
        first_result.record.recipe,
        first_result.score.split,
        is_glue,
        columns,
        rows,
        format_settings(sorted(common_settings)),
    )
    paths = {path for result in results for path in (result.record.model, *result.record.data_files.values())}
    table.local_paths = [path for path in paths if Path(path).is_absolute()]
    figures = (
        published.get_published_figures(result.record.model for result in results) if is_glue and show_published else {}
    )
    if table.split == published.SPLIT:
        table.published = [_build_published_row(method, figures, columns) for method, figures in figures.items()]
    table.notes = build_notes(table, results, marks, has_published_figures=bool(figures))
    return table


def _build_rows(group: RunGroup, columns: list[str], common_settings: Settings, marks: ScoreMarks) -> Iterator[Row]:
    seed_results = {column: group.get_seed_results(column) for column in columns if column in group.results}
    by_seed = {
        column: {result.record.seed: result.score.value for result in seeds} for column, seeds in seed_results.items()
    }
    cell_marks = {column: marks.get_marks(seeds) for column, seeds in seed_results.items()}
    scores = {column: _average_seeds(list(by_seed[column].values()), tuple(cell_marks[column])) for column in by_seed}
    has_average = len(scores) == len(columns) and columns[0] in GLUE_TASK_NAMES

    results = [result for column in seed_results for result in group.results[column]]
    by_settings = group_by(results, lambda result: get_memory_settings(result.record))
    common_memory_settings = set.intersection(*map(set, by_settings))
    for settings in sorted(by_settings):
        records = [result.record for result in by_settings[settings]]
        by_column = group_by(by_settings[settings], lambda result: result.column)
        yield Row(
            group.method,
            variant=format_settings(sorted(group.settings - common_settings)),
            params_percent=max(record.trainable_percent for record in records),
            train_memory=get_train_memory(records),
            test_memory=Value(convert_to_memory_unit(max(record.inference_bytes for record in records))),
            scores=scores,
            average=_average_tasks(scores, list(by_seed.values())) if has_average else None,
            seed_counts={column: len(seeds) for column, seeds in seed_results.items()},
            scored_row_counts={column: seeds[0].score.examples for column, seeds in seed_results.items()},
            runs={column: [result.record for result in seeds] for column, seeds in seed_results.items()},
            memory_runs={column: [result.record for result in members] for column, members in by_column.items()},
            memory_settings=get_peak_settings(max(records, key=get_peak_bytes)),
            memory_variant=format_settings(pair for pair in settings if pair not in common_memory_settings),
            name=min(filter(None, (result.record.run_name for result in results)), default=""),
            picks={
                column: format_settings(sorted(seeds[0].picks))
                for column, seeds in seed_results.items()
                if seeds[0].picks
            },
            score_notes=list(dict.fromkeys(note for notes in cell_marks.values() for note in notes.values())),
        )


def _average_seeds(values: list[float], marks: tuple[str, ...]) -> Value:
    mean = fmean(values)
    if len(values) == 1:
        return Value(mean, None, marks)
    # statistics.stdev fails on NaN, which a diverged run can score.
    return Value(mean, math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - 1)), marks)


def _average_tasks(scores: dict[str, Value], by_seed: list[dict[int, float]]) -> Value:
    """The average has a deviation only if every task ran with the same seeds."""
    marks = tuple(sorted({mark for score in scores.values() for mark in score.marks}))
    if all(task.keys() == by_seed[0].keys() for task in by_seed):
        return _average_seeds([fmean(task[seed] for task in by_seed) for seed in by_seed[0]], marks)
    return Value(fmean(score.mean for score in scores.values()), None, marks)


def get_train_memory(records: list[RunRecord]) -> Value | None:
    """Return the highest peak of `records`, which have equal memory settings."""
    if not (peak_bytes := max(map(get_peak_bytes, records), default=0)):
        return None
    marks = (CPU_MARK,) * is_cpu_run(records[0]) + (MULTI_RANK_MARK,) * (records[0].world_size > 1)
    return Value(convert_to_memory_unit(peak_bytes), None, marks)


def _build_published_row(method: str, figures: tuple[float, ...], tasks: list[str]) -> Row:
    params_percent, train_memory, test_memory, *all_scores, average = figures
    scores = {task: Value(score) for task, score in zip(GLUE_TASK_NAMES, all_scores, strict=True) if task in tasks}
    if len(tasks) < len(GLUE_TASK_NAMES):
        average = fmean(score.mean for score in scores.values())
    seed_counts = dict.fromkeys(tasks, published.SEEDS)
    return Row(method, "", params_percent, Value(train_memory), Value(test_memory), scores, Value(average), seed_counts)
