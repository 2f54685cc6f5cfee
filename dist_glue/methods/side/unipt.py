"""UniPT (Diao et al., 2024): each tap interacts with the last one, and the taps are weighted by confidence."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates
from dist_glue.data.packing import SequenceLayout
from dist_glue.features.taps import Features
from dist_glue.methods.base import BuildContext, Network
from dist_glue.methods.initialization import PAPER_INIT_STD, create_paper_linear
from dist_glue.methods.side.base import SideMethod
from dist_glue.methods.side.layers import MixtureFactory, SideOutput, TapLinear
from dist_glue.models.backbone import Backbone
from dist_glue.models.kernels import apply_dropout, apply_relu
from dist_glue.models.layers import cast_to_compute_dtype
from dist_glue.utils.schema import Schema

# By form and hidden size. These give the published parameter counts.
PUBLISHED_WIDTHS = {"normalized": {768: 168, 1024: 224}, "unnormalized": {768: 184, 1024: 240}}


class ResidualLayer(nn.Module):
    """x + relu(W x): MP-ISMoE's expert. Plain UniPT has none."""

    weight_schema = Schema(("W", "linear"))

    def __init__(self, tap_count: int, hidden_size: int, paper_init: bool) -> None:
        super().__init__()
        self.linear = TapLinear(tap_count, hidden_size, hidden_size, paper_init)

    def forward(self, x: Tensor) -> Tensor:
        return x + apply_relu(self.linear(x))


def compute_relu_attention(queries: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """M V, where M = relu(Q Vᵀ) within `mask`, and each row of M is divided by its sum."""
    weights = apply_relu(queries @ values.mT) * mask
    return (weights / (weights.sum(-1, keepdim=True) + 1e-8)) @ values


def compute_cross_attention(states: Tensor, previous_output: Tensor, layout: SequenceLayout) -> Tensor:
    """Attend from `states` [rows, positions, size] to the packed tokens of `previous_output`, without parameters."""
    queries = layout.split_rows(states)
    buckets = zip(queries, layout.pad(cast_to_compute_dtype(previous_output)), layout.self_attention_masks, strict=True)
    return torch.cat([compute_relu_attention(*bucket) for bucket in buckets])


def normalize_taps(taps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A LayerNorm for each tap."""
    bias, weight = map(cast_to_compute_dtype, (bias, weight))
    return torch.addcmul(bias, F.layer_norm(taps, taps.shape[-1:]), weight)


class TapCrossAttention(nn.Module):
    """Adds to each early tap its attention to the previous stack, through the tap's own linear layer and LayerNorm."""

    weight_schema = Schema("projection", "norm_weight", "norm_bias")

    def __init__(self, tap_count: int, hidden_size: int, paper_init: bool) -> None:
        super().__init__()
        self.projection = TapLinear(tap_count, hidden_size, hidden_size, paper_init)
        self.norm_weight = nn.Parameter(torch.ones(tap_count, 1, hidden_size))
        self.norm_bias = nn.Parameter(torch.zeros(tap_count, 1, hidden_size))

    def forward(self, taps: Tensor, previous_output: Tensor, layout: SequenceLayout) -> Tensor:
        early_taps, last_tap = taps.split([len(taps) - 1, 1])
        # All taps and positions of a row are queries of one attention: [rows, positions * taps, hidden_size].
        queries = early_taps.transpose(0, 1).reshape(layout.row_count, -1, taps.shape[-1])
        attended = compute_cross_attention(queries, previous_output, layout)
        attended = attended.reshape(-1, len(early_taps), taps.shape[-1]).transpose(0, 1)
        update = normalize_taps(self.projection(attended), self.norm_weight, self.norm_bias)
        return torch.cat([early_taps + update, last_tap])


class Aggregation(nn.Module):
    """[taps, n, hidden_size] to [n, side_hidden_size]."""

    weight_schema = Schema(
        "down",
        "experts",
        ("tap_gain", "tap_norm_weight"),
        ("tap_bias", "tap_norm_bias"),
        ("w", "confidence_weight"),
        ("b", "confidence_bias"),
        ("W", "projection"),
        "norm",
        "cross_attention",
    )

    def __init__(
        self,
        context: BuildContext,
        stack_name: str,
        tap_count: int,
        side_hidden_size: int,
        create_mixture: MixtureFactory | None,
        has_cross_attention: bool,
    ) -> None:
        super().__init__()
        self.stack_name = stack_name
        self.down = TapLinear(tap_count, context.backbone.hidden_size, side_hidden_size, context.paper_init)
        self.experts = create_mixture(context, ResidualLayer, tap_count, side_hidden_size) if create_mixture else None
        self.tap_norm_weight = nn.Parameter(torch.ones(tap_count, 1, side_hidden_size))
        self.tap_norm_bias = nn.Parameter(torch.zeros(tap_count, 1, side_hidden_size))
        # Not a module: it is applied once for each bucket, and ZeRO-3 needs all ranks to call the same modules.
        self.confidence_weight = nn.Parameter(torch.randn(1, side_hidden_size) * PAPER_INIT_STD)
        self.confidence_bias = nn.Parameter(torch.zeros(1))
        self.projection = create_paper_linear(side_hidden_size, side_hidden_size)
        self.norm = nn.LayerNorm(side_hidden_size)
        self.cross_attention = (
            TapCrossAttention(tap_count - 1, side_hidden_size, context.paper_init) if has_cross_attention else None
        )

    def forward(self, x: Tensor, features: Features, previous_output: Tensor | None) -> Tensor:
        taps = normalize_taps(self.down(x), self.tap_norm_weight, self.tap_norm_bias)
        if self.experts:
            taps = self.experts(taps, features, self.stack_name)
        if self.cross_attention:
            taps = self.cross_attention(taps, previous_output, features.layout)
        layout = features.stack_layouts[self.stack_name]
        buckets = zip(layout.pad(taps, 1), layout.self_attention_masks, strict=True)
        aggregated = layout.unpad([self.aggregate_taps(bucket, mask) for bucket, mask in buckets])
        return taps[-1] + self.norm(self.projection(aggregated).float())

    def aggregate_taps(self, taps: Tensor, mask: Tensor) -> Tensor:
        """The paper's Σ c_i G_i, from [taps, rows, length, side_hidden_size]."""
        early_taps, last_tap = taps.split([len(taps) - 1, 1])
        interacted = compute_relu_attention(last_tap, early_taps, mask) + early_taps
        means = (mask.to(taps.dtype) @ taps) / mask.sum(-1, keepdim=True)
        confidence = F.linear(means[:-1] * means[-1], self.confidence_weight, self.confidence_bias).softmax(0)
        return (confidence.to(interacted.dtype) * interacted).sum(0)


class UniPTNetwork(Network):
    weight_schema = Schema(("{}", "aggregations"), "output")

    def __init__(
        self,
        context: BuildContext,
        method: "UniPT",
        create_mixture: MixtureFactory | None = None,
        trains_norm: bool = False,
    ) -> None:
        super().__init__(context)
        self.is_normalized = method.form == "normalized"
        self.aggregations = nn.ModuleDict()
        for name, block_indices in method.get_taps(context.backbone).items():
            has_cross_attention = self.is_normalized and len(self.aggregations) > 0
            self.aggregations[name] = Aggregation(
                context, name, 1 + len(block_indices), method.width, create_mixture, has_cross_attention
            )
        self.output = SideOutput(context, method.width, trains_norm or self.is_normalized, self.is_normalized)

    def forward(self, features: Features) -> Tensor:
        output = None
        for stack in self.backbone.stacks:
            taps = features.hidden_states[stack.name]
            states = self.aggregations[stack.name](taps.flatten(1, -2), features, output).unflatten(0, taps.shape[1:-1])
            if output is not None and not self.is_normalized:
                states = states + compute_cross_attention(states, output, features.layout)
            is_last = stack is self.backbone.stacks[-1]
            output = apply_dropout(states.relu() if is_last else states, self.dropout_p, self.training)
        return self.head(self.output(output, features))


@dataclass(frozen=True)
class UniPT(SideMethod):
    learning_rates = LearningRates(paper=3e-3, known_labels=3e-3, new_labels=1e-3)
    implied_options = MappingProxyType({"form": "unnormalized"})

    # `unnormalized` has one cross-attention and no trained output norm. Its loss spikes at the paper's learning rate.
    form: Literal["normalized", "unnormalized"] = "normalized"

    def get_default_width(self, backbone: Backbone) -> int:
        return PUBLISHED_WIDTHS[self.form].get(backbone.hidden_size, backbone.hidden_size // 4)

    def build(self, context: BuildContext) -> Network:
        return UniPTNetwork(context, self)
