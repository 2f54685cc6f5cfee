"""Builds and releases what is on the device while runs train or are evaluated."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.sampler import MicroBatch, TokenBatchSampler
from dist_glue.distributed.engine import Engine
from dist_glue.distributed.weight_provider import create_weight_provider
from dist_glue.distributed.zero import count_local_bytes
from dist_glue.features.loader import FeatureLoader, TokenLoader
from dist_glue.methods.base import AuxiliaryFit, BuildContext
from dist_glue.methods.loaders import build_dataloader
from dist_glue.methods.loading import build_network
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weight_patches import extract_patch
from dist_glue.models.weight_provider import WeightProvider
from dist_glue.planning.sharding import MAX_FLAT_FRACTION
from dist_glue.runtime.executors import BatchInputs, Executor, create_executor
from dist_glue.runtime.hardware import seed_generators
from dist_glue.training.context import TrainingContext
from dist_glue.training.experiment import Experiment
from dist_glue.training.feature_preparation import prepare_features
from dist_glue.training.run import Run

create_adamw = partial(torch.optim.AdamW, weight_decay=0.0, fused=True)


@dataclass
class EngineGroup:
    """An engine for each run. They share one loader, and so a side method's pass over the backbone."""

    loader: TokenLoader
    sampler: TokenBatchSampler
    executor: Executor
    engines: list[Engine] = field(default_factory=list)
    provider: WeightProvider = field(default_factory=WeightProvider)
    tap_indices: dict[Engine, dict[str, Tensor] | None] = field(default_factory=dict)  # among the extracted taps

    def load_batch(self, engine: Engine, inputs: BatchInputs) -> Any:
        return self.loader.load_batch(inputs, self.tap_indices.get(engine))

    def split_batches(self, dataset: TokenizedDataset, batches: list[np.ndarray]) -> list[list[MicroBatch]]:
        lengths = dataset.lengths + self.loader.collator.added_token_count
        return [self.sampler.split_batch(batch, lengths) for batch in batches]

    def get_executor(self, engine: Engine) -> Executor:
        return self.executor if engine.supports_graphs else Executor(self.executor.device)

    def count_inference_bytes(self, engine: Engine) -> int:
        if isinstance(self.loader, FeatureLoader):
            return engine.unsharded_bytes + self.loader.extractor.weight_loader.backbone_bytes
        return engine.unsharded_bytes + self.provider.deferred_bytes

    def count_local_bytes(self) -> int:
        """Return the size of the weights that this rank holds now."""
        backbone = self.loader.extractor.model if isinstance(self.loader, FeatureLoader) else None
        buffer_bytes = self.provider.buffer_bytes if backbone or not isinstance(self.loader, FeatureLoader) else 0
        backbone_bytes = count_local_bytes(backbone) if backbone else 0
        return backbone_bytes + buffer_bytes + sum(engine.count_local_bytes() for engine in self.engines)

    def close(self) -> None:
        for engine in self.engines:
            engine.close()
        if isinstance(self.loader, FeatureLoader):
            self.loader.extractor.unload_model()


def create_build_context(context: TrainingContext, weights: dict[str, Tensor]) -> BuildContext:
    """The backbone gets the requantized rows in rank 0's `weights`."""
    experiment, recipe = context.experiment, context.experiment.recipe
    patch = context.distributed.broadcast(extract_patch(weights))
    provider = create_weight_provider(context.zero, context.memory.plan.streams_backbone)
    loader = WeightLoader.create(experiment.pretrained, recipe.backbone_bits, context.uses_int8, patch, provider)
    return _create_method_context(context, experiment, loader)


def _create_method_context(context: TrainingContext, experiment: Experiment, loader: WeightLoader) -> BuildContext:
    arguments = (experiment.task.objective, experiment.pretrained.tokenizer, experiment.recipe, context.compute_dtype)
    return experiment.method.create_context(loader, *arguments, context.memory.plan.checkpointing)


@contextmanager
def load_engines(
    context: TrainingContext,
    runs: list[Run],
    weights_by_run: list[dict[str, Tensor]],
    step_count: int,
    create_fit: Callable[[int], AuxiliaryFit] | None = None,
) -> Iterator[EngineGroup]:
    """Load rank 0's `weights_by_run`, to train for `step_count` steps. With `create_fit`, initialize them instead."""
    experiment, distributed, meter = context.experiment, context.distributed, context.meter
    gc.collect()  # requantization's copy of the backbone, which DeepSpeed's hooks keep in reference cycles
    meter.start_phase("load")
    build_context = create_build_context(context, weights_by_run[0])
    executor = create_executor(distributed.device, context.uses_graphs, context.console.log_warning, meter)
    window_tokens = context.memory.plan.window_tokens
    loader = build_dataloader(
        experiment.feature_method, build_context, context.max_tokens, executor, None, window_tokens
    )
    cache_groups = context.cache_groups if experiment.uses_cache else (0,) * distributed.world_size
    sampler = TokenBatchSampler(distributed.rank, cache_groups, context.max_tokens)
    group = EngineGroup(loader, sampler, executor, provider=build_context.weight_loader.provider)
    meter.count_weight_bytes = group.count_local_bytes
    try:
        for run, weights in zip(runs, weights_by_run, strict=True):
            seed_generators(distributed.device, "start", run.seed)
            run_context = _create_method_context(context, run.experiment, build_context.weight_loader)
            if create_fit:
                run_context = replace(run_context, fit=create_fit(run.seed), sum_over_ranks=distributed.sum_over_ranks)
            engine = _build_engine(context, run.experiment, run_context, None if create_fit else weights)
            group.engines.append(engine)
            if isinstance(loader, FeatureLoader) and (
                config := run.experiment.method.create_feature_config(run_context)
            ):
                group.tap_indices[engine] = loader.extractor.config.find_tap_indices(config.taps, distributed.device)
            gc.collect()  # likewise, an auxiliary network that the initialization used
        with prepare_features(context, loader, group.sampler, step_count):
            yield group
            meter.record_peak()
    finally:
        executor.reset()
        meter.count_weight_bytes = int
        group.close()
    if isinstance(loader, FeatureLoader):
        with meter.exclude_interval():
            del loader.extractor.buffer
            meter.cache_bytes = 0
    gc.collect()


def _build_engine(
    context: TrainingContext, experiment: Experiment, build_context: BuildContext, weights: dict[str, Tensor] | None
) -> Engine:
    zero, recipe = context.zero, experiment.recipe
    network = build_network(experiment.method, build_context)
    if weights is not None and experiment.recipe.step_count:
        parameters, fitted_tensors = network.get_trainable_parameters(), network.get_fitted_tensors()
        context.require_keys(weights, parameters | fitted_tensors)
        for key, tensor in fitted_tensors.items():
            tensor.copy_(context.distributed.broadcast(weights.get(key, torch.empty(0))))
        for key, parameter in parameters.items():
            zero.assign_parameter(parameter, context.distributed.broadcast(weights.get(key, torch.empty(0))))
    elif experiment.initial_run:
        arguments = (experiment.method, build_context, experiment.task.objective, experiment.pretrained.tokenizer)
        parameters = network.get_trainable_parameters()
        for key, tensor in experiment.initial_run.transfer_weights(network, *arguments).items():
            zero.assign_parameter(parameters[key], tensor)
    # Stage 0 shards nothing, so there a GPU flattens any method's parameters, for its graphs.
    always_flattens = experiment.is_side_method or (zero.stage == 0 and context.distributed.device.type == "cuda")
    max_flat_count = math.inf if always_flattens else MAX_FLAT_FRACTION * experiment.pretrained.parameter_count
    return Engine(zero, network, create_adamw, recipe.max_grad_norm, max_flat_count, recipe.weight_decay)
