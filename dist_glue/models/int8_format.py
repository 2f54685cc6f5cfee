"""Linear layers whose matmuls run in int8, in both passes.

Weights have a scale for each row, and activations one for each token, so a row's batch doesn't set its precision. Both
are first rotated by a block-diagonal Hadamard matrix. That keeps their product, and spreads an outlier over its block.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from dist_glue.data.packing import concatenate
from dist_glue.models.weight_formats import MatmulMode, StoredWeight, WeightFormat

MAX_BLOCK_SIZE = 64
# Without VNNI, pairs of products are summed in 16 bits, which saturates unless one operand has only 7 bits.
MAX_WEIGHT_CODE = 63
MAX_ACTIVATION_CODE, ACTIVATION_ZERO_POINT = 127, 128  # uint8, as oneDNN's kernel for int8 input is very slow
MIN_SCALE = 1e-30
_HAS_AVX2 = bool(torch.cpu.get_capabilities().get("avx2"))


def _create_hadamard_matrix(size: int) -> Tensor:
    """It is symmetric and orthonormal, so it is its own inverse."""
    rows = [[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(rows) / math.sqrt(size)


_HADAMARD_MATRICES = {2**power: _create_hadamard_matrix(2**power) for power in range(MAX_BLOCK_SIZE.bit_length())}


def rotate_features(x: Tensor) -> Tensor:
    """In fp32, whatever the autocast dtype."""
    block_size = math.gcd(x.shape[-1], MAX_BLOCK_SIZE)
    with torch.autocast(x.device.type, enabled=False) if torch.is_autocast_enabled(x.device.type) else nullcontext():
        return (x.float().reshape(-1, block_size) @ _HADAMARD_MATRICES[block_size].to(x.device)).view(x.shape)


def has_int8_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and _HAS_AVX2


def _compute_row_scales(x: Tensor, max_code: int) -> Tensor:
    return torch.maximum(x.amax(-1, keepdim=True), x.amin(-1, keepdim=True).neg_()).clamp_min_(MIN_SCALE).div_(max_code)


class Int8Format(WeightFormat):
    """With `keeps_packed`, it keeps a second copy of each weight in the kernel's layout. That speeds up a few rows."""

    name = "rotated-int8"
    is_quantized = True
    gather_dtype = torch.bfloat16

    def __init__(self, keeps_packed: bool = False) -> None:
        self._packed_weights = WeakTensorKeyDictionary() if keeps_packed else None

    def allocate(self, shape: Sequence[int], **tensor_options: Any) -> StoredWeight:
        codes = torch.empty(shape, dtype=torch.int8, **tensor_options)
        return StoredWeight(codes, torch.empty((shape[0], 1), **tensor_options))

    def encode_into(self, weight: Tensor, output: StoredWeight) -> None:
        assert output.scale is not None
        rotated = rotate_features(weight)
        output.scale.copy_(_compute_row_scales(rotated, MAX_WEIGHT_CODE))
        output.values.copy_(rotated.div_(output.scale).round_())

    def dequantize(self, stored: StoredWeight) -> Tensor:
        return rotate_features(stored.values.float().mul_(stored.parts[1]))

    def count_bytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) + shape[0] * torch.float32.itemsize

    def matmul(self, x: Tensor, weights: Sequence[StoredWeight], mode: MatmulMode, bias: Tensor | None) -> Tensor:
        assert mode == "linear"
        output = self._multiply_codes(rotate_features(x), weights, is_transposed=False)
        return (output if bias is None else output.add_(bias)).to(x.dtype)

    def matmul_transposed(self, grad_output: Tensor, weights: Sequence[StoredWeight], mode: MatmulMode) -> Tensor:
        scaled = grad_output.float() * _concatenate_scales(weights)
        return rotate_features(self._multiply_codes(scaled, weights, is_transposed=True)).to(grad_output.dtype)

    def _multiply_codes(self, x: Tensor, weights: Sequence[StoredWeight], is_transposed: bool) -> Tensor:
        """Quantize the fp32 `x`, and multiply it by the weights' transpose or, unscaled, by their codes."""
        token_scales = _compute_row_scales(x, MAX_ACTIVATION_CODE)
        # The cast truncates, so adding a half rounds. Through int16 it is vectorized.
        codes = x.div_(token_scales).add_(ACTIVATION_ZERO_POINT + 0.5).to(torch.int16).to(torch.uint8)
        # A subclass is a tensor that is being traced.
        if not (type(x) is Tensor and has_int8_kernels(x.device)):
            matrix, scales = _gather_operands(weights, is_transposed)
            with torch.autocast(x.device.type, enabled=False):
                output = (codes.float() - ACTIVATION_ZERO_POINT) @ matrix.float().T
            return output.mul_(scales).mul_(token_scales)
        operands = self._pack_weights(weights, is_transposed)
        output = torch.ops.onednn.qlinear_pointwise.default(
            codes, 1.0, ACTIVATION_ZERO_POINT, *operands, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return output.mul_(token_scales)

    def _pack_weights(self, weights: Sequence[StoredWeight], is_transposed: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the codes in the kernel's layout, their scales and their zero points."""
        cache = {} if is_transposed or self._packed_weights is None else self._packed_weights
        packed_by_count = cache.setdefault(weights[0].values, {})  # a weight may be used alone, or fused with others
        if len(weights) not in packed_by_count:
            codes, scales = _gather_operands(weights, is_transposed)
            packed = torch.ops.onednn.qlinear_prepack(codes.contiguous(), None)  # it ignores strides
            packed_by_count[len(weights)] = packed, scales, torch.zeros(len(scales), dtype=torch.long)
        return packed_by_count[len(weights)]


def _gather_operands(weights: Sequence[StoredWeight], is_transposed: bool) -> tuple[Tensor, Tensor]:
    """Return a row of codes and a scale for each output."""
    codes = concatenate([weight.values for weight in weights])
    return (
        (codes.T, torch.ones(codes.shape[1], device=codes.device))
        if is_transposed
        else (codes, _concatenate_scales(weights))
    )


def _concatenate_scales(weights: Sequence[StoredWeight]) -> Tensor:
    return torch.cat([weight.parts[1] for weight in weights])[:, 0]
