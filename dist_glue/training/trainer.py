"""The training loop, for one run or for several that share a pass over the backbone."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_glue.config.recipes import LABEL_SMOOTHING
from dist_glue.data.sampler import MicroBatch, TokenBatchSampler, create_epoch_batches
from dist_glue.distributed.engine import Engine
from dist_glue.distributed.signals import StopRequested, stop_request
from dist_glue.errors import DivergenceError
from dist_glue.features.collation import Collator
from dist_glue.features.loader import MicroBatchIterator, TokenLoader
from dist_glue.methods.base import AuxiliaryFit, Network, OptimizerFactory
from dist_glue.models.device_profiles import get_device_profile
from dist_glue.models.weight_patches import extract_patch
from dist_glue.runs.records import MemoryPeak
from dist_glue.runtime.executors import BatchInputs, Executor
from dist_glue.runtime.hardware import seed_generators
from dist_glue.training.context import TrainingContext
from dist_glue.training.engine_group import EngineGroup, load_engines
from dist_glue.training.evaluation import evaluate_batches
from dist_glue.training.feature_preparation import CorruptCacheError
from dist_glue.training.run import Run


@dataclass(frozen=True)
class StepOutput:
    losses: list[float]  # of each run, averaged over the ranks
    learning_rates: list[float]
    seconds: float
    token_count: int
    main_clock_seconds: float  # rank 0's monotonic clock, so that all ranks agree on timed actions
    stop_signal: int  # 0 unless a rank has been asked to stop


class TrainerCallback:
    """Hooks are called on every rank. A segment is a range of steps within which the frozen backbone is constant."""

    def on_segment_begin(self, trainer: "Trainer") -> None:
        """Called while no engine is loaded."""

    def on_engines_loaded(self, trainer: "Trainer") -> None:
        pass

    def on_step_end(self, trainer: "Trainer", output: StepOutput) -> None:
        pass

    def on_segment_end(self, trainer: "Trainer") -> None:
        """Called after the segment's last step, and after an exception."""


class Trainer:
    """Trains `runs`, which are all at the same step, to their end."""

    group: EngineGroup
    segment: range

    def __init__(self, context: TrainingContext, runs: list[Run], callbacks: Sequence[TrainerCallback]) -> None:
        self.context, self.runs, self.callbacks = context, runs, callbacks
        self.experiment, self.recipe, self.distributed = (
            context.experiment,
            context.experiment.recipe,
            context.distributed,
        )
        self.step = runs[0].state.step
        if self.experiment.initial_run and self.step == 0 and self.distributed.is_main_process:
            patch = extract_patch(self.experiment.initial_run.load_weights())
            for run in runs:
                run.state.weights = dict(patch)
        self._micro_batches: MicroBatchIterator | None = None
        self._accounted_time = time.perf_counter()

    @property
    def epoch(self) -> int:
        """The epoch of the last completed step, from 1."""
        return math.ceil(self.step / self.recipe.steps_per_epoch)

    def train[T](self, evaluate: Callable[[EngineGroup], T]) -> T:
        """Return the result of `evaluate`, which is called with the final weights loaded."""
        result, eval_context = None, self.context
        if self.experiment.method.predicts_in_float and self.recipe.precision == "auto":
            eval_context = replace(self.context, uses_int8=False)
        has_one_precision = eval_context.uses_int8 == self.context.uses_int8
        for segment in (segment for segment in self.experiment.segments if self.step < segment.stop):
            self.segment = segment
            for callback in self.callbacks:
                callback.on_segment_begin(self)
            weights, create_fit = [run.state.weights for run in self.runs], None if self.step else self.create_fit
            with load_engines(self.context, self.runs, weights, len(segment), create_fit) as self.group:
                self._train_segment()
                if self.step == self.recipe.step_count and has_one_precision and self._load_final_weights():
                    result = evaluate(self.group)
        if result is None:
            with load_engines(eval_context, self.runs, [run.final_weights for run in self.runs], 0) as group:
                self.context.meter.start_phase("train")
                result = evaluate(group)
        self.record_usage()
        return result

    def train_step(
        self,
        group: EngineGroup,
        micro_batches: Iterator[tuple[MicroBatch, BatchInputs]],
        learning_rates: Sequence[float | None],
        seeds: Sequence[int] = (),
    ) -> tuple[Tensor, np.ndarray]:
        """Run one optimizer step of each engine. Return this rank's losses, and the rows of the global batch."""
        objective, device = self.experiment.task.objective, self.distributed.device

        def run_forward_backward(engine: Engine, inputs: BatchInputs) -> Tensor:
            """On a GPU this is captured as a CUDA graph."""
            batch = group.load_batch(engine, inputs)
            log_probabilities = engine.forward(batch)
            loss = objective.compute_loss(log_probabilities, inputs.tensors["targets"])
            engine.backward(loss)
            return loss.detach()

        losses = torch.zeros(len(group.engines), device=device)
        for micro_step, (micro_batch, inputs) in enumerate(micro_batches):
            inputs = self._add_targets(inputs, micro_batch)
            for index, engine in enumerate(group.engines):
                if seeds:
                    seed_generators(device, seeds[index], self.step, micro_step, self.distributed.rank)
                engine.set_accumulation_boundary(micro_batch.is_last)
                # Captured at once: training shapes recur, and eager activations would add to the graphs' memory pool.
                function = partial(run_forward_backward, engine)
                losses[index].add_(group.get_executor(engine).run(("train", index), function, inputs, capture_after=0))
                try:
                    engine.step(learning_rates[index])
                except DivergenceError as error:
                    raise self.create_divergence_error(index, f"{error.cause} at step {self.step + 1}") from None
            if micro_batch.is_last:
                break
        return losses, micro_batch.global_batch

    def evaluate(self, batches: list[np.ndarray]) -> np.ndarray:
        """Return the current weights' probabilities for `batches` of held-out rows: [runs, rows, label words]."""
        self._close_micro_batches()  # evaluation overwrites the rows that the loader has prefetched
        return evaluate_batches(self.context, self.group, batches)

    def create_fit(self, seed: int) -> AuxiliaryFit:
        def fit(
            network: Network, create_optimizer: OptimizerFactory, step_count: int, batch_size: int, max_tokens: int
        ) -> dict[str, Tensor]:
            context, distributed, dataset = self.context, self.distributed, self.context.train_dataset
            engine = Engine(context.zero, network, create_optimizer, max_grad_norm=0.0, max_flat_count=math.inf)
            sampler = TokenBatchSampler(
                distributed.rank, (0,) * distributed.world_size, min(max_tokens, context.max_tokens)
            )
            loader = TokenLoader(Collator(get_device_profile(distributed.device)))
            with closing(EngineGroup(loader, sampler, Executor(distributed.device), [engine])) as group:
                batches = create_epoch_batches(self.experiment.trained_rows, batch_size, seed, epoch=0)[:step_count]
                for micro_batches in group.split_batches(dataset, batches):
                    inputs = _call_before_each(
                        context.raise_if_stop_requested, loader.iterate_inputs(dataset, micro_batches)
                    )
                    self.train_step(group, inputs, learning_rates=[None])
                return distributed.broadcast(engine.gather_weights())

        return fit

    def create_divergence_error(self, run_index: int, cause: str) -> DivergenceError:
        run = self.runs[run_index]
        return DivergenceError(f"in {run.description}, {cause}", run.record.run_id)

    def record_usage(self) -> None:
        """Add the elapsed time and all ranks' memory peaks to each run's state. A collective."""
        peaks_by_rank = self.distributed.all_gather([astuple(peak) for peak in self.context.meter.get_peaks()])
        peaks = [MemoryPeak(*values) for rank_peaks in peaks_by_rank for values in rank_peaks]
        seconds, self._accounted_time = time.perf_counter() - self._accounted_time, time.perf_counter()
        for run in self.runs:
            run.add_usage(seconds, peaks)

    def _train_segment(self) -> None:
        try:
            for callback in self.callbacks:
                callback.on_engines_loaded(self)
            self.context.meter.start_phase("train")
            while self.step < self.segment.stop:
                output = self._run_step()
                for callback in self.callbacks:
                    callback.on_step_end(self, output)
                if output.stop_signal:
                    raise StopRequested(output.stop_signal)
        finally:
            self._close_micro_batches()
            for callback in self.callbacks:
                callback.on_segment_end(self)

    def _run_step(self) -> StepOutput:
        """Run `train_step`, and exchange its outcome between the ranks in one collective."""
        start_time = time.perf_counter()
        learning_rates = [run.experiment.recipe.compute_learning_rate(self.step) for run in self.runs]
        self._micro_batches = self._micro_batches or self._iterate_micro_batches()
        seeds = [run.seed for run in self.runs]
        losses, global_batch = self.train_step(self.group, self._micro_batches, learning_rates, seeds)
        self.step += 1
        status = (time.monotonic(), stop_request.signal_number, self.group.loader.has_read_corrupt_row)
        table = self.distributed.all_gather_scalars(*status, *losses.tolist())
        (clocks, stop_signals, corruption_flags), rank_losses = table[:, :3].T, table[:, 3:]
        if corruption_flags.any():
            raise CorruptCacheError
        for rank, index in (~rank_losses.isfinite()).nonzero().tolist():
            raise self.create_divergence_error(index, f"the loss on rank {rank} is not finite at step {self.step}")
        return StepOutput(
            losses=rank_losses.mean(0).tolist(),
            learning_rates=learning_rates,
            seconds=time.perf_counter() - start_time,
            token_count=int(self.context.train_dataset.lengths[global_batch].sum()),
            main_clock_seconds=clocks[0].item(),
            stop_signal=int(stop_signals.max()),
        )

    def _iterate_micro_batches(self) -> MicroBatchIterator:
        """From the current step to the end of the segment."""
        dataset, steps_per_epoch = self.context.train_dataset, self.recipe.steps_per_epoch
        shuffle_seed = self.runs[0].shuffle_seed
        for engine in self.group.engines:
            engine.network.train()
        for epoch in range(self.step // steps_per_epoch, math.ceil(self.segment.stop / steps_per_epoch)):
            epoch_start = epoch * steps_per_epoch
            first_step = max(epoch_start, self.segment.start)
            batches = create_epoch_batches(self.experiment.trained_rows, self.recipe.batch_size, shuffle_seed, epoch)
            steps = self.group.split_batches(
                dataset, batches[first_step - epoch_start : self.segment.stop - epoch_start]
            )
            micro_batches = [micro_batch for step in steps for micro_batch in step]
            skip_count = sum(map(len, steps[: self.step - first_step]))
            seed_key = ("backbone", shuffle_seed, first_step, self.distributed.rank)
            yield from self.group.loader.iterate_inputs(dataset, micro_batches, skip_count, seed_key)

    def _close_micro_batches(self) -> None:
        if self._micro_batches:
            self._micro_batches.close()
        self._micro_batches = None

    def _add_targets(self, inputs: BatchInputs, micro_batch: MicroBatch) -> BatchInputs:
        """Scaled so that the mean of the ranks' losses is the global batch's. Padding rows' targets are zero."""
        targets = self.experiment.compute_targets(self.experiment.data.train.labels[micro_batch.rows])
        padded = np.zeros((inputs.shape.row_count, targets.shape[1]), np.float32)
        padded[: len(targets)] = targets * (self.distributed.world_size / len(micro_batch.global_batch))
        tensor = torch.from_numpy(padded)
        if self.recipe.ensemble:
            tensor = self.experiment.task.objective.smooth_targets(tensor, LABEL_SMOOTHING)
        return BatchInputs(inputs.shape, inputs.tensors | {"targets": tensor})

    def _load_final_weights(self) -> bool:
        """Return False if they need new engines, because they are sharded or belong to an earlier backbone."""
        if self.recipe.keeps_last_weights:
            return True
        if not self.group.engines[0].flat or (self.recipe.keep_best and self.experiment.requantization_steps):
            return False
        for run, engine in zip(self.runs, self.group.engines, strict=True):
            engine.load_inference_weights(run.final_weights)
        return True


def _call_before_each[T](function: Callable[[], None], items: Iterator[T]) -> Iterator[T]:
    for item in items:
        function()
        yield item
