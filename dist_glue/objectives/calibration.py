"""Fits the scale and offset of logits to held-out rows."""

from collections.abc import Callable

import numpy as np

MIN_PROBABILITY = 1e-300
MAX_LOGIT = 12.0
# A weak prior on the identity, which decides if the rows are few, or all predicted correctly.
PRIOR_STD = 2.0
GRID_SIZE, REFINEMENT_COUNT = 9, 5
MAX_NEWTON_STEP_COUNT = 30
MIN_SCALE = 0.01  # a negative one would reverse the ranking of the classes


def compute_logits(probabilities: np.ndarray) -> np.ndarray:
    """For independent probabilities, which can round to 1."""
    return np.log(probabilities.clip(MIN_PROBABILITY)) - np.log((1 - probabilities).clip(np.exp(-MAX_LOGIT)))


def fit_platt_scaling(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the scale and offset with the lowest binary cross-entropy, by Newton's method."""
    inputs, identity = np.stack([logits, np.ones_like(logits)], 1), np.array([1.0, 0.0])

    def compute_loss(parameters: np.ndarray) -> float:
        prior = np.square((parameters - identity) / PRIOR_STD).sum() / 2
        return np.logaddexp(0, (1.0 - 2 * labels) * (inputs @ parameters)).sum() + prior

    parameters = np.zeros(2)
    for _ in range(MAX_NEWTON_STEP_COUNT):
        probabilities = np.exp(-np.logaddexp(0, -inputs @ parameters))
        gradient = (probabilities - labels) @ inputs + (parameters - identity) / PRIOR_STD**2
        hessian = (inputs.T * probabilities * (1 - probabilities)) @ inputs + np.eye(2) / PRIOR_STD**2
        step, loss = np.linalg.solve(hessian, gradient), compute_loss(parameters)
        while compute_loss(parameters - step) > loss:
            step /= 2
        parameters -= step
        if np.abs(step).max() < 1e-4:
            break
    return max(parameters[0].item(), MIN_SCALE), parameters[1].item()


def minimize_with_prior(compute_loss: Callable[[float], float], radius: float) -> float:
    """Return the minimum of a unimodal loss within about `radius` of 0, by repeatedly refining a grid."""
    best = 0.0
    for _ in range(REFINEMENT_COUNT):
        grid = best + np.linspace(-radius, radius, GRID_SIZE)
        best = min(grid.tolist(), key=lambda value: compute_loss(value) + (value / PRIOR_STD) ** 2 / 2)
        radius *= 2 / (GRID_SIZE - 1)
    return best
