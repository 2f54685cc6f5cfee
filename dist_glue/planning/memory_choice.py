"""Chooses the fastest memory plan that fits a device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dist_glue.config.settings import Settings
from dist_glue.errors import MemoryLimitError, UserError
from dist_glue.features.extractor import compute_window_tokens
from dist_glue.methods.registry import is_custom_method
from dist_glue.models.weight_formats import WEIGHT_FORMATS
from dist_glue.models.weights import Weights
from dist_glue.planning.estimate import Estimate, Estimator, compute_activation_bound
from dist_glue.planning.peft_estimator import PeftEstimator
from dist_glue.planning.scenario import MemoryPlan, Scenario
from dist_glue.planning.side_estimator import SideEstimator
from dist_glue.runtime.device_memory import CUDA_CONTEXT_BYTES, GIB
from dist_glue.runtime.hardware import compute_token_budget

SAFETY_FACTOR = 1.15  # covers estimation error and allocator fragmentation
# Python and its libraries, on a CPU. Constants, so that `plan`, a job and its resumption make the same choice.
TRAINING_RUNTIME_BYTES, PREDICTION_RUNTIME_BYTES = int(0.97 * GIB), int(0.85 * GIB)
TOKENIZER_BYTES_PER_ENTRY = 1500
MIN_TOKENS = 128
FAST_BUDGET_COUNT = 3  # the default token budget, half of it and a quarter
OFFLOAD_ADVICE = "ZeRO can offload its weights and optimizer state from a GPU: --ds-config zero3_offload"


@dataclass(frozen=True)
class MemoryRequest:
    """The user's flags. None leaves the choice open."""

    max_tokens: int | None = None
    checkpointing: bool | None = None
    stream_backbone: bool | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> "MemoryRequest":
        return cls(settings.max_tokens, settings.checkpointing, settings.stream_backbone)


@dataclass(frozen=True)
class MemoryChoice:
    plan: MemoryPlan
    required_bytes: float  # with the runtime and a margin
    default_bytes: float  # the same for the fastest plan
    usable_bytes: float
    estimate: Estimate | None = None  # None if a bound sufficed

    @property
    def fits(self) -> bool:
        return self.required_bytes <= self.usable_bytes

    @property
    def allocator_limit_bytes(self) -> float | None:
        """None if memory is so ample that the allocator's overhead doesn't matter, or too short for a limit to help."""
        return (
            self.usable_bytes if self.estimate and self.fits and 2 * self.required_bytes > self.usable_bytes else None
        )


def create_estimator(scenario: Scenario) -> Estimator:
    return SideEstimator(scenario) if scenario.is_side_method else PeftEstimator(scenario)


def choose_memory_plan(scenario: Scenario, request: MemoryRequest) -> MemoryChoice:
    """If no plan fits, return the smallest."""
    groups, device = list(_create_plan_groups(scenario, request)), scenario.device
    fastest = groups[0][0]
    if device.limit_bytes is None and (bound_bytes := _compute_upper_bound(scenario, fastest)) <= device.free_bytes:
        return MemoryChoice(fastest, bound_bytes, bound_bytes, device.free_bytes)

    estimate_plan, overhead_bytes = create_estimator(scenario).estimate_plan, count_overhead_bytes(scenario)

    def count_required_bytes(plan: MemoryPlan) -> float:
        return SAFETY_FACTOR * estimate_plan(plan).max_peak_bytes + overhead_bytes

    def fits_device(plan: MemoryPlan) -> bool:
        return count_required_bytes(plan) <= device.usable_bytes

    # A group's last plan is its smallest, so one estimate rules out a group.
    fitting = (
        plan
        for group in groups
        if fits_device(fastest) or fits_device(group[-1])
        for plan in group
        if fits_device(plan)
    )
    plan = next(fitting, None) or min((group[-1] for group in groups), key=count_required_bytes)
    required_bytes = count_required_bytes(plan)
    default_bytes = count_required_bytes(fastest)
    return MemoryChoice(plan, required_bytes, default_bytes, device.usable_bytes, estimate_plan(plan))


def count_overhead_bytes(scenario: Scenario) -> int:
    """Return what a rank's device holds besides tensors."""
    if scenario.device.on_gpu:
        return CUDA_CONTEXT_BYTES
    runtime_bytes = TRAINING_RUNTIME_BYTES if scenario.is_training else PREDICTION_RUNTIME_BYTES
    data_bytes = sum(workload.count_bytes(scenario.recipe.max_length) for workload in scenario.workloads)
    return runtime_bytes + TOKENIZER_BYTES_PER_ENTRY * scenario.backbone.vocab_size + data_bytes


def describe_shortfall(scenario: Scenario, request: MemoryRequest, choice: MemoryChoice) -> str | None:
    """Raise if the job can't keep to --device-gb. Return a warning if it may exceed the free memory."""
    if choice.fits:
        return None
    limit_bytes, required_gib = scenario.device.limit_bytes, round_up_gib(choice.required_bytes)
    flags = [f"--max-tokens {request.max_tokens}"] * bool(request.max_tokens)
    flags += ["--no-checkpointing"] * (request.checkpointing is False)
    flags += ["--no-stream-backbone"] * (request.stream_backbone is False)
    subject = f"{scenario.method_name} on {scenario.pretrained.name}" + f", with {' '.join(flags)}," * bool(flags)
    advice = "" if scenario.method.can_stream or not scenario.is_training else f". {OFFLOAD_ADVICE}"
    if limit_bytes and choice.required_bytes > limit_bytes:
        message = f"--device-gb {limit_bytes / GIB:.4g}: {subject} needs --device-gb {required_gib:g} or more{advice}"
        raise MemoryLimitError(message, choice.required_bytes)
    return f"{subject} needs {required_gib:g} GiB, and {choice.usable_bytes / GIB:.2f} GiB is free{advice}"


def describe_streaming(scenario: Scenario, request: MemoryRequest, choice: MemoryChoice) -> str:
    if request.stream_backbone:
        return "the backbone is streamed, as requested"
    limit_bytes = scenario.device.limit_bytes
    limit = "--device-gb is" if limit_bytes == choice.usable_bytes else "the free memory is"
    return (
        f"the backbone is streamed, as the job would need {round_up_gib(choice.default_bytes):g} GiB and {limit} "
        f"{choice.usable_bytes / GIB:.3g}"
    )


def round_up_gib(byte_count: float) -> float:
    return math.ceil(100 * byte_count / GIB) / 100


def _create_plan_groups(scenario: Scenario, request: MemoryRequest) -> Iterator[list[MemoryPlan]]:
    """Yield plans from the fastest to the slowest. Those in a group differ in their token counts, which descend."""
    if request.stream_backbone and not scenario.method.can_stream:
        raise UserError(
            f"--stream-backbone: {scenario.method_name} trains the backbone's weights, so they can't be read from its "
            "files" + f". {OFFLOAD_ADVICE}" * scenario.is_training
        )
    # A custom method may write to the frozen weights, which streaming would undo.
    may_stream = scenario.method.can_stream and (scenario.is_side_method or not is_custom_method(scenario.method_name))
    streaming_options = (
        (False, True)[: 1 + may_stream] if request.stream_backbone is None else [request.stream_backbone]
    )
    groups = []
    for streams in streaming_options:
        checkpointing_options = [bool(request.checkpointing)]
        if request.checkpointing is None and scenario.has_steps and not scenario.is_side_method:
            checkpointing_options = [True] if streams else [False, True]
        plans = list(_create_sized_plans(scenario, request, streams))
        groups += [[replace(plan, checkpointing=option) for plan in plans] for option in checkpointing_options]
    yield from (group[:FAST_BUDGET_COUNT] for group in groups)
    yield from (group[FAST_BUDGET_COUNT:] for group in groups if len(group) > FAST_BUDGET_COUNT)


def _create_sized_plans(scenario: Scenario, request: MemoryRequest, streams: bool) -> Iterator[MemoryPlan]:
    device, sharding = scenario.device, scenario.get_sharding(streams)
    gpu_bytes = device.total_bytes if device.on_gpu else None
    max_tokens = compute_token_budget(scenario.backbone, scenario.is_side_method or streams, gpu_bytes)
    if request.stream_backbone and not device.limit_bytes:
        max_tokens = min(max_tokens, scenario.method.streamed_max_tokens)
    max_tokens = request.max_tokens or max_tokens
    is_sharded = sharding.stage == 3 and sharding.world_size > 1 and not streams
    while True:
        window_tokens = compute_window_tokens(max_tokens, is_sharded)
        yield MemoryPlan(max_tokens, window_tokens, streams_backbone=streams)
        if request.max_tokens or max_tokens <= MIN_TOKENS:
            break
        max_tokens = max(max_tokens // 2, MIN_TOKENS)
    while scenario.is_side_method and (window_tokens := window_tokens // 2) >= max_tokens:
        yield MemoryPlan(max_tokens, window_tokens, streams_backbone=streams)


def _compute_upper_bound(scenario: Scenario, plan: MemoryPlan) -> float:
    """A generous bound from formulas alone, which spares a job with ample memory the seconds of tracing."""
    backbone, recipe = scenario.backbone, scenario.recipe
    parameter_count, num_layers = Weights(backbone).parameter_count, backbone.stacks[0].num_layers
    weight_bytes = WEIGHT_FORMATS[recipe.backbone_bits].count_bytes((1, parameter_count))
    copy_count = 8 * scenario.concurrent_seed_count if scenario.has_steps else 2
    trainable_bytes = copy_count * 4 * scenario.method.trainable_fraction * parameter_count
    block_count = num_layers if scenario.has_steps and not scenario.is_side_method else 3
    lengths = np.full(math.ceil(plan.max_tokens / recipe.max_length), recipe.max_length)
    activation_bytes = compute_activation_bound(scenario, block_count, lengths)
    # A window's features and hidden states, and each training row's text and pooled vector.
    vector_count = plan.window_tokens * (num_layers + 8) + 4 * sum(each.train_row_count for each in scenario.workloads)
    return 1.5 * (weight_bytes + trainable_bytes + activation_bytes) + 4 * backbone.hidden_size * vector_count + 2 * GIB
