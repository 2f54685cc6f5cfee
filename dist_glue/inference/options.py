"""The options of prediction, and what they resolve to on this machine."""

from dataclasses import dataclass, replace

import torch

from dist_glue.config.recipes import Recipe
from dist_glue.config.settings import MIN_LENGTH, Settings
from dist_glue.data.tasks import Task
from dist_glue.methods.base import Method
from dist_glue.methods.resolution import check_precision
from dist_glue.models.int8_check import is_int8_faster
from dist_glue.models.loading import PretrainedWeights
from dist_glue.planning.memory_choice import (
    MemoryChoice,
    MemoryRequest,
    choose_memory_plan,
    describe_shortfall,
    describe_streaming,
)
from dist_glue.planning.scenario import Scenario
from dist_glue.planning.workload import PERCENTILES, Workload
from dist_glue.runtime import hardware
from dist_glue.runtime.device_memory import measure_device_memory
from dist_glue.runtime.executors import uses_graphs
from dist_glue.utils.console import Console

CHUNK_ROW_COUNT = 8192  # bounds the memory of a long list


@dataclass(frozen=True)
class InferenceOptions:
    precision: str | None = None  # None: as in training
    max_tokens: int | None = None
    cuda_graphs: bool | None = None
    device: str | None = None  # None: a GPU if there is one
    device_bytes: int | None = None
    stream_backbone: bool | None = None

    @classmethod
    def from_settings(cls, settings: Settings, overrides_precision: bool = False) -> "InferenceOptions":
        precision = settings.precision if overrides_precision else None
        memory = {"device_bytes": settings.device_bytes, "stream_backbone": settings.stream_backbone}
        return cls(precision, settings.max_tokens, settings.cuda_graphs, **memory)  # type: ignore[arg-type]


@dataclass(frozen=True)
class InferencePlan:
    device: torch.device
    precision: str
    compute_dtype: torch.dtype
    memory: MemoryChoice
    uses_graphs: bool
    message: str | None  # why the backbone is streamed

    @property
    def has_ample_memory(self) -> bool:
        return not self.memory.plan.streams_backbone and 2 * self.memory.required_bytes <= self.memory.usable_bytes

    @classmethod
    def create(
        cls,
        pretrained: PretrainedWeights,
        method_name: str,
        method: Method,
        task: Task,
        recipe: Recipe,
        options: InferenceOptions,
        is_trained_in_int8: bool,
    ) -> "InferencePlan":
        """Raise if prediction can't keep to `options.device_bytes`. It reads no weights."""
        device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            hardware.check_gpu_architecture(device)
        recipe = replace(recipe, precision=options.precision or recipe.precision)
        keeps_int8 = is_trained_in_int8 and not method.predicts_in_float and is_int8_faster(pretrained.backbone, device)
        if recipe.precision == "auto" and keeps_int8:
            recipe = replace(recipe, precision="int8")
        check_precision(recipe.precision, method_name, method)
        # The rows are not known yet, so they are assumed to include many of the shortest and of the longest.
        lengths = (MIN_LENGTH, MIN_LENGTH, *[recipe.max_length] * (len(PERCENTILES) - 2))
        scenario = Scenario(
            pretrained=pretrained,
            method_name=method_name,
            method=method,
            recipe=recipe,
            workloads=[Workload(task, 0, CHUNK_ROW_COUNT, lengths)],
            compute_dtype=hardware.resolve_compute_dtype(recipe.precision, device),
            device=measure_device_memory(device, options.device_bytes),
        )
        request = MemoryRequest(options.max_tokens, stream_backbone=options.stream_backbone)
        choice = choose_memory_plan(scenario, request)
        if warning := describe_shortfall(scenario, request, choice):
            Console().log_warning(warning)
        is_streamed = choice.plan.streams_backbone
        has_graphs = uses_graphs(device, options.cuda_graphs) and scenario.supports_graphs(choice.plan)
        message = f"{method_name}: {describe_streaming(scenario, request, choice)}" if is_streamed else None
        return cls(device, recipe.precision, scenario.compute_dtype, choice, has_graphs, message)
