"""A custom method: a trained scale for each output feature of the backbone's sublayers."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.models.factory import LayerFactory


class ScaledLayer(nn.Module):
    def __init__(self, base_layer: nn.Module, out_features: int, initial_scale: float) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.scale = nn.Parameter(torch.full((out_features,), initial_scale))

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x) * self.scale


class ScaledLayerFactory(LayerFactory):  # a factory creates each layer of the backbone, so it can wrap them
    def __init__(self, context: BuildContext, method: "OutputScale") -> None:
        super().__init__(context.weight_loader)
        self.method, self.trains_norms = method, method.train_norms

    def create_linear(self, name: str) -> nn.Module:
        layer = super().create_linear(name)
        if self.backbone.is_adapter_target(name) and self.method.name_filter in name:
            return ScaledLayer(layer, self.backbone.hidden_size, self.method.initial_scale)
        return layer


@dataclass(frozen=True)
class OutputScale(Method):
    learning_rates = LearningRates(paper=3e-3, known_labels=1e-3, new_labels=1e-2)

    initial_scale: float = 1.0  # each field is a --set option
    train_norms: bool = False
    name_filter: str = ""  # scale only the layers whose name contains this

    def build(self, context: BuildContext) -> Network:
        return PeftNetwork(context, ScaledLayerFactory(context, self))
