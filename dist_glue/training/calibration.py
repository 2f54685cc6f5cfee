"""Calibrates runs on training rows that they were not trained on."""

from dataclasses import dataclass

import numpy as np

from dist_glue.runs.records import ENSEMBLE_WEIGHT_KEY
from dist_glue.training.context import TrainingContext
from dist_glue.training.engine_group import EngineGroup
from dist_glue.training.evaluation import compute_mean_loss, evaluate_batches
from dist_glue.training.experiment import Experiment
from dist_glue.training.run import Run

ENSEMBLE_WEIGHTS = np.linspace(0, 1, 11).round(1).tolist()


@dataclass(frozen=True)
class HeldOutPredictions:
    rows: np.ndarray  # of the training set
    probabilities: np.ndarray  # [members, runs, rows, labels]. An ensemble's members are its network and its classifier

    @classmethod
    def concatenate(cls, folds: list["HeldOutPredictions"]) -> "HeldOutPredictions":
        rows = np.concatenate([fold.rows for fold in folds])
        return cls(rows, np.concatenate([fold.probabilities for fold in folds], 2))


def predict_held_out_rows(context: TrainingContext, group: EngineGroup) -> HeldOutPredictions:
    rows, members = context.experiment.held_out_rows, []
    for weight in (0.0, 1.0) if context.experiment.recipe.ensemble else (None,):
        if weight is not None:
            for engine in group.engines:
                engine.network.set_ensemble_weight(weight)
        members.append(evaluate_batches(context, group, [rows], dataset=context.train_dataset))
    return HeldOutPredictions(rows, np.stack(members))


def calibrate_runs(experiment: Experiment, runs: list[Run], predictions: HeldOutPredictions) -> None:
    """Set each record's `calibration`."""
    objective, labels = experiment.task.objective, experiment.data.train.labels[predictions.rows]
    for index, run in enumerate(runs):
        members, ensemble = predictions.probabilities[:, index], {}
        probabilities = members[0]
        if len(members) > 1:
            weight = _select_ensemble_weight(experiment, members, labels)
            probabilities, ensemble = (1 - weight) * members[0] + weight * members[1], {ENSEMBLE_WEIGHT_KEY: weight}
        calibrated = objective.fit_calibration(probabilities, labels, experiment.recipe.is_balanced)
        run.record.calibration = calibrated.get_calibration() | ensemble
        run.record.calibration_examples = len(labels)


def _select_ensemble_weight(experiment: Experiment, members: np.ndarray, labels: np.ndarray) -> float:
    """Return the weight with the lowest loss after calibration, so that a member's confidence alone doesn't decide."""
    objective, targets = experiment.task.objective, experiment.compute_targets(labels)

    def compute_loss(weight: float) -> float:
        probabilities = (1 - weight) * members[0] + weight * members[1]
        calibrated = objective.fit_calibration(probabilities, labels, is_balanced=False).calibrate(probabilities)
        return compute_mean_loss(objective, calibrated, targets)

    return min(ENSEMBLE_WEIGHTS, key=compute_loss)
