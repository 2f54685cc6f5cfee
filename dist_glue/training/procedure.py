"""The stages of a run: cross-validation, training, calibration and the final evaluation."""

from dataclasses import replace
from functools import partial

import numpy as np

from dist_glue.runs.records import ENSEMBLE_WEIGHT_KEY
from dist_glue.training.calibration import HeldOutPredictions, calibrate_runs, predict_held_out_rows
from dist_glue.training.callbacks import create_callbacks, create_fold_callbacks
from dist_glue.training.context import TrainingContext
from dist_glue.training.engine_group import EngineGroup
from dist_glue.training.evaluation import compute_final_probabilities
from dist_glue.training.pooled_fit import fit_pooled_classifiers
from dist_glue.training.run import FoldRun, Run
from dist_glue.training.trainer import Trainer


def train_and_evaluate(context: TrainingContext, runs: list[Run]) -> np.ndarray:
    """Return the uncalibrated probabilities of the eval rows: [runs, rows, labels]."""
    experiment = context.experiment
    trainer = Trainer(context, runs, create_callbacks(experiment))
    # Rank 0 has read a resumed run's calibration from its record.
    if experiment.calibration_folds and not context.distributed.broadcast(all(run.record.calibration for run in runs)):
        _cross_validate(context, runs)
    return trainer.train(partial(_finish_runs, context, runs))


def _cross_validate(context: TrainingContext, runs: list[Run]) -> None:
    """Train without each fold, predict it, and discard the weights."""
    experiment, predictions = context.experiment, []
    for number, fold in enumerate(experiment.calibration_folds, 1):
        context.console.log_info(
            f"{experiment.description}: calibration fold {number} of {len(experiment.calibration_folds)}, "
            f"holding out {len(fold):,} rows"
        )
        fold_context = replace(context, experiment=experiment.hold_out_rows(fold))
        fold_runs: list[Run] = [
            FoldRun(run.experiment.hold_out_rows(fold), run.record, run.directory, run.distributed, run.console)
            for run in runs
        ]
        fold_trainer = Trainer(fold_context, fold_runs, create_fold_callbacks())
        predictions.append(fold_trainer.train(partial(predict_held_out_rows, fold_context)))
    calibrate_runs(experiment, runs, HeldOutPredictions.concatenate(predictions))
    for run in runs:
        run.save_record()


def _finish_runs(context: TrainingContext, runs: list[Run], group: EngineGroup) -> np.ndarray:
    experiment, predictions = context.experiment, None
    if len(experiment.held_out_rows):
        predictions = predict_held_out_rows(context, group)
    elif not experiment.recipe.step_count:
        predictions = fit_pooled_classifiers(context, group, runs)
    if predictions and experiment.recipe.calibrate:
        calibrate_runs(experiment, runs, predictions)
    for run, engine in zip(runs, group.engines, strict=True):
        if (weight := context.distributed.broadcast(run.record.calibration.get(ENSEMBLE_WEIGHT_KEY))) is not None:
            engine.network.set_ensemble_weight(weight)
            run.state.best_weights = run.final_weights | engine.network.copy_fitted_tensors()
    return compute_final_probabilities(context, group, runs)
