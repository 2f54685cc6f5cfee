"""Runs networks on a dataset's rows without gradients, for evaluation and for prediction."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.sampler import MicroBatch
from dist_glue.features.loader import MicroBatchIterator
from dist_glue.runtime.executors import BatchInputs

RowProbabilities = tuple[np.ndarray, np.ndarray]  # row indices, and [networks, rows, labels]


@torch.no_grad()
def compute_probabilities(
    predictors: Sequence[Callable[[BatchInputs], Tensor]],
    micro_batches: MicroBatchIterator,
    on_progress: Callable[[MicroBatch], None] = lambda _: None,
) -> RowProbabilities:
    """Each of `predictors` returns log-probabilities."""
    rows, outputs = [], []
    for micro_batch, inputs in micro_batches:
        rows.append(micro_batch.rows)
        outputs.append(torch.stack([predict(inputs) for predict in predictors])[:, : len(rows[-1])])
        on_progress(micro_batch)
    return np.concatenate(rows), torch.cat(
        outputs, 1
    ).cpu().double().exp().numpy()  # calibration needs what fp32 would round to 0 or 1


def merge_probabilities(results: Sequence[RowProbabilities], expected_rows: np.ndarray) -> np.ndarray:
    """Merge the `results` of all ranks, in the order of `expected_rows`, which is ascending."""
    rows = np.concatenate([result[0] for result in results])
    order = rows.argsort()
    if not np.array_equal(rows[order], expected_rows):
        raise RuntimeError("evaluation skipped or repeated rows")
    return np.concatenate([result[1] for result in results], 1)[:, order]
