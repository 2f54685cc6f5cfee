"""Detection and exclusion of a regression's outliers."""

import re
from functools import partial

import numpy as np
import pytest
from support.task_files import load_task_data, write_label_file

from dist_glue.objectives.outliers import find_outliers

SCORES = np.random.RandomState(0).uniform(0, 5, 400).round(2).tolist()


@pytest.fixture
def write_labels(tmp_path):
    return partial(write_label_file, tmp_path)


@pytest.mark.parametrize("outliers", [[9999], [-999], [45], [9999, 9999, -9999], [99, 1e12]])
def test_outliers_are_excluded_and_logged(write_labels, outliers):
    expected = load_task_data(write_labels(SCORES))
    data = load_task_data(write_labels(SCORES + outliers))
    assert (
        data.task.objective.anchors == expected.task.objective.anchors
        and data.eval_examples.texts == expected.eval_examples.texts
    )
    assert re.search(rf"excluded {len(outliers)} of \d+ rows as outliers.*line 402 ", "".join(data.messages))


def test_eval_outlier_is_detected_with_training_labels(write_labels):
    data = load_task_data(write_labels(SCORES), eval_file=write_labels([1.5, 9999, 5.5], "eval.csv"))
    assert (data.eval_examples.labels.tolist(), data.eval_examples.source_indices.tolist()) == ([1.5, 5.5], [0, 2])
    assert re.search(r"eval.csv: excluded 1 of 3 rows as outliers.*line 3 \(9999\)", "".join(data.messages))


DISTRIBUTIONS = {
    "normal": lambda generator, size: generator.normal(size=size),
    "prices": lambda generator, size: generator.lognormal(3, 1, size),
    "incomes": lambda generator, size: generator.lognormal(10, 2.5, size),
    "pareto": lambda generator, size: generator.pareto(1, size),
    "mostly zero": lambda generator, size: generator.exponential(100, size) * (generator.random(size) < 0.1),
    "two tiers": lambda generator, size: generator.uniform(1, 2, size) * np.where(np.arange(size) % 20, 1, 1000),
}


@pytest.mark.parametrize("size", [40, 400, 4000])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_skewed_labels_are_not_outliers(name, size):
    samples = [DISTRIBUTIONS[name](np.random.RandomState(seed), size) for seed in range(100)]
    assert sum(find_outliers(sample).any() for sample in samples) <= 1


def test_sentinel_among_prices_is_outlier():
    prices = np.random.RandomState(0).lognormal(3, 1, 400)
    assert np.flatnonzero(find_outliers(np.append(prices, 999_999))).tolist() == [400]
