"""Metrics, compared with scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from dist_glue.data.tasks import GLUE
from dist_glue.objectives.classification import Classification
from dist_glue.objectives.regression import Regression


def compute_glue_metrics(task_name, labels, predictions):
    return GLUE[task_name].objective.compute_metrics(np.array(labels), np.array(predictions))


@pytest.mark.parametrize(("class_count", "row_count"), [(2, 50), (3, 200), (77, 60), (2, 400_000)])
def test_classification_metrics_match_scikit_learn(class_count, row_count):
    generator = np.random.default_rng(row_count)
    labels = generator.integers(class_count, size=row_count)
    predictions = np.where(generator.random(row_count) < 0.6, labels, generator.integers(class_count, size=row_count))
    classes = tuple(map(str, range(class_count)))
    objective = Classification.from_classes(classes, ("accuracy", "f1", "macro_f1", "matthews"), ("matthews",))
    matthews = 100 * reference.matthews_corrcoef(labels, predictions)
    assert objective.compute_metrics(labels, predictions) == pytest.approx(
        {
            "accuracy": 100 * reference.accuracy_score(labels, predictions),
            "f1": 100 * reference.f1_score(labels == 1, predictions == 1, zero_division=0),
            "macro_f1": 100 * reference.f1_score(labels, predictions, average="macro"),
            "matthews": matthews,
            "score": matthews,
        }
    )
    expected = reference.confusion_matrix(labels, predictions, labels=range(class_count))
    assert objective.compute_confusion_matrix(labels, predictions) == expected.tolist()


def test_regression_metrics_with_ties_match_scipy():
    generator = np.random.default_rng(0)
    labels = generator.integers(26, size=300) / 5
    predictions = (labels + generator.normal(size=300)).round(1)
    pearson, spearman = 100 * stats.pearsonr(labels, predictions)[0], 100 * stats.spearmanr(labels, predictions)[0]
    assert Regression().compute_metrics(labels, predictions) == pytest.approx(
        {
            "pearson": pearson,
            "spearman": spearman,
            "rmse": reference.root_mean_squared_error(labels, predictions),
            "mae": reference.mean_absolute_error(labels, predictions),
            "score": (pearson + spearman) / 2,
        }
    )
    assert Regression().compute_confusion_matrix(labels, predictions) is None


def test_mrpc_score_is_mean_of_f1_and_accuracy():
    assert compute_glue_metrics("mrpc", [1, 1, 1, 0], [1, 0, 0, 0]) == {"f1": 50, "accuracy": 50, "score": 50}
    assert compute_glue_metrics("mrpc", [1, 1, 1, 0], [1, 1, 1, 1])["score"] == pytest.approx((75 + 600 / 7) / 2)


def test_cola_score_is_matthews_correlation():
    metrics = compute_glue_metrics("cola", [1, 1, 1, 0], [1, 0, 0, 0])
    assert metrics == pytest.approx({"matthews": 100 / 3, "accuracy": 50, "score": 100 / 3})


@pytest.mark.filterwarnings("error")
def test_constant_predictions_score_zero():
    assert compute_glue_metrics("cola", [0, 1, 1], [1, 1, 1])["score"] == 0
    assert compute_glue_metrics("qqp", [0, 0, 0], [0, 0, 0])["f1"] == 0
    assert compute_glue_metrics("stsb", [0.0, 1, 5], [0.1] * 3) == {"pearson": 0, "spearman": 0, "score": 0}
    assert compute_glue_metrics("stsb", [2.0], [3.0])["score"] == 0


def test_regression_metrics_are_invariant_to_large_offset():
    generator = np.random.default_rng(0)
    labels = generator.uniform(0, 0.005, 300)
    predictions = labels + generator.normal(0, 0.001, 300)
    expected = Regression().compute_metrics(labels, predictions)
    assert Regression().compute_metrics(labels + 1e9, predictions + 1e9) == pytest.approx(expected, rel=1e-3)
