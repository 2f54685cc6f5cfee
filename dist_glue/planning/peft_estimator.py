"""The estimate for a method whose passes run through the backbone."""

from dataclasses import replace
from functools import cache, cached_property

from dist_glue.methods.base import Network
from dist_glue.methods.loading import build_network
from dist_glue.models.weights import Weights
from dist_glue.planning.batches import (
    compute_relative_cost,
    find_extreme_groups,
    may_exceed_training,
    simulate_steps,
)
from dist_glue.planning.estimate import (
    TRAINABLE_PARAMETER_BYTES,
    Estimate,
    Estimator,
    measure_sizes,
    replicate_frozen_bytes,
)
from dist_glue.planning.scenario import MemoryPlan, Scenario
from dist_glue.planning.sharding import MAX_FLAT_FRACTION, ParameterSizes
from dist_glue.runtime.hardware import MAX_BUCKET_SIZE


class PeftEstimator(Estimator):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self._get_network = cache(self._build_network)

    def compute_estimate(self, plan: MemoryPlan) -> Estimate:
        scenario, sharding = self.scenario, self.scenario.get_sharding(plan.streams_backbone)
        sizes = self._sizes[plan.streams_backbone]
        weight_bytes = sharding.count_weight_bytes(sizes)
        static_bytes = weight_bytes + scenario.has_steps * sharding.count_training_state_bytes(sizes)
        activation_bytes, micro_batch_count = self._trace_activations(plan)
        step_bytes = activation_bytes + self.count_gathered_bytes(plan)
        # DeepSpeed's buckets: one of prefetched weights at stage 3, and one of gradients that aren't flat.
        bucket_count = (sharding.stage == 3 and not plan.streams_backbone) + (sharding.stage > 0 and not sizes.is_flat)
        max_step_bytes = step_bytes + bucket_count * MAX_BUCKET_SIZE * TRAINABLE_PARAMETER_BYTES

        # The backward pass allocates gradients as it frees activations. Both peak together only if the gradients exist
        # beforehand: from an earlier micro-batch, or as the persistent gradient of a flat parameter.
        has_flat_gradient = sizes.is_flat or (scenario.device.on_gpu and sharding.stage == 0)
        if scenario.has_steps and sharding.stage < 2 and micro_batch_count == 1 and not has_flat_gradient:
            step_bytes -= min(sizes.trainable, activation_bytes)

        kept_bytes, saving_bytes, resuming_bytes = self.count_checkpoint_bytes(plan, sizes)
        gather_count = micro_batch_count * (2 if sizes.trainable else 1)  # the forward pass, and any backward pass
        return Estimate(
            trainable_params=sizes.trainable // TRAINABLE_PARAMETER_BYTES,
            weight_bytes=weight_bytes,
            static_bytes=static_bytes,
            peak_bytes=static_bytes + kept_bytes + max(step_bytes, saving_bytes),
            max_peak_bytes=static_bytes + kept_bytes + max(max_step_bytes, saving_bytes, resuming_bytes),
            sent_bytes=sharding.count_sent_bytes(sizes, micro_batch_count, gather_count),
        )

    @cached_property
    def _sizes(self) -> dict[bool, ParameterSizes]:
        """By whether the backbone is streamed. Building it streamed is faster, as it creates no frozen matrix."""
        scenario, provider = self.scenario, self.create_streamed_provider()
        network = build_network(scenario.method, scenario.create_context(provider=provider))
        sizes = measure_sizes(network, MAX_FLAT_FRACTION * Weights(scenario.backbone).parameter_count)
        streamed = replicate_frozen_bytes(replace(sizes, frozen=sizes.frozen + provider.buffer_bytes))
        return {False: replace(sizes, frozen=sizes.frozen + provider.deferred_bytes), True: streamed}

    def _trace_activations(self, plan: MemoryPlan) -> tuple[int, int]:
        """Return their peak in training or evaluation, and the number of micro-batches in a step."""
        scenario = self.scenario
        loader = scenario.create_loader(scenario.create_context())
        eval_lengths = max(find_extreme_groups(scenario, plan.max_tokens, False), key=compute_relative_cost)
        steps = simulate_steps(scenario, plan.max_tokens)
        lengths, micro_batch_count = steps.largest_micro_batch, steps.micro_batch_count
        eval_bytes = 0
        if may_exceed_training(eval_lengths, lengths):
            eval_bytes = self.trace_network(
                self._get_network(2, False), loader, eval_lengths, is_training=False
            ).peak_bytes
        if not scenario.has_steps:
            return eval_bytes, 1
        # Each layer after the first adds what the second saves for the backward pass.
        one_layer, two_layers = (
            self.trace_network(self._get_network(count, plan.checkpointing), loader, lengths, True, count == 2)
            for count in (1, 2)
        )
        layer_bytes = two_layers.marked_bytes - one_layer.marked_bytes
        num_layers = max(stack.num_layers for stack in scenario.backbone.stacks)
        return max(eval_bytes, two_layers.peak_bytes + layer_bytes * (num_layers - 2)), micro_batch_count

    def _build_network(self, num_layers: int, checkpointing: bool) -> Network:
        return build_network(self.scenario.method, self.scenario.create_context(num_layers, None, checkpointing))
