"""A regression's anchors and decoding."""

import numpy as np
import pytest
from support.task_files import load_task_data, write_label_file

from dist_glue.objectives.regression import Regression


def test_predictions_stay_inside_narrow_range_at_large_offset():
    anchors = np.linspace(1e9, 1e9 + 0.005, 26)
    probabilities = np.random.default_rng(0).dirichlet(np.full(26, 0.05), 500)
    objective = Regression(anchors=tuple(anchors))
    predictions = objective.decode_predictions(probabilities.astype(np.float32).astype(np.float64))
    assert anchors[0] <= predictions.min() and predictions.max() <= anchors[-1]
    assert predictions - 1e9 == pytest.approx(probabilities @ np.linspace(0, 0.005, 26), abs=1e-6)


def test_anchors_resolve_narrow_range_at_large_offset(tmp_path):
    scores = np.random.RandomState(0).uniform(0, 5, 400).round(2).tolist()
    data = load_task_data(write_label_file(tmp_path, [1e9 + score / 1000 for score in scores]))
    expected = load_task_data(write_label_file(tmp_path, scores)).task.objective.anchors
    assert (np.array(data.task.objective.anchors) - 1e9) * 1000 == pytest.approx(expected, abs=1e-3)
