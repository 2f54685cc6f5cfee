"""Prompt tuning (Lester et al., 2021): trained embeddings before the input tokens."""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates, Recipe
from dist_glue.data.packing import SequenceLayout
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.options import NonNegativeFloat, PositiveInt
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.models.factory import LayerFactory
from dist_glue.objectives.base import Objective
from dist_glue.objectives.linear_head import MAX_LOGIT_SCALE
from dist_glue.objectives.verbalizer import Verbalizer
from dist_glue.utils.schema import Schema


class PromptNetwork(PeftNetwork):
    weight_schema = Schema("prompt")

    def __init__(self, context: BuildContext, length: int) -> None:
        super().__init__(context, LayerFactory(context.weight_loader))
        self.length = length
        backbone, weights = context.backbone, context.weight_loader.weights
        self.prompt = nn.Parameter(weights.load_rows(backbone.embedding_name, range(min(length, backbone.vocab_size))))

    def transform_embeddings(self, embeddings: Tensor, layout: SequenceLayout) -> tuple[Tensor, SequenceLayout]:
        extended = layout.extend_rows(self.length)
        positions = extended.position_of_token
        # Indices into the prompt followed by the tokens.
        indices = torch.where(positions < self.length, positions, positions + layout.starts[extended.row_of_token])
        return nn.functional.embedding(indices, torch.cat([self.prompt, embeddings])), extended


@dataclass(frozen=True)
class Prompt(Method):
    learning_rates = LearningRates(paper=0.3, known_labels=0.3, new_labels=0.3, other_backbones=1e-2)
    paper_options = MappingProxyType({"length": 100, "head_lr": 0.0})
    implied_options = MappingProxyType({"head_lr": 0.0})

    length: PositiveInt = 10
    # The learning rate of a T5's head. At 0, label tokens' rows are frozen, and class vectors train at --lr.
    head_lr: NonNegativeFloat = 0.1

    def create_verbalizer(self, objective: Objective, tokenizer: Any, recipe: Recipe) -> Verbalizer:
        verbalizer = super().create_verbalizer(objective, tokenizer, recipe)
        if not self.head_lr:
            return verbalizer
        delta_scale = min(self.head_lr / recipe.learning_rate, MAX_LOGIT_SCALE)
        return replace(verbalizer, trains_token_rows=True, delta_scale=delta_scale)

    @property
    def prefers_small_batches(self) -> bool:
        return self.head_lr > 0

    @property
    def added_token_count(self) -> int:
        return self.length

    def build(self, context: BuildContext) -> Network:
        return PromptNetwork(context, self.length)
