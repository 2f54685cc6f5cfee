"""MP-ISMoE (arXiv 2605.04058): a side network with routed experts, on a quantized backbone that is requantized."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from dist_glue.errors import UserError
from dist_glue.features.taps import Features
from dist_glue.methods.base import BuildContext, Network
from dist_glue.methods.initialization import PAPER_INIT_STD
from dist_glue.methods.options import NonNegativeFloat, NonNegativeInt, PositiveInt
from dist_glue.methods.side.base import SideMethod
from dist_glue.methods.side.layers import ExpertFactory, TapLinear, copy_final_norm
from dist_glue.methods.side.requantization import estimate_fit_bytes, requantize_backbone
from dist_glue.methods.side.sherl import Sherl, SherlNetwork
from dist_glue.methods.side.unipt import UniPT, UniPTNetwork
from dist_glue.models.backbone import Backbone
from dist_glue.models.factory import LayerFactory
from dist_glue.models.weight_patches import WeightPatch
from dist_glue.models.weights import Weights
from dist_glue.utils.schema import Schema

T5_BASE_HIDDEN_SIZE = 768


class RoutedExperts(nn.Module):
    """Every expert runs, and those outside the top k get a weight of zero.

    All ranks then produce gradients for the same tensors, which keeps every ZeRO stage exact.
    """

    weight_schema = Schema("experts", ("g", "router"), ("r", "expert_embeddings"))

    def __init__(
        self, context: BuildContext, create_expert: ExpertFactory, tap_count: int, hidden_size: int, method: "MpIsmoe"
    ) -> None:
        super().__init__()
        self.top_k, self.input_stack_name = method.top_k, context.backbone.stacks[0].name
        self.experts = nn.ModuleList(
            create_expert(tap_count, hidden_size, context.paper_init) for _ in range(method.experts)
        )
        self.router = TapLinear(tap_count, hidden_size, method.experts, context.paper_init)
        self.expert_embeddings = nn.Parameter(
            torch.randn(method.experts, context.backbone.hidden_size) * PAPER_INIT_STD
        )
        self.input_norm = copy_final_norm(context, self.input_stack_name, trainable=False)

    def forward(self, x: Tensor, features: Features, stack_name: str) -> Tensor:
        # The paper's salient token.
        row_means = features.layout.compute_row_means(
            self.input_norm(features.hidden_states[self.input_stack_name][-1])
        )
        row_scores = (row_means @ self.expert_embeddings.T).float().softmax(-1)
        row_scores = features.stack_layouts[stack_name].expand_rows(row_scores)
        scores = (self.router(x).float().softmax(-1) + row_scores) / 2
        top_scores, top_indices = scores.topk(self.top_k)
        weights = torch.zeros_like(scores).scatter(-1, top_indices, top_scores.softmax(-1))
        output = x.new_zeros(())
        for weight, expert in zip(weights.to(x.dtype).split(1, -1), self.experts, strict=True):
            output = output + weight * expert(x)
        return output


@dataclass(frozen=True)
class MpIsmoe(SideMethod):
    """A mixin for a side method, whose `build_network` passes `create_mixture` to its network."""

    backbone_bits = (8,)
    streamed_max_tokens = 512  # every expert's activations are saved

    experts: NonNegativeInt = 0
    top_k: PositiveInt = 2
    requantise_percent: NonNegativeFloat = 10.0  # of each matrix's rows
    requantise_every: NonNegativeInt = 0  # epochs; by default once, at the run's midpoint

    def build_network(self, context: BuildContext, factory: LayerFactory) -> Network:
        raise NotImplementedError

    def get_published_expert_counts(self) -> tuple[int, int]:
        """Return the counts that give the published parameters: up to T5-base's hidden size, and above it."""
        raise NotImplementedError

    def create_mixture(
        self, context: BuildContext, create_expert: ExpertFactory, tap_count: int, hidden_size: int
    ) -> nn.Module:
        return RoutedExperts(context, create_expert, tap_count, hidden_size, self)

    def resolve_options(self, backbone: Backbone) -> Self:
        expert_count = self.experts or self.get_published_expert_counts()[backbone.hidden_size > T5_BASE_HIDDEN_SIZE]
        if self.top_k > expert_count:
            raise UserError(f"--set top_k={self.top_k} is more than the {expert_count} experts")
        if self.requantise_percent > 100:
            raise UserError("--set requantise_percent is at most 100")
        return replace(super().resolve_options(backbone), experts=expert_count)

    def build(self, context: BuildContext) -> Network:
        factory = LayerFactory(context.weight_loader)
        factory.trains_norms = True  # of the blocks in the side network, which the gradient reaches anyway
        return self.build_network(context, factory)

    def get_requantization_steps(self, steps_per_epoch: int, step_count: int) -> list[int]:
        if not self.requantise_percent or step_count < 2:
            return []
        interval = self.requantise_every * steps_per_epoch
        return list(range(interval, step_count, interval)) if interval else [step_count // 2]

    def estimate_requantization_bytes(self, context: BuildContext, requantization_count: int) -> tuple[int, int]:
        patched_fraction = 1 - (1 - self.requantise_percent / 100) ** requantization_count
        return int(patched_fraction * Weights(context.backbone).parameter_count), estimate_fit_bytes(context.backbone)

    def requantize(self, context: BuildContext, trained_weights: dict[str, Tensor]) -> WeightPatch:
        feature_config = self.create_feature_config(context)
        assert feature_config is not None
        row_fraction = self.requantise_percent / 100
        return requantize_backbone(context, self.build_network, trained_weights, feature_config, row_fraction)


@dataclass(frozen=True)
class MpIsmoeSherl(MpIsmoe, Sherl):
    """Each tap's gated layer becomes a mixture of experts."""

    def get_published_expert_counts(self) -> tuple[int, int]:
        return 5, 3

    def build_network(self, context: BuildContext, factory: LayerFactory) -> Network:
        return SherlNetwork(context, self, factory, self.create_mixture)


@dataclass(frozen=True)
class MpIsmoeUniPT(MpIsmoe, UniPT):
    """A mixture of residual experts follows each tap's projection."""

    # Tuned with form=unnormalized, where a short run's score fell at UniPT's learning rate.
    learning_rates = replace(UniPT.learning_rates, known_labels=1e-3)

    def get_published_expert_counts(self) -> tuple[int, int]:
        return (4, 4) if self.form == "normalized" else (3, 4)

    def build_network(self, context: BuildContext, factory: LayerFactory) -> Network:
        return UniPTNetwork(context, self, self.create_mixture, trains_norm=True)
