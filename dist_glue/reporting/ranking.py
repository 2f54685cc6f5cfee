"""Ranks the measured rows by score and by training memory."""

import math
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from dist_glue.reporting.comparison import get_train_memory
from dist_glue.reporting.tables import CPU_MARK, Row, Table, Value
from dist_glue.runs.execution import format_settings, get_peak_bytes, get_peak_settings
from dist_glue.utils.collections import group_by


@dataclass(frozen=True)
class RankingEntry:
    row: Row
    score: Value
    memory: Value | None  # over the ranking's tasks only
    memory_settings: str
    memory_tasks: list[str]
    is_top_score: bool  # the highest, or not distinguishable from it
    is_least_memory: bool


@dataclass(frozen=True)
class Ranking:
    tasks: list[str]
    entries: list[RankingEntry]  # by descending score
    unranked_rows: list[Row]  # those that lack a finite score on one of `tasks`
    has_best: bool  # whether the rows show that one score is above every other


def build_rankings(table: Table) -> list[Ranking]:
    """Return a ranking for each custom task. For GLUE, return one over the set of tasks with the most scores.

    If that ranking omits a row, add a second over the tasks that all rows have.
    """
    if table.is_glue:
        tasks_by_row = [[task for task in row.scores if _has_scores(row, [task])] for row in table.measured]

        def count_scores(tasks: list[str]) -> tuple[bool, int]:
            row_count = len({row.score_label for row in table.measured if _has_scores(row, tasks)})
            return bool(tasks) and row_count > 1, len(tasks) * row_count

        task_sets = [max(tasks_by_row, key=count_scores)]
        common_tasks = [task for task in table.tasks if all(task in tasks for tasks in tasks_by_row)]
        if common_tasks not in task_sets:
            task_sets.append(common_tasks)
    else:
        task_sets = [[task] for task in table.tasks]
    rankings = [_build_ranking(table.measured, tasks) for tasks in task_sets if tasks]
    return [ranking for ranking in rankings if ranking.entries]


def flag_top_scores(rows: list[Row], tasks: list[str]) -> tuple[list[bool], bool]:
    """Flag the highest score, and each whose paired interval against it includes 0. Also return whether it is the best.

    It is if it leads every other row that was scored on the most examples. Without predictions nothing is the best.
    """
    keys = [
        (sum(row.scored_row_counts[task] for task in tasks), round(_average_scores(row, tasks).mean, 1))
        if _has_scores(row, tasks)
        else None
        for row in rows
    ]
    best = max(filter(None, keys), default=None)
    is_highest = [key is not None and key == best for key in keys]
    if best is None:
        return is_highest, False
    leader = max(compress(rows, is_highest), key=lambda row: _average_scores(row, tasks).mean)
    flags, leads = [], []
    for row, key, is_tied in zip(rows, keys, is_highest, strict=True):
        is_rival = key is not None and key[0] == best[0] and row.runs != leader.runs
        first, second = leader.get_resamples(tasks), row.get_resamples(tasks)
        lead = first.compare_with(second) if is_rival and first and second else None
        flags.append(lead.low <= 0 if lead else is_tied)
        if is_rival:
            leads.append(lead is not None and lead.low > 0)
    return flags, bool(leads) and all(leads)


def flag_least_memory(rows: list[Row], memories: list[Value | None]) -> list[bool]:
    """Flag the minimum among methods with trainable parameters, separately for CPU and GPU peaks."""
    candidates = {index: memory for index, memory in enumerate(memories) if memory and rows[index].params_percent > 0}
    minimum_indices = set()
    for indices in group_by(candidates, lambda index: CPU_MARK in candidates[index].marks).values():
        least = min(round(candidates[index].mean, 2) for index in indices)
        minimum_indices |= {index for index in indices if round(candidates[index].mean, 2) == least}
    return [index in minimum_indices for index in range(len(rows))]


def _build_ranking(all_rows: list[Row], tasks: list[str]) -> Ranking:
    rows = [row for row in all_rows if _has_scores(row, tasks) and row.memory_runs.keys() & set(tasks)]
    rows.sort(key=lambda row: -_average_scores(row, tasks).mean)
    records = [[record for task in tasks for record in row.memory_runs.get(task, ())] for row in rows]
    memories = list(map(get_train_memory, records))
    (top_flags, has_best), least_flags = flag_top_scores(rows, tasks), flag_least_memory(rows, memories)
    entries = [
        RankingEntry(
            row,
            _average_scores(row, tasks),
            memories[index],
            format_settings(get_peak_settings(max(records[index], key=get_peak_bytes))),
            [task for task in tasks if task in row.memory_runs],
            top_flags[index],
            least_flags[index],
        )
        for index, row in enumerate(rows)
    ]
    return Ranking(tasks, entries, [row for row in all_rows if not _has_scores(row, tasks)], has_best)


def _has_scores(row: Row, tasks: list[str]) -> bool:
    return all(task in row.scores and math.isfinite(row.scores[task].mean) for task in tasks)


def _average_scores(row: Row, tasks: list[str]) -> Value:
    if len(tasks) == 1:
        return row.scores[tasks[0]]
    if row.average and len(tasks) == len(row.scores):
        return row.average
    marks = sorted({mark for task in tasks for mark in row.scores[task].marks})
    return Value(fmean(row.scores[task].mean for task in tasks), None, tuple(marks))
