from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_glue.training.eval_schedule import create_eval_schedule


@given(st.integers(1, 5000), st.integers(2, 3000), st.integers(1, 3000), st.booleans())
@settings(derandomize=True, max_examples=200, deadline=None)
def test_schedule_stays_within_row_budget_and_excludes_paper_test(train_count, dev_count, step_count, computes_ahead):
    splits = {"dev": np.arange(dev_count), "paper_test": np.arange(0, dev_count, 2)}
    steps_per_epoch = -(-train_count // 100)
    recipe = SimpleNamespace(step_count=step_count, steps_per_epoch=steps_per_epoch, keep_best=False)
    schedule = create_eval_schedule(SimpleNamespace(train=range(train_count), splits=splits), recipe, computes_ahead)
    assert len(schedule.steps) * len(schedule.rows) <= 0.08 * step_count / steps_per_epoch * train_count
    assert (schedule.rows % 2 == 1).all() and max(schedule.steps, default=step_count) == step_count
