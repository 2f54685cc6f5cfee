"""Which runs share a pass over a side method's backbone, and so one order of rows."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.distributed.context import DistributedContext
from dist_glue.features.cache import compute_disk_budget
from dist_glue.features.taps import FeatureConfig
from dist_glue.runtime.device_memory import compute_device_cache_budget
from dist_glue.training.execution_plan import ExecutionPlan
from dist_glue.training.experiment import Experiment
from dist_glue.training.job_planner import create_family_key
from dist_glue.training.run import Run

MAX_OUTPUT_LENGTH = 2  # decoder positions


def create_group_key(experiment: Experiment, plan: ExecutionPlan) -> Hashable:
    """Equal for experiments whose runs can train in one loop: they differ only in their network and optimizer."""
    if not experiment.seeds_share_backbone:
        return id(experiment)
    optimizer = {"learning_rate": 0.0, "warmup_steps": 0, "lr_scheduler": "", "weight_decay": 0.0, "max_grad_norm": 0.0}
    backbone = experiment.pretrained.backbone
    # Pooled classifiers are fitted on one set of vectors.
    taps = (experiment.method if experiment.has_pooled_classifier else experiment.feature_method).get_taps(backbone)
    recipe = replace(experiment.recipe, **optimizer)  # type: ignore[arg-type]
    return (
        create_family_key(experiment.settings),
        experiment.data_fingerprint,
        recipe,
        repr(taps),
        plan.description,
        plan.memory.plan,
    )


def caches_all_features(
    experiment: Experiment,
    plan: ExecutionPlan,
    datasets: Sequence[TokenizedDataset],
    distributed: DistributedContext,
    cache_group_count: int,
) -> bool:
    """A collective."""
    if not experiment.fills_cache:
        return False
    settings, backbone = experiment.settings, experiment.pretrained.backbone
    config = FeatureConfig(backbone, experiment.feature_method.get_taps(backbone) or {}, MAX_OUTPUT_LENGTH)
    vector_count = sum(int(config.count_vectors(dataset.lengths).sum()) for dataset in datasets)
    spare_bytes = plan.memory.usable_bytes - plan.memory.required_bytes
    budget_bytes = compute_device_cache_budget(distributed.device, settings.device_bytes, spare_bytes)
    if (
        distributed.device.type == "cpu" or settings.cache_gb
    ):  # a GPU may compute features faster than a disk stores them
        budget_bytes = max(budget_bytes, compute_disk_budget(settings.cache_directory, settings.cache_bytes))
    return not distributed.reduce_any(vector_count * config.vector_bytes > budget_bytes * cache_group_count)


def assign_row_order(run: Run, is_cached: bool) -> None:
    """Without a cache, seeds with their own order would each need a pass over the backbone. A resumed run keeps its."""
    if not run.experiment.seeds_share_backbone:
        run.record.config["shuffle_by_seed"] = True
    elif run.record.config["shuffle_by_seed"] is None:
        run.record.config["shuffle_by_seed"] = is_cached
