"""When the held-out curve is evaluated, and on which rows. It depends on counts alone, so a resumed run keeps it."""

from dataclasses import dataclass

import numpy as np

from dist_glue.config.recipes import Recipe
from dist_glue.data.examples import TaskData

# Evaluated rows for each trained row. An evaluated row costs a third to four fifths of a trained one.
EVAL_ROW_FRACTION = 0.08
MAX_POINT_COUNT = 20
MIN_ROW_COUNT, PREFERRED_ROW_COUNT = 20, 200  # at each point
# Evaluation within an epoch discards a window of features that were computed ahead.
MIN_INTERVAL_STEPS = 50


@dataclass(frozen=True)
class EvalSchedule:
    split: str
    rows: np.ndarray  # of the held-out table, ascending
    steps: frozenset[int]


def create_eval_schedule(data: TaskData, recipe: Recipe, computes_ahead: bool) -> EvalSchedule:
    """`computes_ahead` is whether training computes its features a window ahead, without a cache."""
    split, rows = _select_split(data)
    epoch_ends = [*range(recipe.steps_per_epoch, recipe.step_count, recipe.steps_per_epoch), recipe.step_count]
    if recipe.keep_best:
        return EvalSchedule(split, rows, frozenset(epoch_ends))

    budget = int(EVAL_ROW_FRACTION * recipe.step_count * len(data.train) / recipe.steps_per_epoch)
    if budget < 2 * min(len(rows), MIN_ROW_COUNT):
        return EvalSchedule(split, rows, frozenset())
    point_count = min(max(budget // min(len(rows), PREFERRED_ROW_COUNT), 2), MAX_POINT_COUNT)
    candidates = list(range(1, recipe.step_count + 1))
    if computes_ahead and recipe.steps_per_epoch < 2 * MIN_INTERVAL_STEPS:
        candidates = epoch_ends
    elif computes_ahead:
        point_count = min(point_count, max(1, recipe.step_count // MIN_INTERVAL_STEPS))
    steps = frozenset(candidates[(len(candidates) * (index + 1) - 1) // point_count] for index in range(point_count))
    sample = np.random.RandomState(0).permutation(rows)[: budget // len(steps)]
    return EvalSchedule(split, np.sort(sample), steps)


def _select_split(data: TaskData) -> tuple[str, np.ndarray]:
    """A curve invites tuning, so it leaves out `paper_test` where other rows are held out."""
    splits = data.splits
    if "selection" in splits:
        return "selection", splits["selection"]
    if {"dev", "paper_test"} <= splits.keys() and len(rest := np.setdiff1d(splits["dev"], splits["paper_test"])):
        return "selection", rest
    split = next((name for name in ("dev_mismatched", "dev") if name in splits), "paper_test")
    return split, splits[split]
