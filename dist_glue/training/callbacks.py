"""What happens between optimizer steps: logging, averaging, evaluation, selection, saving and requantization."""

import time
from dataclasses import replace

from dist_glue.data.sampler import split_into_batches
from dist_glue.models.weight_patches import extract_patch
from dist_glue.runs.records import Evaluation
from dist_glue.runtime.hardware import seed_generators
from dist_glue.training.engine_group import create_build_context
from dist_glue.training.eval_schedule import create_eval_schedule
from dist_glue.training.evaluation import compute_mean_loss
from dist_glue.training.experiment import Experiment
from dist_glue.training.pooled_fit import fit_pooled_classifiers
from dist_glue.training.trainer import StepOutput, Trainer, TrainerCallback
from dist_glue.utils.console import ProgressBar

SAVE_INTERVAL_SECONDS = 300


def create_callbacks(experiment: Experiment) -> list[TrainerCallback]:
    """Saving comes last, so that a checkpoint includes what the others did at its step."""
    evaluation = EvaluationCallback(experiment)
    selection = [SelectionCallback(evaluation)] if experiment.recipe.keep_best else []
    return [
        RequantizationCallback(),
        PooledClassifierCallback(),
        LoggingCallback(),
        AveragingCallback(),
        evaluation,
        *selection,
        CheckpointCallback(),
    ]


def create_fold_callbacks() -> list[TrainerCallback]:
    """For a run that only predicts a calibration fold."""
    return [
        RequantizationCallback(),
        PooledClassifierCallback(),
        LoggingCallback(),
        AveragingCallback(),
        CheckpointCallback(),
    ]


class PooledClassifierCallback(TrainerCallback):
    def on_engines_loaded(self, trainer: Trainer) -> None:
        if trainer.step == 0:
            trainer.context.meter.start_phase("train")
            fit_pooled_classifiers(trainer.context, trainer.group, trainer.runs)


class LoggingCallback(TrainerCallback):
    _progress_bar: ProgressBar | None = None

    def on_engines_loaded(self, trainer: Trainer) -> None:
        for run in trainer.runs:
            run.open_logger()
        seeds = ",".join(dict.fromkeys(str(run.seed) for run in trainer.runs))
        labels = {run.description for run in trainer.runs}
        description = labels.pop() if len(labels) == 1 else f"{trainer.experiment.description}, {len(labels)} variants,"
        self._progress_bar = ProgressBar(trainer.context.console, f"{description} seed {seeds}", "step")
        self._progress_bar.start(trainer.recipe.step_count, trainer.step)

    def on_step_end(self, trainer: Trainer, output: StepOutput) -> None:
        assert self._progress_bar is not None
        for run, loss, learning_rate in zip(trainer.runs, output.losses, output.learning_rates, strict=True):
            run.log_step(
                (
                    trainer.step,
                    trainer.epoch,
                    loss,
                    learning_rate,
                    output.seconds,
                    output.token_count,
                    time.time(),
                )
            )
        self._progress_bar.advance(1, f"loss {output.losses[0]:.4f}")

    def on_segment_end(self, trainer: Trainer) -> None:
        if self._progress_bar:
            self._progress_bar.close()


class AveragingCallback(TrainerCallback):
    """Keeps the running mean of the weights in rank 0's host memory, so that it takes no device memory."""

    def on_step_end(self, trainer: Trainer, output: StepOutput) -> None:
        if trainer.step not in (steps := trainer.recipe.averaged_steps):
            return
        count = steps.index(trainer.step) + 1
        for run, engine in zip(trainer.runs, trainer.group.engines, strict=True):
            mean = run.state.mean_weights
            for key, tensor in engine.gather_weights().items():
                mean[key] = mean[key].lerp_(tensor, 1 / count) if count > 1 else tensor.clone()


class EvaluationCallback(TrainerCallback):
    """Logs the held-out score and loss."""

    def __init__(self, experiment: Experiment) -> None:
        computes_ahead = experiment.is_side_method and not experiment.fills_cache
        self.schedule = create_eval_schedule(experiment.data, experiment.recipe, computes_ahead)
        self.scores: list[float] = []  # of each run, if the current step was evaluated

    def on_step_end(self, trainer: Trainer, output: StepOutput) -> None:
        self.scores = []
        if trainer.step not in self.schedule.steps:
            return
        objective, rows = trainer.experiment.task.objective, self.schedule.rows
        labels = trainer.experiment.data.eval_examples.labels[rows]
        targets = objective.compute_targets(labels)
        # No larger than training batches, so that the curve doesn't raise the run's peak memory.
        batches = split_into_batches(rows, len(rows) if trainer.recipe.keep_best else trainer.recipe.batch_size)
        for run, probabilities in zip(trainer.runs, trainer.evaluate(batches), strict=True):
            score = objective.compute_metrics(labels, objective.decode_predictions(probabilities))["score"]
            loss = compute_mean_loss(objective, probabilities, targets)
            run.log_evaluation(Evaluation(trainer.step, time.time(), self.schedule.split, score, loss))
            self.scores.append(score)


class SelectionCallback(TrainerCallback):
    """Keeps the weights of the epoch with the best held-out score."""

    def __init__(self, evaluation: EvaluationCallback) -> None:
        self.evaluation = evaluation

    def on_step_end(self, trainer: Trainer, output: StepOutput) -> None:
        if not self.evaluation.scores:
            return
        for run, engine, score in zip(trainer.runs, trainer.group.engines, self.evaluation.scores, strict=True):
            state = run.state
            # Gathered unconditionally: after a resume, only rank 0 knows the best score.
            weights = engine.gather_weights() | extract_patch(state.weights)
            if state.best_score is None or score > state.best_score:
                state.best_score, state.best_epoch = score, trainer.epoch
                state.best_weights = {key: tensor.clone() for key, tensor in weights.items()}


class CheckpointCallback(TrainerCallback):
    """Restores the optimizer's state, and saves the trainer's."""

    _interval_start: float | None = None

    def on_engines_loaded(self, trainer: Trainer) -> None:
        for run, engine in zip(trainer.runs, trainer.group.engines, strict=True):
            for key in engine.trainable_tensors:  # the engine has them, and each segment ends with a checkpoint
                run.state.weights.pop(key, None)
            if trainer.step:
                trainer.context.require_keys(run.state.optimizer_state, engine.list_optimizer_state_keys())
                engine.load_optimizer_state(run.state.optimizer_state, trainer.step)
            run.state.optimizer_state = {}

    def on_step_end(self, trainer: Trainer, output: StepOutput) -> None:
        if self._interval_start is None:
            self._interval_start = output.main_clock_seconds
        step_intervals = filter(None, (trainer.recipe.steps_per_epoch, trainer.experiment.settings.save_every))
        if (
            trainer.step == trainer.segment.stop
            or any(trainer.step % interval == 0 for interval in step_intervals)
            or output.main_clock_seconds - self._interval_start >= SAVE_INTERVAL_SECONDS
            or output.stop_signal
        ):
            self._save_checkpoints(trainer)
            self._interval_start = None

    def _save_checkpoints(self, trainer: Trainer) -> None:
        trainer.record_usage()
        for index, (run, engine) in enumerate(zip(trainer.runs, trainer.group.engines, strict=True)):
            state = run.state
            state.step, state.weights = trainer.step, engine.gather_weights() | extract_patch(state.weights)
            if trainer.distributed.reduce_any(not all(tensor.isfinite().all() for tensor in state.weights.values())):
                raise trainer.create_divergence_error(index, f"the weights are not finite after step {trainer.step}")
            state.optimizer_state = engine.gather_optimizer_state()
            run.save_checkpoint()
            if trainer.step not in trainer.experiment.requantization_steps:  # there the next segment's engine loads it
                state.optimizer_state = {}


class RequantizationCallback(TrainerCallback):
    """Changes the frozen backbone between two segments."""

    def on_segment_begin(self, trainer: Trainer) -> None:
        if trainer.runs[0].state.last_requantization_step >= trainer.segment.start:
            return
        (run,), context = trainer.runs, trainer.context
        context.meter.start_phase("features")
        build_context = replace(create_build_context(context, run.state.weights), fit=trainer.create_fit(run.seed))
        trained_weights = context.distributed.broadcast(run.state.weights)
        seed_generators(context.distributed.device, "revision", run.seed, trainer.step)
        run.state.weights = run.state.weights | trainer.experiment.method.requantize(build_context, trained_weights)
        run.state.last_requantization_step = trainer.step
