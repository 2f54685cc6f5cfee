"""The table that `plan` prints."""

from dataclasses import asdict, dataclass
from functools import cache

from dist_glue.config.parsers import format_value
from dist_glue.config.settings import OPTIMIZER_SETTINGS, Settings
from dist_glue.config.sources import OPTION_PREFIX
from dist_glue.config.task_loading import create_data_key
from dist_glue.distributed.variants import resolve_variants
from dist_glue.methods.base import Method
from dist_glue.methods.registry import METHODS
from dist_glue.methods.resolution import check_option_names, create_method
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.weights import Weights
from dist_glue.planning.estimate import Estimate
from dist_glue.planning.memory_choice import (
    SAFETY_FACTOR,
    MemoryChoice,
    MemoryRequest,
    choose_memory_plan,
    create_estimator,
    round_up_gib,
)
from dist_glue.planning.scenario import Scenario
from dist_glue.planning.training_scenarios import create_training_scenario
from dist_glue.planning.workload import load_workloads
from dist_glue.runtime.device_memory import GIB, DeviceMemory
from dist_glue.utils.collections import group_by
from dist_glue.utils.text import align_columns

HEADER = "method trainable percent weights static peak sent/step cache stage tokens window recompute stream needs fits"
LEGEND = f"""Sizes are in GiB per device, for the largest batches of any task.
static: weights, gradients and optimizer state. peak: all tensors. sent/step: with no cached features.
cache: disk space for the features of all tasks; a smaller cache also works.
stage, tokens, window, recompute, stream: what training chooses, or the smallest choice if none fits.
needs: the --device-gb for that choice: with the runtime, the data and {SAFETY_FACTOR - 1:.0%} more tensors."""


@dataclass(frozen=True)
class MethodPlan:
    scenario: Scenario
    choice: MemoryChoice
    estimate: Estimate


def plan_methods(settings: Settings, device_count: int, device: DeviceMemory) -> dict[str, MethodPlan]:
    """Return a plan for each method in `settings`, by name, and for each swept value that affects memory."""
    variants, plans = resolve_variants(settings), {}
    load_pretrained, workloads_by_key = cache(PretrainedWeights), {}
    check_option_names(variants)
    for members in group_by(variants, lambda variant: variant.create_key(*OPTIMIZER_SETTINGS)).values():
        variant = members[0]
        pretrained = load_pretrained(variant.model_name, variant.revision)
        if (key := (create_data_key(variant), pretrained)) not in workloads_by_key:
            workloads_by_key[key] = load_workloads(variant, pretrained)
        workloads, method = workloads_by_key[key], create_method(variant, pretrained.backbone)
        needs_label_words = method.learning_rates is None and method.uses_label_words
        lacks_head = needs_label_words and method.has_linear_head(pretrained.backbone, workloads[0].task.objective)
        if settings.method == tuple(METHODS) and (lacks_head or (variant.stream_backbone and not method.can_stream)):
            continue  # it would be rejected, and was not asked for by name
        if (name := _format_variant(variant, method)) in plans:
            continue
        run_count = sum(len(member.seeds) for member in members)
        scenario = create_training_scenario(variant, pretrained, method, workloads, device, device_count, run_count)
        choice = choose_memory_plan(scenario, MemoryRequest.from_settings(variant))
        plans[name] = MethodPlan(
            scenario, choice, choice.estimate or create_estimator(scenario).estimate_plan(choice.plan)
        )
    return plans


def _format_variant(variant: Settings, method: Method) -> str:
    values = {OPTION_PREFIX + name: value for name, value in asdict(method).items()} | vars(variant)
    names = [name for name in variant.swept_names if name in values and name not in OPTIMIZER_SETTINGS]
    pairs = (f"{name.removeprefix(OPTION_PREFIX)}={format_value(values[name] or 'default')}" for name in names)
    return variant.method[0] + f"({';'.join(pairs)})" * bool(names)


def format_plan_table(settings: Settings, device_count: int, on_gpu: bool) -> str:
    assert settings.device_bytes is not None
    device = DeviceMemory(on_gpu, settings.device_bytes, limit_bytes=settings.device_bytes)
    plans = plan_methods(settings, device_count, device)
    rows = [[name, *_format_cells(plan)] for name, plan in plans.items()]
    pretrained = next(iter(plans.values())).scenario.pretrained
    backbone_params = Weights(pretrained.backbone).parameter_count
    devices = f"{device_count} {'GPU' if on_gpu else 'CPU rank'}{'s' * (device_count > 1)}"
    title = f"{pretrained.name}, {backbone_params:,} parameters, on {devices} of {settings.device_gb:g} GiB"
    if settings.train_file and not settings.model:
        title += "\nThis is the largest of the backbones that training chooses from. --model names another"
    return "\n".join([title, *align_columns([HEADER.split(), *rows], 1), LEGEND])


def _format_cells(method_plan: MethodPlan) -> list[str]:
    scenario, choice, estimate = method_plan.scenario, method_plan.choice, method_plan.estimate
    sizes = estimate.weight_bytes, estimate.static_bytes, estimate.peak_bytes, estimate.sent_bytes, estimate.cache_bytes
    return [
        f"{estimate.trainable_params:,}",
        f"{100 * estimate.trainable_params / Weights(scenario.backbone).parameter_count:.2f}%",
        *(f"{size / GIB:,.2f}" for size in sizes),
        str(scenario.get_sharding(choice.plan.streams_backbone).stage),
        f"{choice.plan.max_tokens:,}",
        f"{choice.plan.window_tokens:,}" if scenario.is_side_method else "-",
        *("yes" if flag else "no" for flag in (choice.plan.checkpointing, choice.plan.streams_backbone)),
        f"{round_up_gib(choice.required_bytes):,.2f}",
        "yes" if choice.fits else "no",
    ]
