"""Evaluates held-out rows, each exactly once for any number of ranks."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.sampler import MicroBatch
from dist_glue.distributed.engine import Engine
from dist_glue.features.evaluation import compute_probabilities, merge_probabilities
from dist_glue.objectives.base import Objective
from dist_glue.runtime.executors import BatchInputs
from dist_glue.training.context import TrainingContext
from dist_glue.training.engine_group import EngineGroup
from dist_glue.training.feature_preparation import CorruptCacheError
from dist_glue.training.run import Run
from dist_glue.utils.console import ProgressBar

MIN_PROBABILITY = 1e-30  # keeps a loss finite


def compute_mean_loss(objective: Objective, probabilities: np.ndarray, targets: np.ndarray) -> float:
    log_probabilities = torch.from_numpy(np.log(probabilities.clip(MIN_PROBABILITY)))
    return objective.compute_loss(log_probabilities, torch.from_numpy(targets)).item() / len(targets)


def evaluate_batches(
    context: TrainingContext,
    group: EngineGroup,
    batches: list[np.ndarray],
    progress_bar: ProgressBar | None = None,
    dataset: TokenizedDataset | None = None,
) -> np.ndarray:
    """Return [engines, rows, label words]. A stop request interrupts only an evaluation that has a `progress_bar`."""
    dataset = dataset or context.eval_dataset
    micro_batches = [micro_batch for batch in group.split_batches(dataset, batches) for micro_batch in batch]

    def run_forward(engine: Engine, inputs: BatchInputs) -> Tensor:
        return engine.forward(group.load_batch(engine, inputs))

    def report_progress(micro_batch: MicroBatch) -> None:
        if progress_bar:
            progress_bar.advance(micro_batch.token_count)
            context.raise_if_stop_requested()

    if progress_bar:
        progress_bar.start(sum(micro_batch.token_count for micro_batch in micro_batches))
    predictors = []
    for index, engine in enumerate(group.engines):
        engine.network.eval()
        predictors.append(partial(group.get_executor(engine).run, ("evaluate", index), partial(run_forward, engine)))
    result = compute_probabilities(predictors, group.loader.iterate_inputs(dataset, micro_batches), report_progress)
    for engine in group.engines:
        engine.release_prefetched()
    if context.distributed.reduce_any(group.loader.has_read_corrupt_row):
        raise CorruptCacheError
    return merge_probabilities(context.distributed.all_gather(result), np.concatenate(batches))


def compute_final_probabilities(context: TrainingContext, group: EngineGroup, runs: list[Run]) -> np.ndarray:
    """Run the `eval` phase on all held-out rows, and record the size of each run's network."""
    for run, engine in zip(runs, group.engines, strict=True):
        run.record.trainable_params = engine.trainable_count + engine.fitted_count
        run.record.inference_bytes = group.count_inference_bytes(engine)
    with context.console.create_progress_bar(f"{context.experiment.description} evaluation", "token") as progress_bar:
        context.meter.start_phase("eval")
        return evaluate_batches(context, group, [np.arange(len(context.eval_dataset))], progress_bar)
