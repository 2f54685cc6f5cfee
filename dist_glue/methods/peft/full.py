"""Full fine-tuning."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from dist_glue.config.recipes import LearningRates
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.models.factory import TrainableLayerFactory
from dist_glue.objectives.verbalizer import VerbalizerHead
from dist_glue.utils.schema import Schema


class FullNetwork(PeftNetwork):
    weight_schema = Schema(("head", "output_embedding"))

    def __init__(self, context: BuildContext) -> None:
        factory = TrainableLayerFactory(context.weight_loader)
        super().__init__(context, factory)
        head_name = context.weight_loader.weights.head_name
        self.output_embedding = None
        self.uses_embedding_rows = isinstance(self.head, VerbalizerHead) and not self.head.uses_class_vectors
        if head_name != context.backbone.embedding_name and self.uses_embedding_rows:
            self.output_embedding = factory.provider.build_block(partial(factory.create_embedding, head_name))

    def apply_head(self, hidden_states: Tensor) -> Tensor:
        if not self.uses_embedding_rows:
            return self.head(hidden_states)
        return self.head(hidden_states, weight=(self.output_embedding or self.model.embedding)(self.head.token_ids))


@dataclass(frozen=True)
class Full(Method):
    learning_rates = LearningRates(paper=3e-4, known_labels=1e-4, new_labels=3e-4, other_backbones=3e-5)
    backbone_bits = (32,)
    trainable_fraction = 1.0

    def build(self, context: BuildContext) -> Network:
        return FullNetwork(context)
