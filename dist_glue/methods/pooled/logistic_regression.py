"""Logistic regression on centered, normalized vectors, with its L2 penalty chosen by cross-validation."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_glue.methods.pooled.base import PooledRows
from dist_glue.objectives.base import Objective

INVERSE_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)  # scikit-learn's C
MAX_ITERATION_COUNT = 40  # from the solution for the preceding penalty
GRADIENT_TOLERANCE = 0.03  # of the summed loss, as the penalty's gradient doesn't grow with the rows


@dataclass(frozen=True)
class RegressionFit:
    mean: Tensor
    coefficients: Tensor  # [outputs, features + 1]; the last column is the bias
    held_out_probabilities: np.ndarray  # of the folds' rows, in their order


def normalize_vectors(vectors: Tensor, mean: Tensor) -> Tensor:
    return F.normalize(vectors.float() - mean, dim=-1)


def apply_coefficients(inputs: Tensor, coefficients: Tensor) -> Tensor:
    return F.linear(inputs, coefficients[:, :-1], coefficients[:, -1])


def fit_logistic_regression(objective: Objective, rows: PooledRows) -> RegressionFit:
    """The penalty falls for as long as the held-out loss does."""
    mean = rows.vectors.mean(0, dtype=torch.float32)
    inputs, targets = normalize_vectors(rows.vectors, mean), rows.targets
    held_out_rows = np.concatenate([np.arange(0), *rows.folds])
    best = zeros = inputs.new_zeros(len(objective.label_words), inputs.shape[1] + 1)
    solutions, best_loss = [zeros] * len(rows.folds), np.inf
    best_inverse_penalty, best_log_probabilities = 1.0, zeros.T[:0]
    for inverse_penalty in INVERSE_PENALTIES if rows.folds else ():
        outputs = []
        for index, fold in enumerate(rows.folds):
            kept = torch.from_numpy(np.delete(np.arange(len(inputs)), fold))
            solutions[index] = _solve(objective, inputs[kept], targets[kept], inverse_penalty, solutions[index])
            outputs.append(objective.normalize_logits(apply_coefficients(inputs[fold], solutions[index])))
        if (loss := objective.compute_loss(torch.cat(outputs), targets[held_out_rows]).item()) >= best_loss:
            break
        best_loss, best, best_inverse_penalty, best_log_probabilities = (
            loss,
            solutions[0],
            inverse_penalty,
            torch.cat(outputs),
        )
    coefficients = _solve(objective, inputs, targets, best_inverse_penalty, best)
    return RegressionFit(mean, coefficients, best_log_probabilities.cpu().double().exp().numpy())


@torch.enable_grad()
def _solve(objective: Objective, inputs: Tensor, targets: Tensor, inverse_penalty: float, start: Tensor) -> Tensor:
    # The bias's input has the size of a feature, without which L-BFGS converges several times as slowly.
    column_scales = F.pad(inputs.new_ones(inputs.shape[1]), (0, 1), value=0.2)
    variables = (start / column_scales).requires_grad_()

    def compute_loss() -> Tensor:
        coefficients, variables.grad = variables * column_scales, None
        loss = objective.compute_loss(objective.normalize_logits(apply_coefficients(inputs, coefficients)), targets)
        loss = loss + coefficients[:, :-1].square().sum() / (2 * inverse_penalty)
        loss.backward()
        return loss.detach()

    options = {"history_size": 10, "line_search_fn": "strong_wolfe", "tolerance_grad": GRADIENT_TOLERANCE}
    torch.optim.LBFGS([variables], max_iter=MAX_ITERATION_COUNT, **options).step(compute_loss)  # type: ignore[arg-type]
    return variables.detach() * column_scales
