"""Fits a network's pooled classifier on the training rows."""

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.folds import split_folds
from dist_glue.data.sampler import split_into_batches
from dist_glue.features.taps import FEATURE_DTYPE
from dist_glue.methods.pooled.base import PooledClassifier, PooledRows
from dist_glue.runtime.hardware import seed_generators
from dist_glue.training.calibration import HeldOutPredictions
from dist_glue.training.context import TrainingContext
from dist_glue.training.engine_group import EngineGroup
from dist_glue.training.feature_preparation import CorruptCacheError
from dist_glue.training.run import Run

MIN_VALIDATION_ROW_COUNT = 1500
POOLING_BATCH_SIZE = 1024


def fit_pooled_classifiers(context: TrainingContext, group: EngineGroup, runs: list[Run]) -> HeldOutPredictions | None:
    """A collective. Return the predictions of the cross-validation, if the classifier has one."""
    experiment, distributed = context.experiment, context.distributed
    classifiers = [engine.network.pooled_classifier for engine in group.engines]
    if (first := classifiers[0]) is None:
        return None
    rows = experiment.trained_rows
    if len(rows) > first.max_row_count:
        rows = np.sort(np.random.RandomState(0).permutation(rows)[: first.max_row_count])
    labels, vectors = experiment.data.train.labels[rows], _pool_rows(context, group, first, context.train_dataset, rows)
    if context.class_name_dataset and (repeat_count := first.class_name_repeat_count):
        name_dataset, name_labels = context.class_name_dataset, experiment.class_name_examples.labels
        name_vectors = _pool_rows(context, group, first, name_dataset, np.arange(len(name_dataset)))
        labels = np.concatenate([labels, *[name_labels] * repeat_count])
        vectors = torch.cat([vectors, *[name_vectors] * repeat_count])
    folds = split_folds(experiment.data.train_quantiles[rows], MIN_VALIDATION_ROW_COUNT)
    probabilities = None
    for run, engine, classifier in zip(runs, group.engines, classifiers, strict=True):
        assert classifier is not None
        if distributed.is_main_process:
            seed_generators(distributed.device, "pooled classifier", run.seed)
            targets = torch.from_numpy(experiment.compute_targets(labels))
            probabilities = classifier.fit(
                PooledRows(vectors.to(distributed.device), targets.to(distributed.device), folds)
            )
        for tensor in classifier.tensors.values():
            tensor.copy_(distributed.broadcast(tensor))
        run.state.weights = run.state.weights | engine.network.copy_fitted_tensors()
    if (probabilities := distributed.broadcast(probabilities)) is None or not folds:
        return None
    return HeldOutPredictions(rows[np.concatenate(folds)], np.tile(probabilities, (1, len(runs), 1, 1)))


@torch.no_grad()
def _pool_rows(
    context: TrainingContext,
    group: EngineGroup,
    classifier: PooledClassifier,
    dataset: TokenizedDataset,
    rows: np.ndarray,
) -> Tensor:
    """Return the vectors of `rows`, which are ascending. Only rank 0 gets all of them."""
    steps = group.split_batches(dataset, split_into_batches(rows, POOLING_BATCH_SIZE))
    vectors = torch.zeros(
        len(rows) * context.distributed.is_main_process, classifier.tensors["mean"].numel(), dtype=FEATURE_DTYPE
    )
    for micro_batch, inputs in group.loader.iterate_inputs(dataset, [part for step in steps for part in step]):
        features = group.load_batch(group.engines[0], inputs.to(context.distributed.device))
        pooled = classifier.pool_features(features)[: len(micro_batch.rows)].to("cpu", FEATURE_DTYPE)
        for rank_rows, rank_vectors in context.distributed.all_gather((micro_batch.rows, pooled)):
            if context.distributed.is_main_process:
                vectors[rows.searchsorted(rank_rows)] = rank_vectors
        context.raise_if_stop_requested()
    if context.distributed.reduce_any(group.loader.has_read_corrupt_row):
        raise CorruptCacheError
    return vectors
