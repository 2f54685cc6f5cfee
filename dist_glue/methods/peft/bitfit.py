"""BitFit (Ben Zaken et al., 2022). Every linear layer gets a zero bias, and on T5 every norm and the head too."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.models.factory import LayerFactory
from dist_glue.models.linear import LinearTerms, apply_linears, is_fusable
from dist_glue.models.weight_formats import MatmulMode
from dist_glue.objectives.verbalizer import VerbalizerHead
from dist_glue.utils.schema import Schema


class BiasLayer(nn.Module):
    weight_schema = Schema(("layer", "base_layer"), "bias")

    def __init__(self, name: str, base_layer: nn.Module, out_features: int) -> None:
        super().__init__()
        self.tensor_name, self.base_layer = name, base_layer
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Tensor, mode: MatmulMode = "linear") -> Tensor:
        if mode == "linear" and is_fusable(self):
            return apply_linears([self], x)  # the matmul adds the bias
        output = self.base_layer(x) if mode == "linear" else self.base_layer(x, mode)
        if mode == "keys":
            return output  # a key's bias adds a constant to the scores, which the softmax cancels
        return output + (self.bias if mode == "linear" else self.bias.view(len(x), 1, -1)).to(output.dtype)

    def compute_terms(self, x: Tensor) -> LinearTerms:
        return replace(self.base_layer.compute_terms(x), bias=self.bias)  # type: ignore[operator]


class BiasLayerFactory(LayerFactory):
    def create_linear(self, name: str) -> nn.Module:
        layer = self.create_base_linear(name)
        return BiasLayer(name, layer, self.get_weight_shape(name)[0]) if self.has_bias(name) else layer

    def has_bias(self, name: str) -> bool:
        return True

    def create_base_linear(self, name: str) -> nn.Module:
        return super().create_linear(name)

    def create_norm(self, name: str) -> nn.Module:
        norm = super().create_norm(name)
        return BiasLayer(name, norm, self.backbone.hidden_size) if self.has_bias(name) else norm


class BiasNetwork(PeftNetwork):
    weight_schema = Schema("head_bias")

    def __init__(self, context: BuildContext, factory: BiasLayerFactory) -> None:
        super().__init__(context, factory)
        has_label_words = isinstance(self.head, VerbalizerHead)
        self.head_bias = nn.Parameter(torch.zeros(context.backbone.vocab_size)) if has_label_words else None

    def transfer_weights(
        self, weights: dict[str, Tensor], stored_head: nn.Module, indices: list[int], stored_indices: list[int]
    ) -> dict[str, Tensor]:
        """With class vectors, `head_bias` is indexed by class."""
        weights = super().transfer_weights(weights, stored_head, indices, stored_indices)
        if isinstance(self.head, VerbalizerHead) and isinstance(stored_head, VerbalizerHead):
            stored_bias = weights["head_bias"]
            bias = (
                torch.zeros_like(stored_bias)
                if self.head.uses_class_vectors or stored_head.uses_class_vectors
                else stored_bias
            )
            bias[self.head.get_first_token_ids(indices)] = stored_bias[stored_head.get_first_token_ids(stored_indices)]
            weights["head_bias"] = bias
        return weights

    def apply_head(self, hidden_states: Tensor) -> Tensor:
        if self.head_bias is None:
            return self.head(hidden_states)
        return self.head(hidden_states, bias=self.head_bias.index_select(0, self.head.get_buffer("token_ids")))


@dataclass(frozen=True)
class BitFit(Method):
    learning_rates = LearningRates(paper=3e-4, known_labels=3e-4, new_labels=3e-3, other_backbones=3e-3)
    predicts_in_float = True

    def build(self, context: BuildContext) -> Network:
        return BiasNetwork(context, BiasLayerFactory(context.weight_loader))
