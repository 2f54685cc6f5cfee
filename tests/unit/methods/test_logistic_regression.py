import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from dist_glue.data.folds import assign_quantiles, split_folds
from dist_glue.methods.pooled import logistic_regression
from dist_glue.methods.pooled.base import PooledRows
from dist_glue.objectives.classification import Classification

OBJECTIVE = Classification.from_classes(tuple("abcd"))


def create_rows(signal):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=300)
    vectors = torch.tensor(rng.normal(size=(300, 20)) + signal * rng.normal(size=(4, 20))[labels] + 5).float()
    folds = split_folds(assign_quantiles(OBJECTIVE, ([str(row) for row in range(300)],), labels), 300)
    return PooledRows(vectors, torch.from_numpy(OBJECTIVE.compute_targets(labels)), folds), labels


def test_first_fold_never_has_every_row_of_a_class():
    labels = np.arange(1000) // 2
    quantiles = assign_quantiles(
        Classification.from_classes(tuple(map(str, range(500)))), (list(map(str, range(1000))),), labels
    )
    (fold,) = split_folds(quantiles, 1)
    assert len(fold) > 150 and set(np.delete(labels, fold)) == set(labels)


def test_solution_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(logistic_regression, "INVERSE_PENALTIES", (3.0,))
    rows, labels = create_rows(0.4)
    fit = logistic_regression.fit_logistic_regression(OBJECTIVE, rows)
    inputs = logistic_regression.normalize_vectors(rows.vectors, fit.mean)
    expected = LogisticRegression(C=3, tol=1e-8).fit(inputs, labels).predict_proba(inputs)
    assert logistic_regression.apply_coefficients(inputs, fit.coefficients).softmax(1).numpy() == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize("row_count", [400, 10_000, 50_000])
def test_held_out_loss_matches_scikit_learn_at_any_row_count(row_count):
    rng, class_count = np.random.default_rng(0), 40
    objective = Classification.from_classes(tuple(map(str, range(class_count))))
    labels = rng.integers(class_count, size=row_count)
    vectors = rng.normal(size=(row_count, 64)) + rng.normal(size=(class_count, 64))[labels]
    vectors = torch.tensor(vectors * np.geomspace(1, 0.03, 64)).float()  # an embedding's spectrum decays
    fold, kept = np.split(np.arange(row_count), [row_count // 5])
    rows = PooledRows(vectors, torch.from_numpy(objective.compute_targets(labels)), [fold])
    fit = logistic_regression.fit_logistic_regression(objective, rows)
    inputs = logistic_regression.normalize_vectors(vectors, fit.mean).numpy()
    expected = LogisticRegression(C=30, max_iter=1000).fit(inputs[kept], labels[kept]).predict_proba(inputs[fold])
    loss, expected_loss = (-np.log(each[fold, labels[fold]]).mean() for each in (fit.held_out_probabilities, expected))
    assert loss < 1.05 * expected_loss


def test_cross_validation_penalizes_noise_more_than_signal():
    noise, signal = (logistic_regression.fit_logistic_regression(OBJECTIVE, create_rows(size)[0]) for size in (0, 2))
    assert signal.coefficients.norm() > 10 * noise.coefficients.norm()
    assert noise.held_out_probabilities.shape == (300, 4)


@pytest.mark.parametrize("temperature", [0.4, 3.0])
def test_temperature_scaling_recovers_a_known_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = torch.tensor(rng.normal(0, 2, (4000, 4)))
    labels = (logits + torch.tensor(rng.gumbel(size=logits.shape))).argmax(1).numpy()
    probabilities = (logits * temperature).softmax(1).numpy()
    fitted = OBJECTIVE.fit_calibration(probabilities, labels, is_balanced=False)
    assert fitted.temperature == pytest.approx(temperature, rel=0.08)
    errors = [
        OBJECTIVE.compute_calibration_error(labels, each) for each in (fitted.calibrate(probabilities), probabilities)
    ]
    assert errors[0] < 0.03 and errors[1] > 0.15
