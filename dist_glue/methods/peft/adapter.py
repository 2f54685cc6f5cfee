"""Adapters (Houlsby et al., 2019) after each self-attention and feed-forward. The backbone's norms train too."""

from dataclasses import dataclass, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.initialization import create_output_linear, create_paper_linear
from dist_glue.methods.options import NonNegativeInt
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.models.backbone import Backbone
from dist_glue.models.factory import LayerFactory
from dist_glue.models.linear import OutputTransform
from dist_glue.utils.schema import Schema


class AdapterLayer(OutputTransform):
    weight_schema = Schema(("layer", "base_layer"), "down", "up")

    def __init__(self, base_layer: nn.Module, context: BuildContext, bottleneck_size: int) -> None:
        super().__init__(base_layer)
        self.down = create_paper_linear(context.backbone.hidden_size, bottleneck_size)
        self.up = create_output_linear(bottleneck_size, context.backbone.hidden_size, context.paper_init)

    def transform_output(self, output: Tensor) -> Tensor:
        return output + self.up(F.gelu(self.down(output)))


class AdapterLayerFactory(LayerFactory):
    trains_norms = True

    def __init__(self, context: BuildContext, bottleneck_size: int) -> None:
        super().__init__(context.weight_loader)
        self.context, self.bottleneck_size = context, bottleneck_size

    def create_linear(self, name: str) -> nn.Module:
        layer = super().create_linear(name)
        return (
            AdapterLayer(layer, self.context, self.bottleneck_size) if self.backbone.is_adapter_target(name) else layer
        )


@dataclass(frozen=True)
class Adapter(Method):
    learning_rates = LearningRates(paper=3e-4, known_labels=3e-4, new_labels=1e-3, other_backbones=5e-4)

    width: NonNegativeInt = 0  # the bottleneck's size; by default a sixteenth of the backbone's hidden size

    def resolve_options(self, backbone: Backbone) -> Self:
        return replace(self, width=self.width or max(1, backbone.hidden_size // 16))

    def build(self, context: BuildContext) -> Network:
        return PeftNetwork(context, AdapterLayerFactory(context, self.width))
