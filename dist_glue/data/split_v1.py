"""Split version 1 of a user's files. Runs in formats 1 and 2 are identified by its result, so it must not change."""

from dataclasses import replace

import numpy as np

from dist_glue.data.custom_rows import CustomFiles, read_eval_rows, read_training_rows
from dist_glue.data.custom_task import define_task
from dist_glue.data.examples import Examples, TaskData
from dist_glue.data.splits import Split, assemble_task_data, draw_sampling_keys, sample_rows
from dist_glue.data.tasks import Task
from dist_glue.errors import UserError
from dist_glue.objectives.detection import detect_version_1_objective

_EVAL_FRACTION = 0.1
_MAX_EVAL_ROW_COUNT = 10_000
_MAX_QUANTILE_COUNT = 10


def _select_eval_rows(task: Task, examples: Examples) -> np.ndarray:
    """Return a mask of a tenth of each stratum. Rows with identical texts, which must be adjacent, form a group."""
    starts_group = np.zeros(len(examples), dtype=bool)
    starts_group[0] = True
    for column in examples.texts:
        texts = np.array(column, dtype=object)
        starts_group[1:] |= texts[1:] != texts[:-1]
    group_indices = starts_group.cumsum() - 1
    group_sizes = np.bincount(group_indices)
    keys = draw_sampling_keys(len(group_sizes))
    quantile_count = min(_MAX_QUANTILE_COUNT, max(1, int(len(examples) * _EVAL_FRACTION)))
    strata = task.objective.stratify_rows(examples.labels, quantile_count)
    rows_by_stratum = np.split(strata.argsort(kind="stable"), np.bincount(strata).cumsum()[:-1])
    rows_by_stratum = [rows for rows in rows_by_stratum if len(rows)]

    must_train = np.zeros(len(group_sizes), dtype=bool)
    for rows in rows_by_stratum:
        must_train[group_indices[rows[keys[group_indices[rows]].argmax()]]] = True

    fraction = min(_EVAL_FRACTION, _MAX_EVAL_ROW_COUNT / len(examples))
    is_eval = np.zeros(len(group_sizes), dtype=bool)
    for rows in rows_by_stratum:
        quota = max(1, round(fraction * len(rows)))
        groups = group_indices[rows[starts_group[rows]]]
        groups = groups[~must_train[groups]]
        groups = groups[np.lexsort((keys[groups], group_sizes[groups] > quota))]  # groups over the quota come last
        preceding_row_counts = group_sizes[groups].cumsum() - group_sizes[groups]
        is_eval[groups[preceding_row_counts < quota]] = True
    return is_eval[group_indices]


def load_custom_task_v1(
    files: CustomFiles, splits: tuple[str, ...], max_train_examples: int | None, max_eval_examples: int | None
) -> TaskData:
    """Every row is used with its full text, stored class names are ignored, and `dev` is always scored."""
    training_rows = read_training_rows(files)
    objective = detect_version_1_objective(training_rows, files.label_kind)
    task, file_rows = define_task(training_rows, objective), {"train": training_rows}
    if files.eval_file:
        file_rows["dev"] = read_eval_rows(files.eval_file, files.read_options, training_rows)
    parts = {part: rows.build_examples(objective.parse_labels(rows)) for part, rows in file_rows.items()}

    def sample_split(part: str, rows: np.ndarray, limit: int | None) -> Split:
        return Split(part, sample_rows(rows, draw_sampling_keys(len(parts[part])), limit), len(rows))

    eval_splits = (
        {"dev": sample_split("dev", np.arange(len(parts["dev"])), max_eval_examples)} if files.eval_file else {}
    )
    train_indices = np.arange(len(parts["train"]))
    for split in ("dev", "selection") if "selection" in splits else ("dev",):
        if split not in eval_splits:
            is_eval = _select_eval_rows(task, parts["train"].select_rows(train_indices))
            if not is_eval.any():
                raise UserError(f"{files.train_file} has too few distinct texts for a {split} split")
            eval_splits[split], train_indices = (
                sample_split("train", train_indices[is_eval], max_eval_examples),
                train_indices[~is_eval],
            )
    task = replace(task, objective=objective.fit_training_labels(parts["train"].labels[train_indices]))
    return assemble_task_data(task, parts, sample_split("train", train_indices, max_train_examples), eval_splits)
