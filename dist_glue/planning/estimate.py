"""Estimates one device's memory and communication, by tracing the real networks on the largest batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.features.loader import TokenLoader
from dist_glue.methods.base import Network
from dist_glue.models.streaming import CudaStreamedWeightProvider, StreamedWeightProvider
from dist_glue.models.weight_formats import WEIGHT_FORMATS
from dist_glue.planning.batches import TOKEN_PAIR_COST
from dist_glue.planning.scenario import MemoryPlan, Scenario
from dist_glue.planning.sharding import ParameterSizes
from dist_glue.planning.tracing import Trace, create_fake_mode, trace_allocations

TRAINABLE_PARAMETER_BYTES = 4  # fp32


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Sizes are per device, except `cache_bytes`."""

    trainable_params: int
    weight_bytes: float
    static_bytes: float  # weights, gradients and optimizer state
    peak_bytes: float
    max_peak_bytes: float  # if the job resumes, or the cache holds only some of the features
    sent_bytes: float  # per step, with no cached features
    cache_bytes: int = 0  # on disk, for all tasks


class Estimator(ABC):
    """It keeps its networks and traces, as a choice compares many plans."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.estimate_plan = cache(self._estimate_in_fake_mode)
        self._fake_mode = create_fake_mode()
        self._traces: dict[tuple[Network, bytes, bool, bool], Trace] = {}

    @abstractmethod
    def compute_estimate(self, plan: MemoryPlan) -> Estimate: ...

    def trace_network(
        self, network: Network, loader: TokenLoader, lengths: np.ndarray, is_training: bool, runs_backward: bool = True
    ) -> Trace:
        """Trace a forward pass, marked at its end, and in training its backward pass. Gradients are not counted."""
        if (key := (network, lengths.tobytes(), is_training, runs_backward)) in self._traces:
            return self._traces[key]
        offsets = np.zeros_like(lengths)  # fake tensors have no data, so rows may overlap
        inputs = loader.collator.collate_batch(create_dataset(lengths), np.arange(len(lengths)), offsets)
        network.train(is_training)
        for parameter in network.get_trainable_parameters().values() if is_training else ():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

        def run_step(mark: Callable[[], None]) -> None:
            with torch.set_grad_enabled(is_training):
                output = network(loader.load_batch(inputs))
            mark()
            if output.requires_grad and runs_backward:
                output.sum().backward()

        keeps_all_blocks = is_training and not self.scenario.is_side_method
        block_count = network.backbone.stacks[0].num_layers if keeps_all_blocks else 1
        fallback_bytes = compute_activation_bound(self.scenario, block_count, lengths)
        self._traces[key] = trace_allocations(run_step) or Trace(fallback_bytes, fallback_bytes)
        return self._traces[key]

    def create_streamed_provider(self) -> StreamedWeightProvider:
        """It runs on the CPU, and counts the planned device's buffers."""
        provider = StreamedWeightProvider()
        if self.scenario.device.on_gpu:
            provider.buffered_block_count = CudaStreamedWeightProvider.buffered_block_count
        return provider

    def count_checkpoint_bytes(self, plan: MemoryPlan, sizes: ParameterSizes) -> tuple[int, int, int]:
        """Return the copies of trainable tensors on a CPU's rank 0: those kept, while saving, and while resuming."""
        scenario = self.scenario
        if scenario.device.on_gpu:
            return 0, 0, 0
        if not scenario.has_steps:
            return 0, 0, sizes.trainable  # prediction reads the run's weights before it copies them
        # At stage 0 a checkpoint is written from the live tensors. From stage 1 on they are gathered first.
        is_gathered = scenario.get_sharding(plan.streams_backbone).stage > 0
        kept_count = (is_gathered and not sizes.is_flat) + (not scenario.recipe.keeps_last_weights)
        return kept_count * sizes.trainable, 2 * is_gathered * sizes.trainable, 3 * sizes.trainable

    def count_gathered_bytes(self, plan: MemoryPlan) -> int:
        """Return the size of the largest module that ZeRO-3 gathers: a block or the embedding."""
        if plan.streams_backbone or self.scenario.resident_sharding.stage != 3:
            return 0
        backbone = self.scenario.backbone
        parameter_count = max(backbone.max_block_parameter_count, backbone.vocab_size * backbone.hidden_size)
        return WEIGHT_FORMATS[self.scenario.recipe.backbone_bits].count_bytes((1, parameter_count))

    def _estimate_in_fake_mode(self, plan: MemoryPlan) -> Estimate:
        with self._fake_mode:
            return self.compute_estimate(plan)


def compute_activation_bound(scenario: Scenario, block_count: int, lengths: np.ndarray) -> int:
    """A generous formula for the activations of `block_count` live blocks, and the temporaries of one."""
    backbone = scenario.backbone
    token_count = lengths.sum() + TOKEN_PAIR_COST * np.square(lengths).sum()
    return int(
        (block_count + 1) * token_count * backbone.block_activation_bytes + 4 * backbone.max_block_parameter_count
    )


def create_dataset(lengths: np.ndarray) -> TokenizedDataset:
    return TokenizedDataset(np.zeros(lengths.sum(), np.int32), lengths, lengths.cumsum() - lengths, 0)


def measure_sizes(network: Network, max_flat_count: float) -> ParameterSizes:
    """Up to `max_flat_count` trainable elements form one flat parameter."""
    trainable = list(network.get_trainable_parameters().values())
    return ParameterSizes(
        trainable=count_bytes(trainable),
        frozen=count_bytes(parameter for parameter in network.parameters() if not parameter.requires_grad),
        replicated=count_bytes(network.buffers()),
        is_flat=sum(parameter.numel() for parameter in trainable) <= max_flat_count,
    )


def replicate_frozen_bytes(sizes: ParameterSizes) -> ParameterSizes:
    """No stage shards a streamed backbone."""
    return replace(sizes, frozen=0, replicated=sizes.frozen + sizes.replicated)


def count_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
