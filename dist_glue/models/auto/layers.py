"""Gives a skeleton's modules their weights, and replaces its linear layers by the factory's."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dist_glue.models.factory import LayerFactory
from dist_glue.models.kernels import apply_dropout
from dist_glue.models.layers import MatrixLayer
from dist_glue.models.linear import LinearTerms, apply_linears, is_fusable
from dist_glue.models.weight_formats import FP32_FORMAT
from dist_glue.models.weight_provider import DeferredWeight
from dist_glue.utils.schema import Schema


class AffineLayer(nn.Module):
    """A factory's linear layer, with the pretrained bias."""

    weight_schema = Schema("linear", "bias")

    def __init__(self, name: str, linear: nn.Module, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.tensor_name, self.linear, self.bias = name, linear, bias

    @property
    def weight(self) -> Tensor:
        """Some models read its dtype."""
        matrix = next(module for module in self.modules() if isinstance(module, MatrixLayer))
        return matrix.weight_format.dequantize(matrix.stored_weight).float()

    def forward(self, x: Tensor) -> Tensor:
        if is_fusable(self):
            return apply_linears([self], x)
        output = self.linear(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def compute_terms(self, x: Tensor) -> LinearTerms:
        terms: LinearTerms = self.linear.compute_terms(x)  # type: ignore[operator]
        if self.bias is None:
            return terms
        return replace(terms, bias=self.bias if terms.bias is None else terms.bias + self.bias)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p, self.training)


def _defer_parameter(module: nn.Module, attribute: str, weight: DeferredWeight) -> None:
    """For a weight that no linear layer owns, such as stacked experts. It becomes a property."""
    delattr(module, attribute)
    members = {attribute: property(lambda _: weight.load_weight().values)}
    module.__class__ = type(type(module).__name__, (type(module),), members)


def _defer_embedding(module: Any, weight: DeferredWeight) -> None:
    """For a subclass of `nn.Embedding`. Each call gets a table of the rows that it uses."""

    def select_rows(module: Any, arguments: tuple[Tensor]) -> Tensor:
        rows, positions = weight.select_rows(arguments[0])
        module.weight = rows.values
        return positions

    del module.weight
    module.padding_idx = None  # an index into the whole table, which affects only the gradient
    module.register_forward_pre_hook(select_rows)


def load_module(module: nn.Module, name: str, factory: LayerFactory, linear_names: Collection[str]) -> nn.Module:
    """Return `module`, whose name in the model is `name`, or its replacement. Other tensors than matrices are fp32."""
    weights = factory.weight_loader.weights

    def get_full_name(attribute: str) -> str:
        return f"{name}.{attribute}".removeprefix(".")

    def get_tensor_name(attribute: str) -> str:
        return get_full_name(attribute).removesuffix(".weight")

    def load_tensor(attribute: str) -> Tensor:
        return weights.load_tensor(get_tensor_name(attribute)).clone()

    if name in linear_names:
        bias = None if module.bias is None else nn.Parameter(load_tensor("bias"), factory.trains_matrices)
        return AffineLayer(name, factory.create_linear(name), bias)
    if name == factory.backbone.embedding_name and type(module) is nn.Embedding:
        return factory.create_embedding(name)
    if type(module) is nn.Dropout:
        return Dropout(module.p)
    module.tensor_name = name  # type: ignore[assignment]
    parameters = dict(module.named_parameters(recurse=False))
    is_norm = all(parameter.dim() == 1 for parameter in parameters.values())
    fp32_loader = replace(factory.weight_loader, weight_format=FP32_FORMAT)
    for attribute, parameter in parameters.items():
        trainable = factory.trains_norms if is_norm else factory.trains_matrices
        is_frozen_matrix = parameter.dim() > 1 and not trainable
        if not (
            is_frozen_matrix and (weight := factory.provider.defer_weight(fp32_loader, get_tensor_name(attribute)))
        ):
            setattr(module, attribute, nn.Parameter(load_tensor(attribute), trainable))
        elif name == factory.backbone.embedding_name:
            _defer_embedding(module, weight)
        else:
            _defer_parameter(module, attribute, weight)
    for attribute, _ in list(module.named_buffers(recurse=False)):
        if get_full_name(attribute) in weights.tensor_shapes:
            setattr(module, attribute, load_tensor(attribute))
    for attribute, child in list(module.named_children()):
        setattr(module, attribute, load_module(child, get_full_name(attribute), factory, linear_names))
    return module
