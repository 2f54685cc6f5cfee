"""The estimate for a method that reads the frozen backbone's features."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from dist_glue.data.sampler import split_by_token_budget
from dist_glue.features.loader import FeatureLoader
from dist_glue.features.taps import FeatureConfig
from dist_glue.methods.base import BuildContext, Network
from dist_glue.methods.loading import build_network
from dist_glue.models.factory import LayerFactory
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
    compute_activation_bound,
    count_bytes,
    create_dataset,
    measure_sizes,
    replicate_frozen_bytes,
)
from dist_glue.planning.scenario import MemoryPlan
from dist_glue.planning.sharding import ParameterSizes
from dist_glue.planning.tracing import trace_allocations


class SideEstimator(Estimator):
    def compute_estimate(self, plan: MemoryPlan) -> Estimate:
        scenario, recipe, network = self.scenario, self.scenario.recipe, self._network
        sharding, seed_count = scenario.get_sharding(plan.streams_backbone), scenario.concurrent_seed_count
        seed_sizes = measure_sizes(network, max_flat_count=math.inf)
        network_sizes = ParameterSizes(seed_count * seed_sizes.trainable, 0, seed_count * seed_sizes.replicated, True)
        if plan.streams_backbone:
            sizes = replicate_frozen_bytes(replace(network_sizes, frozen=self._streamed_backbone_bytes))
        else:
            sizes = replace(network_sizes, frozen=self._context.weight_loader.backbone_bytes)
        weight_bytes = sharding.count_weight_bytes(sizes)
        state_bytes = scenario.has_steps * sharding.count_training_state_bytes(sizes)
        kept_bytes, saving_bytes, resuming_bytes = self.count_checkpoint_bytes(plan, sizes)

        # Features are extracted for one window of rows at a time, into a scratch buffer.
        windows = find_extreme_groups(scenario, plan.window_tokens, includes_training_rows=True)
        scratch_bytes = max(map(self._count_feature_bytes, windows))
        extraction_bytes = max(self._trace_extraction(plan, lengths) for lengths in windows)
        simulated = simulate_steps(scenario, plan.max_tokens)
        step_bytes, read_buffer_bytes = self._trace_steps(plan, simulated.largest_micro_batch)
        step_bytes = max(step_bytes, saving_bytes)

        base_bytes = weight_bytes + state_bytes + kept_bytes
        peak_bytes = base_bytes + scratch_bytes + max(extraction_bytes, step_bytes)
        max_peak_bytes = max(
            peak_bytes + read_buffer_bytes * any(self._cache_sizes),
            base_bytes + max(resuming_bytes, resuming_bytes / 3 + scratch_bytes + extraction_bytes),
        )
        fills_cache = network.pooled_classifier or recipe.step_count >= recipe.steps_per_epoch
        if fills_cache and 0 < max(self._cache_sizes) <= scenario.cache_budget_bytes:
            # All features are extracted before training, which then runs without the backbone.
            training_bytes = sharding.count_weight_bytes(network_sizes) + state_bytes + kept_bytes
            peak_bytes = max(
                weight_bytes + sizes.trainable + scratch_bytes + extraction_bytes,
                training_bytes + read_buffer_bytes + step_bytes,
            )

        if steps := scenario.method.get_requantization_steps(recipe.steps_per_epoch, recipe.step_count):
            # On a CPU the patch is on the device too, as are the weights and Adam's state between two segments.
            patch_bytes, fit_bytes = scenario.method.estimate_requantization_bytes(self._context, len(steps))
            patch_bytes *= (not scenario.device.on_gpu) * (1 + (recipe.keep_best and scenario.is_training))
            segment_bytes = max(fit_bytes, sizes.trainable + scratch_bytes + extraction_bytes, resuming_bytes * 2 / 3)
            boundary_bytes = scenario.is_training * (weight_bytes + kept_bytes + resuming_bytes + segment_bytes)
            peak_bytes, max_peak_bytes = (
                max(size, boundary_bytes) + patch_bytes for size in (peak_bytes, max_peak_bytes)
            )

        fitted_bytes = count_bytes(network.get_fitted_tensors().values())
        return Estimate(
            trainable_params=(seed_sizes.trainable + fitted_bytes) // TRAINABLE_PARAMETER_BYTES,
            weight_bytes=weight_bytes,
            static_bytes=weight_bytes + state_bytes,
            peak_bytes=peak_bytes,
            max_peak_bytes=max_peak_bytes,
            sent_bytes=sharding.count_sent_bytes(
                sizes, simulated.micro_batch_count, simulated.token_count / plan.window_tokens
            ),
            cache_bytes=sum(self._cache_sizes),
        )

    @cached_property
    def _context(self) -> BuildContext:
        return self.scenario.create_context()

    @cached_property
    def _network(self) -> Network:
        return build_network(self.scenario.method, self._context)

    @cached_property
    def _loader(self) -> FeatureLoader:
        """Without gradients, activation memory is independent of the layer count, so its backbone has one layer."""
        loader = self.scenario.create_loader(self._context)
        assert isinstance(loader, FeatureLoader)
        loader.extractor.weight_loader = self.scenario.create_context(num_layers=1).weight_loader
        loader.extractor.load_model()
        return loader

    @property
    def _config(self) -> FeatureConfig:
        return self._loader.extractor.config

    @cached_property
    def _streamed_backbone_bytes(self) -> int:
        provider = self.create_streamed_provider()
        factory = LayerFactory(replace(self._context.weight_loader, provider=provider))
        model = self.scenario.backbone.build_model(factory, 0.0)
        return count_bytes([*model.parameters(), *model.buffers()]) + provider.buffer_bytes

    @cached_property
    def _cache_sizes(self) -> list[int]:
        """Of each task."""
        scenario, sizes = self.scenario, []
        for workload in scenario.workloads if scenario.is_training and not self._context.backbone_dropout_p else ():
            output_length = len(replace(scenario, workloads=[workload]).create_context().output_prefix)
            row_count = workload.train_row_count + workload.eval_row_count
            lengths = workload.create_lengths(row_count, scenario.recipe.max_length)
            sizes.append(self._count_feature_bytes(lengths, replace(self._config, output_length=output_length)))
        return sizes or [0]

    def _count_feature_bytes(self, lengths: np.ndarray, config: FeatureConfig | None = None) -> int:
        return int((config or self._config).count_vectors(lengths).sum()) * self._config.vector_bytes

    def _trace_extraction(self, plan: MemoryPlan, lengths: np.ndarray) -> int:
        row_groups = split_by_token_budget(np.arange(len(lengths)), lengths, plan.max_tokens)
        arguments = (create_dataset(lengths), row_groups, np.zeros_like(lengths))
        trace = trace_allocations(lambda _: self._loader.extractor.extract_features(*arguments))
        state_bytes = 2 * 4 * self.scenario.backbone.hidden_size * int(lengths.sum())
        fallback_bytes = state_bytes + compute_activation_bound(self.scenario, 1, lengths[row_groups[0]])
        return (trace.peak_bytes if trace else fallback_bytes) + self.count_gathered_bytes(plan)

    def _trace_steps(self, plan: MemoryPlan, lengths: np.ndarray) -> tuple[int, int]:
        """Return the side network's peak and the cache's read buffers. `lengths` is a training micro-batch."""
        scenario, network = self.scenario, self._network
        micro_batches = find_extreme_groups(scenario, plan.max_tokens, includes_training_rows=False)
        eval_lengths, peaks = max(micro_batches, key=compute_relative_cost), []
        if may_exceed_training(eval_lengths, lengths):
            peaks.append(self.trace_network(network, self._loader, eval_lengths, is_training=False).peak_bytes)
        if scenario.has_steps:
            peaks.append(self.trace_network(network, self._loader, lengths, is_training=True).peak_bytes)
        micro_batches.append(lengths)
        if scenario.is_training and network.pooled_classifier:
            peaks.append(network.pooled_classifier.estimate_fit_bytes(scenario.workloads[0].train_row_count))
        read_buffer_bytes = 2 * max(map(self._count_feature_bytes, micro_batches))
        return max(peaks), read_buffer_bytes
