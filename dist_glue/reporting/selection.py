"""`--select-best`: for each row and task, the value of a setting with the best mean score on `selection`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from dist_glue.errors import UserError
from dist_glue.reporting.grouping import Result, sort_settings
from dist_glue.reporting.row_settings import resolve_setting_name
from dist_glue.reporting.stored_predictions import load_stored_predictions
from dist_glue.reporting.tables import get_task_title
from dist_glue.runs.records import RunRecord
from dist_glue.runs.warnings import log_warning
from dist_glue.utils.collections import group_by

# The reported split that contains a task's selection rows, besides `selection` itself.
OVERLAPPING_SPLITS = dict.fromkeys(("cola", "mrpc", "rte", "stsb", "sample"), "dev") | {"mnli": "dev_mismatched"}


def select_best(
    results: list[Result], requested_names: Sequence[str], run_directories: dict[str, Path]
) -> list[Result]:
    """Keep the best candidate's seeds, and move the named settings from their `settings` to their `picks`."""
    records = [result.record for result in results]
    names = {resolve_setting_name(name, records, "--select-best") for name in requested_names}
    split_results = []
    for result in results:
        picks = frozenset(pair for pair in result.settings if pair[0] in names)
        split_results.append(replace(result, settings=result.settings - picks, picks=picks))
    if missing_names := names - {name for result in split_results for name, _ in result.picks}:
        raise UserError(f"--select-best {min(missing_names)}: every run has its default, so there is nothing to select")

    def get_cell_key(result: Result) -> tuple:
        return result.table_key, result.record.method, result.settings, result.column, result.extent

    selected = []
    for members in group_by(split_results, get_cell_key).values():
        by_picks = group_by(members, lambda result: result.picks)
        candidates = [by_picks[picks] for picks in sorted(by_picks, key=sort_settings)]
        selected += candidates[0] if len(candidates) == 1 else _select_candidate(candidates, run_directories)
    return selected


def _select_candidate(candidates: list[list[Result]], run_directories: dict[str, Path]) -> list[Result]:
    """Of equal scores, the lowest value wins."""
    first = candidates[0][0]
    subject = f"{first.record.method} on {get_task_title(first.column)}"
    if first.score.split in ("selection", OVERLAPPING_SPLITS.get(first.record.task)):
        raise UserError(
            f"--select-best would choose {subject} on rows of {first.score.split}, which the table reports. "
            "Report paper_test, from runs with --splits selection,paper_test"
        )
    scores = [
        {result.record.seed: _get_selection_score(result.record, run_directories, subject) for result in members}
        for members in candidates
    ]
    if len({frozenset(by_seed) for by_seed in scores}) > 1:
        log_warning(f"the candidates for {subject} have different seeds. Finish the sweep for a fair choice")
    means = [fmean(by_seed.values()) for by_seed in scores]
    return candidates[max(range(len(means)), key=lambda index: -math.inf if math.isnan(means[index]) else means[index])]


def _get_selection_score(record: RunRecord, run_directories: dict[str, Path], subject: str) -> float:
    scores = {metric.split: metric.value for metric in record.metrics if metric.metric == "score"}
    if (score := scores.get("selection", scores.get("dev_mismatched"))) is not None:
        return score
    if OVERLAPPING_SPLITS.get(record.task) == "dev":  # the selection rows are those of dev that paper_test lacks
        directory = run_directories.get(record.run_id)
        dev, test = (load_stored_predictions(record, directory, split) for split in ("dev", "paper_test"))
        if dev and test and (rows := ~np.isin(dev.rows, test.rows)).any():
            return dev.objective.compute_metrics(dev.labels[rows], dev.predictions[rows])["score"]
    raise UserError(f"--select-best: {subject} has no score on selection. Train with --splits selection,paper_test")
