"""A ReLU feed-forward layer that skips its zero activations, which are about 97% of a pretrained T5's.

Only the input projection's forward pass is a dense matmul. The others gather rows of a weight for each token.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_glue.models.layers import MatrixLayer, cast_to_compute_dtype
from dist_glue.models.linear import LinearTerms, OutputTransform, is_fusable, order_gradients

MAX_DENSITY = 0.25  # above it, as in an untrained model, a dense matmul is faster
TRACED_DENSITY = 0.05  # assumed for tensors without data
MAX_NUMPY_THREAD_COUNT = 2  # numpy's search is twice as fast as torch's, but runs on one thread


@dataclass(frozen=True)
class SparsePattern:
    """The positions of a matrix's nonzero entries, in CSR order."""

    columns: Tensor
    row_offsets: Tensor
    column_count: int

    @classmethod
    def from_positions(cls, positions: Tensor, shape: torch.Size) -> "SparsePattern":
        """`positions` are ascending indices into the flattened matrix."""
        row_offsets = torch.searchsorted(positions, torch.arange(shape[0] + 1) * shape[1], out_int32=True)
        return cls((positions % shape[1]).int(), row_offsets, shape[1])

    @cached_property
    def rows(self) -> Tensor:
        return torch.repeat_interleave(self.row_offsets.diff(), output_size=len(self.columns))

    def multiply(self, values: Tensor, table: Tensor) -> Tensor:
        """Return `matrix @ table`."""
        return _sum_weighted_rows(table, self.columns, self.row_offsets, values)

    def multiply_transposed(self, values: Tensor, table: Tensor) -> Tensor:
        """Return `matrix.T @ table`."""
        columns, order = self.columns.sort(stable=True)
        offsets = torch.searchsorted(columns, torch.arange(self.column_count + 1, dtype=torch.int32), out_int32=True)
        return _sum_weighted_rows(table.contiguous(), self.rows[order], offsets, values[order])

    def sample_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the entries of `left @ right.T` at these positions."""
        indices = (self.columns, self.row_offsets[:-1], self.rows)
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(left, right, *indices, 0)


def _sum_weighted_rows(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    weights = weights.to(table.dtype)
    return F.embedding_bag(
        indices, table.detach(), offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _find_positive_entries(x: Tensor) -> Tensor | None:
    """Return their flat indices, or None above MAX_DENSITY. A NaN counts as one, so that it reaches the loss."""
    if type(x) is not Tensor:
        return x.new_empty(int(TRACED_DENSITY * x.numel()), dtype=torch.long)
    if x.dtype != torch.float32 or torch.get_num_threads() > MAX_NUMPY_THREAD_COUNT:
        mask = x.le(0).logical_not_().flatten()
        return mask.nonzero()[:, 0] if mask.count_nonzero() <= MAX_DENSITY * len(mask) else None
    is_inactive = x.numpy() <= 0
    is_active = np.logical_not(is_inactive, out=is_inactive)
    is_sparse = np.count_nonzero(is_active) <= MAX_DENSITY * is_active.size
    return torch.from_numpy(np.flatnonzero(is_active)) if is_sparse else None


def apply_sparse_feed_forward(
    input_layer: nn.Module, output_layer: nn.Module, x: Tensor, projected: Tensor, dropout_p: float
) -> Tensor | None:
    """Return `output_layer(dropout(relu(projected)))`, where `projected` is `input_layer(x)`.

    Return None if a method has changed either layer by more than a bias, or if too many activations are positive.
    """
    if isinstance(output_layer, OutputTransform):
        output = apply_sparse_feed_forward(input_layer, output_layer.base_layer, x, projected, dropout_p)
        return None if output is None else output_layer.transform_output(output)
    layers = (input_layer, output_layer)
    if not all(map(is_fusable, layers)) or any(
        getattr(module, "has_low_rank", False) for layer in layers for module in layer.modules()
    ):
        return None
    inputs, projected = cast_to_compute_dtype(x).flatten(0, -2), projected.detach().flatten(0, -2)
    if (positions := _find_positive_entries(projected)) is None:
        return None
    if dropout_p and type(positions) is Tensor:
        positions = positions[torch.rand(len(positions)) >= dropout_p]
    values, scale = projected.flatten().index_select(0, positions), 1 / (1 - dropout_p)
    terms: list[LinearTerms] = [layer.compute_terms(inputs) for layer in layers]  # type: ignore[operator]
    matrices, pattern = [term.matrix for term in terms], SparsePattern.from_positions(positions, projected.shape)
    parameters = order_gradients([*(matrix.weight for matrix in matrices), *(term.bias for term in terms)])
    output = _SparseFeedForward.apply(inputs, *parameters, matrices, pattern, values * scale, scale)
    return output.unflatten(0, x.shape[:-1])


def _create_table(matrix: MatrixLayer, dtype: torch.dtype, is_transposed: bool) -> Tensor:
    weight = matrix.weight_format.dequantize(matrix.stored_weight)
    return (weight.T if is_transposed else weight).contiguous().to(dtype)


class _SparseFeedForward(torch.autograd.Function):
    """`pattern` is small, so it is kept outside of autograd, and checkpointing doesn't recompute this layer."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        input_weight: Tensor,
        output_weight: Tensor,
        input_bias: Tensor | None,
        output_bias: Tensor | None,
        matrices: list[MatrixLayer],
        pattern: SparsePattern,
        values: Tensor,
        dropout_scale: float,
    ) -> Tensor:
        ctx.matrices, ctx.pattern, ctx.dropout_scale = matrices, pattern, dropout_scale
        ctx.table_dtype = matrices[0].weight_format.gather_dtype or x.dtype
        if input_weight.requires_grad or output_weight.requires_grad:
            ctx.save_for_backward(x, values)
        output = pattern.multiply(values, _create_table(matrices[1], ctx.table_dtype, is_transposed=True)).to(x.dtype)
        return output if output_bias is None else output.add_(output_bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (input_matrix, output_matrix), pattern, needs_gradient = ctx.matrices, ctx.pattern, ctx.needs_input_grad
        gradients: list[Tensor | None] = [None] * len(needs_gradient)
        output_table = _create_table(output_matrix, torch.float32, is_transposed=True)
        grad_values = pattern.sample_product(grad_output.float().contiguous(), output_table).mul_(ctx.dropout_scale)
        del output_table
        if needs_gradient[0]:
            input_table = _create_table(input_matrix, ctx.table_dtype, is_transposed=False)
            gradients[0] = pattern.multiply(grad_values, input_table).to(grad_output.dtype)
        if needs_gradient[1] or needs_gradient[2]:
            x, values = ctx.saved_tensors
            gradients[1] = pattern.multiply_transposed(grad_values, x)
            gradients[2] = pattern.multiply_transposed(values, grad_output).T.contiguous()
        if needs_gradient[3]:
            gradients[3] = grad_values.new_zeros(pattern.column_count).index_add_(0, pattern.columns, grad_values)
        if needs_gradient[4]:
            gradients[4] = grad_output.sum(0)
        return tuple(gradients)
