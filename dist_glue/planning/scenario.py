"""The job that an estimate is computed for."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from dist_glue.config.recipes import Recipe
from dist_glue.data.batch_shapes import BatchShape
from dist_glue.features.extractor import compute_window_tokens
from dist_glue.features.loader import TokenLoader
from dist_glue.methods.base import BuildContext, Method
from dist_glue.methods.loaders import build_dataloader
from dist_glue.models.backbone import Backbone
from dist_glue.models.device_profiles import CPU_PROFILE, GPU_PROFILE
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weight_provider import WeightProvider
from dist_glue.models.weights import Weights
from dist_glue.planning.sharding import Sharding
from dist_glue.planning.workload import Workload
from dist_glue.runtime.device_memory import DeviceMemory
from dist_glue.runtime.executors import Executor

CPU = torch.device("cpu")
UNSHARDED = Sharding(stage=0, world_size=1)


def _compute_merged_shape(lengths: np.ndarray, added_length: int) -> BatchShape:
    """Tracing takes time for each attention bucket, so those after the first become one with as many slots."""
    shape = CPU_PROFILE.compute_shape(lengths, added_length)
    if len(shape.buckets) <= 2:
        return shape
    others = replace(shape, buckets=shape.buckets[1:])
    merged_bucket = (others.row_count, math.ceil(others.slot_count / others.row_count))
    return replace(shape, buckets=(shape.buckets[0], merged_bucket))


@dataclass(frozen=True)
class MemoryPlan:
    """The choices that trade speed for memory."""

    max_tokens: int  # in a micro-batch
    window_tokens: int  # that pass through a side method's backbone together
    checkpointing: bool = False
    streams_backbone: bool = False

    @property
    def has_reduced_window(self) -> bool:
        return self.window_tokens < compute_window_tokens(self.max_tokens)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """One method on one kind of device. The defaults are those of prediction."""

    pretrained: PretrainedWeights
    method_name: str
    method: Method
    recipe: Recipe
    workloads: list[Workload]  # `recipe` is that of the first
    compute_dtype: torch.dtype
    device: DeviceMemory
    is_training: bool = False
    resident_sharding: Sharding = UNSHARDED
    streamed_sharding: Sharding = UNSHARDED
    concurrent_seed_count: int = 1
    cache_budget_bytes: float = 0.0

    @property
    def backbone(self) -> Backbone:
        return self.pretrained.backbone

    @property
    def is_side_method(self) -> bool:
        return self.method.get_taps(self.backbone) is not None

    @property
    def has_steps(self) -> bool:
        return self.is_training and self.recipe.step_count > 0

    def supports_graphs(self, plan: MemoryPlan) -> bool:
        """A CUDA graph reads no files. A side network's graph doesn't include the backbone."""
        return self.is_side_method or not plan.streams_backbone

    def get_sharding(self, streams_backbone: bool) -> Sharding:
        return self.streamed_sharding if streams_backbone else self.resident_sharding

    def create_context(
        self, num_layers: int | None = None, provider: WeightProvider | None = None, checkpointing: bool = False
    ) -> BuildContext:
        """Return a context with uninitialized weights. `num_layers` overrides the backbone's layer count."""
        weights = Weights(self.backbone.with_num_layers(num_layers) if num_layers else self.backbone)
        uses_int8 = self.recipe.precision == "int8"
        loader = WeightLoader.create(weights, self.recipe.backbone_bits, uses_int8, {}, provider or WeightProvider())
        # Skipping zeros saves much only if all blocks' activations are kept. Otherwise dense layers are a close bound.
        skips_zeros = (
            loader.skips_zeros and self.has_steps and not (self.device.on_gpu or checkpointing or self.is_side_method)
        )
        objective, tokenizer = self.workloads[0].task.objective, self.pretrained.tokenizer
        return self.method.create_context(
            replace(loader, skips_zeros=skips_zeros),
            objective,
            tokenizer,
            self.recipe,
            self.compute_dtype,
            checkpointing,
        )

    def create_loader(self, context: BuildContext) -> TokenLoader:
        """Return a loader that runs on the CPU, with the planned device's batch shapes."""
        profile = GPU_PROFILE if self.device.on_gpu else replace(CPU_PROFILE, compute_shape=_compute_merged_shape)
        return build_dataloader(self.method, context, profile.max_tokens, Executor(CPU), profile)
