"""LoRA (Hu et al., 2022). The published table's form also trains BitFit's biases."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_glue.config.recipes import LearningRates
from dist_glue.errors import UserError, create_unknown_name_error
from dist_glue.methods.base import BuildContext, Method, Network
from dist_glue.methods.options import NonNegativeFloat, PositiveInt
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.methods.peft.bitfit import BiasLayerFactory, BiasNetwork
from dist_glue.models.backbone import Backbone
from dist_glue.models.kernels import apply_dropout
from dist_glue.models.linear import LinearTerms, apply_linears
from dist_glue.models.weight_formats import MatmulMode, get_right_operand
from dist_glue.utils.schema import Schema

ALL_LINEAR = "all-linear"


class LoraLayer(nn.Module):
    """W x + (alpha / rank) B A x. Unlike peft's layer, it supports the per-head modes of cross-attention."""

    weight_schema = Schema(("layer", "base_layer"), ("A", "lora_A"), ("B", "lora_B"))
    has_low_rank = True

    def __init__(self, base_layer: nn.Module, weight_shape: tuple[int, ...], method: "Lora", dropout_p: float) -> None:
        super().__init__()
        out_features, in_features = weight_shape
        self.base_layer, self.scaling, self.dropout_p = base_layer, method.alpha / method.rank, dropout_p
        self.lora_A = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(method.rank, in_features), a=math.sqrt(5)))
        self.lora_B = nn.Parameter(torch.zeros(out_features, method.rank))

    def forward(self, x: Tensor, mode: MatmulMode = "linear") -> Tensor:
        if mode == "linear":
            return apply_linears([self], x)
        if mode == "keys":  # the layer's input is never formed, so it has no dropout
            return self.base_layer(x, mode) + (x @ get_right_operand(self.lora_B, x, mode)) @ (
                self.lora_A * self.scaling
            )
        return self.base_layer(x, mode) + self._project_down(x) @ get_right_operand(self.lora_B, x, mode)

    def compute_terms(self, x: Tensor) -> LinearTerms:
        terms = self.base_layer.compute_terms(x)  # type: ignore[operator]
        return replace(terms, low_rank=(self._project_down(x), self.lora_B))

    def _project_down(self, x: Tensor) -> Tensor:
        projected = F.linear(apply_dropout(x, self.dropout_p, self.training), self.lora_A)
        return projected if self.scaling == 1 else projected * self.scaling


class LoraLayerFactory(BiasLayerFactory):
    def __init__(self, context: BuildContext, method: "Lora") -> None:
        super().__init__(context.weight_loader)
        self.method, self.dropout_p = method, context.dropout_p
        self.target_names = set(method.list_targets(context.backbone))

    def has_bias(self, name: str) -> bool:
        return self.method.bias == "all" or (self.method.bias == "lora_only" and name in self.target_names)

    def create_base_linear(self, name: str) -> nn.Module:
        layer = super().create_base_linear(name)
        if name in self.target_names:
            return LoraLayer(layer, self.get_weight_shape(name), self.method, self.dropout_p)
        return layer


@dataclass(frozen=True)
class Lora(Method):
    learning_rates = LearningRates(paper=3e-4, known_labels=3e-4, new_labels=3e-3, other_backbones=5e-4)
    predicts_in_float = True
    paper_options = MappingProxyType({"bias": "all"})
    implied_options = MappingProxyType({"bias": "all", "target_modules": ()})

    rank: PositiveInt = 32
    alpha: NonNegativeFloat = 32.0
    target_modules: tuple[str, ...] = ()  # suffixes of layers' names, or all-linear; by default the queries and values
    bias: Literal["none", "all", "lora_only"] = "none"

    def list_targets(self, backbone: Backbone) -> list[str]:
        if not self.target_modules:
            return list(filter(backbone.is_lora_target, backbone.linear_names))
        return [name for name in backbone.linear_names if any(_matches(name, each) for each in self.target_modules)]

    def resolve_options(self, backbone: Backbone) -> Self:
        for pattern in self.target_modules:
            if not any(_matches(name, pattern) for name in backbone.linear_names):
                names = [*_list_last_parts(backbone.linear_names), ALL_LINEAR]
                raise UserError(f"--set target_modules: {create_unknown_name_error('layer', pattern, names)}")
        targets = self.list_targets(backbone)
        # The first spelling of these layers.
        spellings = ((), (ALL_LINEAR,), _list_last_parts(targets), tuple(sorted(set(self.target_modules))))
        candidates = (replace(self, target_modules=spelling) for spelling in spellings)
        return next(method for method in candidates if method.list_targets(backbone) == targets)

    def describe_options(self, backbone: Backbone) -> dict[str, Any]:
        patterns = self.target_modules or _list_last_parts(self.list_targets(backbone))
        return super().describe_options(backbone) | {"target_modules": patterns}

    def build(self, context: BuildContext) -> Network:
        factory = LoraLayerFactory(context, self)
        return BiasNetwork(context, factory) if self.bias == "all" else PeftNetwork(context, factory)


def _matches(layer_name: str, pattern: str) -> bool:
    return pattern == ALL_LINEAR or f".{layer_name}".endswith(f".{pattern}")


def _list_last_parts(layer_names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({name.rpartition(".")[2] for name in layer_names}))
