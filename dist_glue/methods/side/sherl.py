"""SHERL (Diao et al., 2024): consolidate each token's taps, then regulate with the backbone's own last block."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates
from dist_glue.features.taps import Features
from dist_glue.methods.base import BuildContext, Network
from dist_glue.methods.initialization import create_output_linear, create_paper_linear
from dist_glue.methods.options import DropoutProbability
from dist_glue.methods.side.base import SideMethod
from dist_glue.methods.side.layers import MixtureFactory, SingleExpert, TapLinear, compute_tap_rms, copy_final_norm
from dist_glue.models.factory import LayerFactory, replicate_frozen_parameters
from dist_glue.models.kernels import apply_dropout, apply_relu
from dist_glue.models.layers import cast_to_compute_dtype
from dist_glue.utils.schema import Schema


class GatedLayer(nn.Module):
    """h = (B u + u) ⊙ sigmoid(C u)"""

    weight_schema = Schema(("B", "value"), ("C", "gate"))

    def __init__(self, tap_count: int, hidden_size: int, paper_init: bool) -> None:
        super().__init__()
        self.value = TapLinear(tap_count, hidden_size, hidden_size, paper_init)
        self.gate = TapLinear(tap_count, hidden_size, hidden_size, paper_init)

    def forward(self, u: Tensor) -> Tensor:
        return (self.value(u) + u) * self.gate(u).sigmoid()


def compute_redundancy(taps: Tensor) -> Tensor:
    """Sum each tap's positive cosine similarities: [n, taps, width] to [n, taps]."""
    products = (taps @ taps.mT).float()
    inverse_norms = products.diagonal(dim1=1, dim2=2).clamp_min(1e-12).rsqrt()
    # A tap's cosine similarity with itself is 1, so the clamp affects only all-zero taps.
    return ((products.relu() * inverse_norms[:, None]).sum(-1) * inverse_norms).clamp_min(1)


class Consolidation(nn.Module):
    """[taps, n, hidden_size] to [n, hidden_size]."""

    weight_schema = Schema(("A", "down"), "gated", ("w", "tap_scorer"), ("U", "up"), ("g", "residual_gate"))

    def __init__(
        self, context: BuildContext, stack_name: str, tap_count: int, method: "Sherl", create_mixture: MixtureFactory
    ) -> None:
        super().__init__()
        hidden_size = context.backbone.hidden_size
        self.stack_name, self.paper_init = stack_name, context.paper_init
        self.feature_dropout_p = method.feature_dropout * (context.dropout_p > 0)
        self.down = TapLinear(tap_count, hidden_size, method.width, context.paper_init)
        self.gated = create_mixture(context, GatedLayer, tap_count, method.width)
        self.tap_scorer = create_paper_linear(method.width, 1)
        self.up = create_output_linear(method.width, hidden_size, context.paper_init)
        self.residual_gate = nn.Parameter(torch.zeros(1))
        if not context.paper_init:
            # bias=1 keeps the ReLU active, so every tap has a nonzero weight and gradient.
            nn.init.ones_(self.tap_scorer.bias)

    def forward(self, x: Tensor, features: Features) -> Tensor:
        rms = None if self.paper_init else compute_tap_rms(x)
        u = apply_relu(self.down(x, None if rms is None else 1 / rms))
        h = self.gated(apply_dropout(u, self.feature_dropout_p, self.training), features, self.stack_name)
        early_taps, last_tap = h.split([len(h) - 1, 1])
        early_taps, last_tap = early_taps.transpose(0, 1), last_tap[0]  # [n, taps, width] and [n, width]
        tap_scores = early_taps @ (last_tap * self.tap_scorer.weight.to(h.dtype))[..., None]
        tap_weights = (tap_scores[..., 0] + self.tap_scorer.bias).relu() / compute_redundancy(early_taps)
        tap_weights = tap_weights / (tap_weights.sum(1, keepdim=True) + 1e-6)
        update = self.up(apply_relu((tap_weights[:, None] @ early_taps)[:, 0] + last_tap))

        residual = cast_to_compute_dtype(x[-1])
        if rms is None:
            return update + torch.tanh(self.residual_gate / 0.1) * residual
        return torch.addcmul((1 + self.residual_gate) * residual, update, rms[-1])


class SherlNetwork(Network):
    """The last stack's last tap is not read: the backbone's last block recomputes it from the consolidated taps."""

    weight_schema = Schema(("{}", "consolidations"), ("{}_norm", "norms"), "last_block")

    def __init__(
        self,
        context: BuildContext,
        method: "Sherl",
        factory: LayerFactory,
        create_mixture: MixtureFactory = SingleExpert,
    ) -> None:
        super().__init__(context)
        backbone, last_stack = context.backbone, context.backbone.stacks[-1]
        self.consolidations, self.norms = nn.ModuleDict(), nn.ModuleDict()
        for name, block_indices in method.get_taps(backbone).items():
            tap_count = len(block_indices) + (name != last_stack.name)
            self.consolidations[name] = Consolidation(context, name, tap_count, method, create_mixture)
            self.norms[name] = copy_final_norm(context, name, trainable=True)
        if context.paper_init and backbone.language_head:
            for weight in self.norms.parameters():
                nn.init.ones_(weight)
        self.context_builder = replicate_frozen_parameters(backbone.build_context_builder(factory, last_stack.name))
        if not last_stack.is_token_level:  # on one position for each row, int8 costs more than it saves
            factory.weight_loader = replace(factory.weight_loader, linear_format=None)
        self.last_block = replicate_frozen_parameters(
            backbone.build_block(factory, last_stack.name, last_stack.num_layers - 1, context.backbone_dropout_p)
        )

    def forward(self, features: Features) -> Tensor:
        output = None
        for stack in self.backbone.stacks:
            is_last = stack is self.backbone.stacks[-1]
            taps = features.hidden_states[stack.name][:-1] if is_last else features.hidden_states[stack.name]
            states = self.consolidations[stack.name](taps.flatten(1, -2), features).view(taps.shape[1:])
            if is_last:
                states = self.last_block(states, self.context_builder.create_context(states, features.layout, output))
            output = apply_dropout(self.norms[stack.name](states), self.dropout_p, self.training)
        assert output is not None
        return self.head(self.backbone.pool(output, features.layout))


@dataclass(frozen=True)
class Sherl(SideMethod):
    learning_rates = LearningRates(paper=3e-3, known_labels=3e-3, new_labels=3e-3)
    required_tap_count = 2

    feature_dropout: DropoutProbability = 0.0  # on each tap, after its projection

    def build(self, context: BuildContext) -> Network:
        return SherlNetwork(context, self, LayerFactory(context.weight_loader))
