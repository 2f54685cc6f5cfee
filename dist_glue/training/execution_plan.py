"""How a job's ranks execute each method: its ZeRO stage, memory plan, precision and use of CUDA graphs."""

import platform
import socket
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version

import torch

from dist_glue import __version__
from dist_glue.config.settings import OPTIMIZER_SETTINGS, Settings
from dist_glue.config.task_loading import create_data_key
from dist_glue.data.examples import TaskData
from dist_glue.distributed.context import DistributedContext
from dist_glue.distributed.zero import ZeroStrategy
from dist_glue.methods.base import Method
from dist_glue.models.loading import PretrainedWeights
from dist_glue.planning.memory_choice import (
    MemoryChoice,
    MemoryRequest,
    choose_memory_plan,
    describe_shortfall,
    describe_streaming,
)
from dist_glue.planning.scenario import Scenario
from dist_glue.planning.sharding import MAX_FLAT_FRACTION
from dist_glue.planning.stages import resolve_stage
from dist_glue.planning.training_scenarios import create_training_scenario
from dist_glue.planning.workload import Workload, load_workloads
from dist_glue.runs.records import COMPUTE_DTYPE_KEY, RunRecord
from dist_glue.runtime import hardware
from dist_glue.runtime.device_memory import DeviceMemory, measure_device_memory
from dist_glue.runtime.executors import uses_graphs
from dist_glue.training.experiment import Experiment

RECORDED_PACKAGES = ("torch", "deepspeed", "transformers", "accelerate")


@cache
def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "dist-glue": __version__}
    return versions | {name: version(name) for name in RECORDED_PACKAGES}


@dataclass(frozen=True)
class ExecutionPlan:
    zero: ZeroStrategy
    memory: MemoryChoice
    compute_dtype: torch.dtype
    uses_graphs: bool
    description: str
    warning: str | None

    def add_to_record(self, record: RunRecord, experiment: Experiment) -> None:
        distributed, memory_plan = self.zero.distributed, self.memory.plan
        record.world_size, record.zero_stage = distributed.world_size, self.zero.stage
        record.versions |= _get_versions()
        record.hardware = {
            "device": hardware.get_device_name(distributed.device),
            COMPUTE_DTYPE_KEY: str(self.compute_dtype),
            "threads": str(torch.get_num_threads()),
        }
        record.config |= {
            "zero": self.zero.stage,
            "max_tokens": memory_plan.max_tokens,
            "cuda_graphs": self.uses_graphs,
        }
        record.config |= {"checkpointing": memory_plan.checkpointing, "stream_backbone": memory_plan.streams_backbone}
        record.execution = {
            "max_tokens": str(memory_plan.max_tokens),
            "checkpointing": str(memory_plan.checkpointing).lower(),
            "offload": ",".join(self.zero.offloaded) or "none",
            "cuda_graphs": str(self.uses_graphs).lower(),
        }
        if experiment.is_side_method:
            record.execution["cache"] = "on" if experiment.uses_cache else "off"
        # Omitted at their defaults, so that such a run's peak compares with those of every stored format.
        if memory_plan.streams_backbone:
            record.execution["stream_backbone"] = "true"
        if experiment.is_side_method and memory_plan.has_reduced_window:
            record.execution["window_tokens"] = str(memory_plan.window_tokens)


class ExecutionPlanner:
    def __init__(self, distributed: DistributedContext, limit_bytes: int | None) -> None:
        """A collective: the rank with the least memory determines the plans."""
        self.distributed = distributed
        hosts = distributed.all_gather(socket.gethostname())
        local = measure_device_memory(distributed.device, limit_bytes, hosts.count(hosts[distributed.rank]))
        totals, frees = zip(*distributed.all_gather((local.total_bytes, local.free_bytes)), strict=True)
        self.device: DeviceMemory = replace(local, total_bytes=min(totals), free_bytes=min(frees))
        self._plans: dict[Hashable, ExecutionPlan] = {}
        self._workloads: dict[Hashable, list[Workload]] = {}
        self._strategies: dict[str, ZeroStrategy] = {}

    def create_plan(
        self, settings: Settings, pretrained: PretrainedWeights, tasks: list[TaskData], method: Method, run_count: int
    ) -> ExecutionPlan:
        """`run_count` runs may share the features. Raise if the plan exceeds --device-gb. It reads no weights."""
        if (key := (settings.create_key(*OPTIMIZER_SETTINGS, "options"), repr(method), run_count)) not in self._plans:
            if (data_key := (create_data_key(settings), settings.model_name)) not in self._workloads:
                self._workloads[data_key] = load_workloads(settings, pretrained, tasks)
            compute_dtype = hardware.resolve_compute_dtype(settings.precision, self.distributed.device)
            arguments = (self._workloads[data_key], self.device, self.distributed.world_size, run_count, compute_dtype)
            scenario = create_training_scenario(settings, pretrained, method, *arguments)
            self._plans[key] = self._choose_plan(settings, scenario)
        return self._plans[key]

    def _choose_plan(self, settings: Settings, scenario: Scenario) -> ExecutionPlan:
        distributed, request = self.distributed, MemoryRequest.from_settings(settings)
        choice = choose_memory_plan(scenario, request)
        warning, plan = describe_shortfall(scenario, request, choice), choice.plan
        arguments = (scenario.recipe.backbone_bits, distributed.world_size, self.device.total_bytes)
        stage = resolve_stage(
            settings.deepspeed_config, scenario.method, scenario.backbone, *arguments, plan.streams_backbone
        )
        allows_graphs = uses_graphs(distributed.device, settings.cuda_graphs)
        parts = [f"ZeRO stage {stage.stage} ({stage.reason})", f"{plan.max_tokens:,} tokens a micro-batch"]
        parts += ["activations recomputed"] * (plan.checkpointing and not scenario.is_side_method)
        parts.append(_describe_execution(scenario, stage.stage, plan.streams_backbone, allows_graphs))
        description = ", ".join(parts) + f"; {describe_streaming(scenario, request, choice)}" * plan.streams_backbone
        has_graphs = allows_graphs and scenario.supports_graphs(plan)
        if (key := repr(stage.config)) not in self._strategies:
            self._strategies[key] = ZeroStrategy(distributed, stage.config)
        zero = self._strategies[key]
        return ExecutionPlan(zero, choice, scenario.compute_dtype, has_graphs, description, warning)


def _describe_execution(scenario: Scenario, stage: int, streams_backbone: bool, allows_graphs: bool) -> str:
    if not allows_graphs:
        return "eager execution" + " (--no-cuda-graphs)" * scenario.device.on_gpu
    if scenario.is_side_method:
        state = "streamed" if streams_backbone else "sharded"
        return "CUDA graphs" + f", and eager execution of the {state} backbone" * (streams_backbone or stage == 3)
    if streams_backbone:
        return "eager execution, as a CUDA graph reads no files"
    if stage == 3 or (stage > 0 and scenario.method.trainable_fraction > MAX_FLAT_FRACTION):
        return "eager execution, as a CUDA graph runs no ZeRO hooks"
    return "CUDA graphs"
