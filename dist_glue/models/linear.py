"""Linear layers on stored weights. Several layers with one input run as one matmul."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dist_glue.data.packing import concatenate
from dist_glue.models.layers import MatrixLayer, cast_to_compute_dtype
from dist_glue.models.weight_formats import MatmulMode


def get_gradient_factors(x: Tensor, grad_output: Tensor, mode: MatmulMode) -> tuple[Tensor, Tensor]:
    """Return [groups, n, features] tensors `a` and `b`. The weight's gradient is `(a.mT @ b).flatten(0, 1)`."""
    if mode == "linear":
        return grad_output.flatten(0, -2)[None], x.flatten(0, -2)[None]
    return (x, grad_output) if mode == "keys" else (grad_output, x)


@dataclass(frozen=True)
class LinearTerms:
    """A layer's output as `x Wᵀ + bias + left rightᵀ`."""

    matrix: MatrixLayer
    bias: Tensor | None = None
    low_rank: tuple[Tensor, Tensor] | None = None  # left [n, rank] and right [out_features, rank]


class Linear(MatrixLayer):
    def forward(self, x: Tensor, mode: MatmulMode = "linear") -> Tensor:
        return _LinearFunction.apply(cast_to_compute_dtype(x), None, [self], mode, self.weight)

    def compute_terms(self, x: Tensor) -> LinearTerms:
        return LinearTerms(self)


class OutputTransform(nn.Module):
    """Applies a function to a linear layer's output."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer

    def forward(self, x: Tensor) -> Tensor:
        return self.transform_output(self.base_layer(x))

    def transform_output(self, output: Tensor) -> Tensor:
        raise NotImplementedError


def is_fusable(layer: nn.Module) -> bool:
    """Whether `compute_terms` describes `layer` and all that it wraps. A subclass may have changed `forward`."""
    return all("compute_terms" in vars(type(module)) for module in layer.modules())


def apply_linears(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    """Return the outputs of `layers`, concatenated on the last dimension."""
    if not all(map(is_fusable, layers)):
        return torch.cat([layer(x) for layer in layers], -1)
    inputs = cast_to_compute_dtype(x).flatten(0, -2)
    terms: list[LinearTerms] = [layer.compute_terms(inputs) for layer in layers]  # type: ignore[operator]
    matrices, bias = [term.matrix for term in terms], None
    if any(term.bias is not None for term in terms):
        biases = [inputs.new_zeros(term.matrix.row_count) if term.bias is None else term.bias for term in terms]
        bias = concatenate(order_gradients(biases))
    weights = order_gradients([matrix.weight for matrix in matrices])
    output = _LinearFunction.apply(inputs, bias, matrices, "linear", *weights)
    start = 0
    for term in terms:
        columns = slice(start, start := start + term.matrix.row_count)
        if term.low_rank:
            output = _AddLowRank.apply(output, *map(cast_to_compute_dtype, term.low_rank), columns)
    return output.unflatten(0, x.shape[:-1]) if x.dim() > 2 else output


def order_gradients(tensors: list[Any]) -> list[Any]:
    """ZeRO needs gradients in one order on all ranks. Autograd fixes that of views, but not of one node's leaves."""
    if len(tensors) == 1:
        return tensors
    return [tensor.view_as(tensor) if tensor is not None and tensor.requires_grad else tensor for tensor in tensors]


class _LinearFunction(torch.autograd.Function):
    """Upcasts the weights again in the backward pass. Autograd would keep every upcast or gathered copy alive."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, matrices: list[MatrixLayer], mode: MatmulMode, *weights: Tensor
    ) -> Tensor:
        ctx.matrices, ctx.mode = matrices, mode
        if any(weight.requires_grad for weight in weights):
            ctx.save_for_backward(x)
        return matrices[0].weight_format.matmul(x, [matrix.stored_weight for matrix in matrices], mode, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        matrices: list[MatrixLayer] = ctx.matrices
        grad_input = grad_bias = None
        grad_weights: Sequence[Tensor | None] = [None] * len(matrices)
        if ctx.needs_input_grad[0]:
            weights = [matrix.stored_weight for matrix in matrices]
            grad_input = matrices[0].weight_format.matmul_transposed(grad_output, weights, ctx.mode)
        if ctx.needs_input_grad[1]:
            # A GPU casts within the reduction, but a CPU would first copy `grad_output`.
            grad_bias = grad_output.sum(0, dtype=torch.float32 if grad_output.is_cuda else None)
        if any(ctx.needs_input_grad[4:]):
            left, right = get_gradient_factors(ctx.saved_tensors[0], grad_output, ctx.mode)
            grad_weights = (left.mT @ right).flatten(0, 1).split([matrix.row_count for matrix in matrices])
        return grad_input, grad_bias, None, None, *grad_weights


class _AddLowRank(torch.autograd.Function):
    """`output[:, columns] += left rightᵀ`. Autograd's own in-place update of a slice would copy the gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, left: Tensor, right: Tensor, columns: slice) -> Tensor:
        ctx.columns = columns
        ctx.save_for_backward(left, right)
        ctx.mark_dirty(output)
        output[:, columns].addmm_(left, right.T)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (left, right), grad_columns = ctx.saved_tensors, grad_output[:, ctx.columns]
        return grad_output, grad_columns @ right, grad_columns.T @ left, None
