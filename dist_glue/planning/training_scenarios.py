"""The scenario of each method in a training job. `plan` and `train` both start from these."""

import torch

from dist_glue.config.settings import Settings
from dist_glue.distributed.ds_config import get_offloaded
from dist_glue.features.cache import compute_disk_budget
from dist_glue.methods.base import Method
from dist_glue.methods.resolution import create_recipe
from dist_glue.models.loading import PretrainedWeights
from dist_glue.planning.scenario import CPU, Scenario
from dist_glue.planning.sharding import Sharding
from dist_glue.planning.stages import resolve_stage
from dist_glue.planning.workload import Workload
from dist_glue.runtime.device_memory import DeviceMemory
from dist_glue.runtime.hardware import resolve_compute_dtype


def create_training_scenario(
    settings: Settings,
    pretrained: PretrainedWeights,
    method: Method,
    workloads: list[Workload],
    device: DeviceMemory,
    rank_count: int,
    run_count: int,
    compute_dtype: torch.dtype | None = None,
) -> Scenario:
    """`run_count` runs may share the features. `compute_dtype` defaults to bf16 on a GPU, or to this CPU's."""
    (method_name,), backbone = settings.method, pretrained.backbone
    workloads = sorted(workloads, key=lambda workload: -workload.train_row_count)  # the first has the largest batches
    objective, row_count = workloads[0].task.objective, workloads[0].train_row_count
    recipe = create_recipe(settings, method_name, method, backbone, objective, row_count, row_count)
    if device.on_gpu:
        default_dtype = torch.float32 if settings.precision == "fp32" else torch.bfloat16
        cache_budget_bytes = 0.0  # training stops caching if the GPU computes features faster than the disk writes them
    else:
        default_dtype = resolve_compute_dtype(settings.precision, CPU)
        cache_budget_bytes = compute_disk_budget(settings.cache_directory, settings.cache_bytes)

    def create_sharding(streams_backbone: bool) -> Sharding:
        arguments = (method, backbone, recipe.backbone_bits, rank_count, device.total_bytes, streams_backbone)
        choice = resolve_stage(settings.deepspeed_config, *arguments)
        offloaded = get_offloaded(choice.config) if device.on_gpu else ()
        return Sharding(choice.stage, rank_count, "optimizer" in offloaded, "parameters" in offloaded)

    # Seeds train concurrently only if they read the same features, which requantization makes seed-specific.
    is_requantized = method.get_requantization_steps(recipe.steps_per_epoch, recipe.step_count)
    groups_seeds = method.get_taps(backbone) is not None and not is_requantized
    return Scenario(
        pretrained=pretrained,
        method_name=method_name,
        method=method,
        recipe=recipe,
        workloads=workloads,
        compute_dtype=compute_dtype or default_dtype,
        device=device,
        is_training=True,
        resident_sharding=create_sharding(streams_backbone=False),
        streamed_sharding=create_sharding(streams_backbone=True),
        concurrent_seed_count=min(run_count, settings.seeds_together) if groups_seeds else 1,
        cache_budget_bytes=cache_budget_bytes,
    )
