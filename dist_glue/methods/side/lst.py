"""Ladder Side-Tuning (Sung et al., 2022): a pruned copy of each stack, which reads the taps through gated ladders."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, Self

import torch
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates
from dist_glue.data.packing import SequenceLayout
from dist_glue.errors import UserError
from dist_glue.features.taps import Features
from dist_glue.methods.base import BuildContext, Network
from dist_glue.methods.side.base import SideMethod
from dist_glue.methods.side.fisher import compute_fisher_scores
from dist_glue.methods.side.layers import SideOutput, TapLinear
from dist_glue.models.backbone import Backbone, PruningConfig, StackConfig
from dist_glue.models.factory import LayerFactory, TrainableLayerFactory
from dist_glue.models.kernels import apply_dropout
from dist_glue.models.weight_formats import FP32_FORMAT
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.objectives.verbalizer import Verbalizer
from dist_glue.utils.schema import Schema

GATE_TEMPERATURE = 0.1


class Ladder(nn.Module):
    weight_schema = Schema(("P", "down"), ("alpha", "gate_logits"), ("positions", "context_builder"), "blocks", "norm")

    def __init__(self, context: BuildContext, factory: LayerFactory, stack: StackConfig, method: "Lst") -> None:
        """`factory` creates the layers of the pruned backbone."""
        super().__init__()
        pruned, block_indices = factory.backbone, method.get_taps(context.backbone)[stack.name]
        self.input_dropout_p = context.dropout_p * method.input_dropout
        self.block_indices, self.dropout_p = block_indices, context.dropout_p
        self.down = TapLinear(1 + len(block_indices), context.backbone.hidden_size, pruned.hidden_size, paper_init=True)
        self.gate_logits = nn.Parameter(torch.zeros(stack.num_layers))  # untapped blocks have one too, as published
        self.context_builder = pruned.build_context_builder(factory, stack.name)
        self.blocks = nn.ModuleList(
            pruned.build_block(factory, stack.name, index, context.dropout_p) for index in block_indices
        )
        self.norm = pruned.build_final_norm(factory, stack.name)

    def forward(self, taps: Tensor, layout: SequenceLayout, previous_output: Tensor | None) -> Tensor:
        states, *projected_taps = self.down(taps.flatten(1, -2)).float().unflatten(1, taps.shape[1:-1])
        states = apply_dropout(states, self.input_dropout_p, self.training)
        attention_context = self.context_builder.create_context(states, layout, previous_output)
        gates = torch.sigmoid(self.gate_logits / GATE_TEMPERATURE)
        for index, block, tap in zip(self.block_indices, self.blocks, projected_taps, strict=True):
            states = block(torch.lerp(tap, states, gates[index]), attention_context)
        return apply_dropout(self.norm(states), self.dropout_p, self.training)


class LstNetwork(Network):
    weight_schema = Schema(("{}", "ladders"), "output")

    def __init__(self, context: BuildContext, method: "Lst") -> None:
        super().__init__(context)
        backbone, taps = context.backbone, method.get_taps(context.backbone)
        # The Fisher information needs a backbone that answers before it is trained.
        fit = context.fit if context.paper_init and isinstance(context.head_config, Verbalizer) else None
        compute_row_scores = compute_fisher_scores(context, fit).compute_row_scores if fit else None
        pruning = PruningConfig(taps, method.pruning == "chained", compute_row_scores)
        pruned_weights = backbone.prune(context.weight_loader.weights, method.width, pruning)
        factory = TrainableLayerFactory(WeightLoader(pruned_weights, FP32_FORMAT))
        self.ladders = nn.ModuleDict({stack.name: Ladder(context, factory, stack, method) for stack in backbone.stacks})
        self.output = SideOutput(context, method.width)

    def forward(self, features: Features) -> Tensor:
        states = None
        for stack_name, ladder in self.ladders.items():
            states = ladder(features.hidden_states[stack_name], features.layout, states)
        return self.head(self.output(states, features))


@dataclass(frozen=True)
class Lst(SideMethod):
    learning_rates = LearningRates(paper=3e-3, known_labels=1e-3, new_labels=3e-3)
    streamed_max_tokens = 512  # its attention maps are as large as the backbone's
    paper_options = MappingProxyType({"pruning": "chained", "input_dropout": True})
    implied_options = MappingProxyType({"pruning": "per_stack", "input_dropout": False})

    pruning: Literal["per_stack", "chained"] = "per_stack"
    input_dropout: bool = False  # on each ladder's first state

    def resolve_options(self, backbone: Backbone) -> Self:
        if self.width > backbone.hidden_size:
            raise UserError(
                f"--set width: LST is pruned from the backbone, so it can't be wider than {backbone.hidden_size}"
            )
        return super().resolve_options(backbone)

    def build(self, context: BuildContext) -> Network:
        return LstNetwork(context, self)
