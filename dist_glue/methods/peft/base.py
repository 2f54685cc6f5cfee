"""The network of every method that runs the backbone in its forward pass."""

from torch import Tensor

from dist_glue.data.packing import PackedBatch, SequenceLayout
from dist_glue.methods.base import BuildContext, Network
from dist_glue.models.factory import LayerFactory
from dist_glue.utils.schema import Schema


class PeftNetwork(Network):
    weight_schema = Schema(("backbone", "model"))

    def __init__(self, context: BuildContext, factory: LayerFactory, trains_head: bool = True) -> None:
        super().__init__(context, trains_head)
        self.model = context.backbone.build_model(factory, context.dropout_p, context.checkpointing)

    def forward(self, batch: PackedBatch) -> Tensor:
        return self.apply_head(self.model([batch], self.output_prefix, embedding_hook=self.transform_embeddings))

    def transform_embeddings(self, embeddings: Tensor, layout: SequenceLayout) -> tuple[Tensor, SequenceLayout]:
        return embeddings, layout

    def apply_head(self, hidden_states: Tensor) -> Tensor:
        return self.head(hidden_states)
