"""How frozen matrices are stored and multiplied. No other module depends on the number of bits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# How a weight W multiplies its input. The last two let cross-attention skip projecting the attended tokens: "keys" maps
# [heads, n, head_dim] through each head's rows of W, and "values" maps [heads, n, hidden_size] through their transpose.
MatmulMode = Literal["linear", "keys", "values"]


class StoredWeight(NamedTuple):
    values: Tensor  # [rows, columns]
    scale: Tensor | None = None  # [rows, 1], if quantized
    zero_point: Tensor | None = None  # [rows, 1], if quantized

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in self if part is not None]

    def select_rows(self, rows: Tensor | slice) -> "StoredWeight":
        return StoredWeight(*(part[rows] for part in self.parts))

    def to(self, device: torch.device) -> "StoredWeight":
        return StoredWeight(*(part.to(device, non_blocking=True) for part in self.parts))


def get_right_operand(weight: Tensor, x: Tensor, mode: MatmulMode) -> Tensor:
    """Return the view of `weight` for `x @ view`."""
    if mode == "linear":
        return weight.T
    weight_by_head = weight.unflatten(0, (len(x), -1))
    return weight_by_head if mode == "keys" else weight_by_head.mT


class WeightFormat(ABC):
    name: str  # part of the feature cache's keys
    is_quantized = False
    gather_dtype: torch.dtype | None = None  # of sparse matmuls after this layer; by default the compute dtype

    @abstractmethod
    def allocate(self, shape: Sequence[int], **tensor_options: Any) -> StoredWeight:
        """`tensor_options` are `torch.empty`'s."""

    @abstractmethod
    def encode_into(self, weight: Tensor, output: StoredWeight) -> None:
        """`weight` has any float dtype. Each of its rows is encoded independently."""

    @abstractmethod
    def dequantize(self, stored: StoredWeight) -> Tensor:
        """Return float values, in a dtype that holds them exactly."""

    @abstractmethod
    def count_bytes(self, shape: Sequence[int]) -> int: ...

    def encode(self, weight: Tensor) -> StoredWeight:
        """Return a copy of the matrix `weight` in this format."""
        self.encode_into(weight, stored := self.allocate(weight.shape, device=weight.device))
        return stored

    def compute_step_size(self, weight: Tensor) -> Tensor:
        """Return the distance between adjacent quantized values, [rows, 1]."""
        raise NotImplementedError(f"{self.name} is not a quantized format")

    def lookup_rows(self, stored: StoredWeight, indices: Tensor) -> Tensor:
        scale, zero_point = (None if part is None else part[indices] for part in stored[1:])
        return self.dequantize(StoredWeight(F.embedding(indices, stored.values), scale, zero_point)).float()

    def fake_quantize(self, weight: Tensor) -> Tensor:
        """Return `weight` with this format's quantization error, if it has any."""
        return self.dequantize(self.encode(weight)) if self.is_quantized else weight

    def matmul(self, x: Tensor, weights: Sequence[StoredWeight], mode: MatmulMode, bias: Tensor | None) -> Tensor:
        """Apply the concatenated rows of `weights` to `x`, in its dtype."""
        weight = self._concatenate(weights, x)
        return x @ get_right_operand(weight, x, mode) if bias is None else F.linear(x, weight, bias.to(x.dtype))

    def matmul_transposed(self, grad_output: Tensor, weights: Sequence[StoredWeight], mode: MatmulMode) -> Tensor:
        """Return the gradient of `matmul` with respect to `x`."""
        return grad_output @ get_right_operand(self._concatenate(weights, grad_output), grad_output, mode).mT

    def _concatenate(self, weights: Sequence[StoredWeight], like: Tensor) -> Tensor:
        matrices = [self.dequantize(weight) for weight in weights]
        if len(matrices) == 1:
            return matrices[0].to(like.dtype)
        # `out` casts while it concatenates.
        return torch.cat(matrices, out=like.new_empty(sum(map(len, matrices)), matrices[0].shape[1]))


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    name: str
    dtype: torch.dtype
    is_column_major: bool = False

    def allocate(self, shape: Sequence[int], **tensor_options: Any) -> StoredWeight:
        if self.is_column_major:
            return StoredWeight(torch.empty(shape[::-1], dtype=self.dtype, **tensor_options).T)
        return StoredWeight(torch.empty(shape, dtype=self.dtype, **tensor_options))

    def encode_into(self, weight: Tensor, output: StoredWeight) -> None:
        output.values.copy_(weight)

    def dequantize(self, stored: StoredWeight) -> Tensor:
        return stored.values

    def count_bytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * self.dtype.itemsize


class Uint8Format(WeightFormat):
    """Asymmetric quantization, with one fp32 scale and zero point for each row."""

    name = "uint8"
    is_quantized = True
    MAX_CODE = 255

    def compute_step_size(self, weight: Tensor) -> Tensor:
        return (weight.amax(1, keepdim=True) - weight.amin(1, keepdim=True)) / self.MAX_CODE

    def allocate(self, shape: Sequence[int], **tensor_options: Any) -> StoredWeight:
        scale, zero_point = (torch.empty((shape[0], 1), **tensor_options) for _ in range(2))
        return StoredWeight(torch.empty(shape, dtype=torch.uint8, **tensor_options), scale, zero_point)

    def encode_into(self, weight: Tensor, output: StoredWeight) -> None:
        weight = weight.float()
        minimum, maximum = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True)
        # A constant row has no range; a step as large as its value keeps it exact.
        scale = torch.where(maximum > minimum, (maximum - minimum) / self.MAX_CODE, maximum.abs().clamp_min(1e-30))
        zero_point = (self.MAX_CODE - maximum / scale).round()
        codes = (weight / scale).round_().add_(zero_point).clamp_(0, self.MAX_CODE)
        for target, source in zip(output.parts, (codes, scale, zero_point), strict=True):
            target.copy_(source)

    def dequantize(self, stored: StoredWeight) -> Tensor:
        assert stored.scale is not None and stored.zero_point is not None
        return stored.values.float().sub_(stored.zero_point).mul_(stored.scale)

    def count_bytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) + shape[0] * 2 * torch.float32.itemsize


FP32_FORMAT, BF16_FORMAT = FloatFormat("fp32", torch.float32), FloatFormat("bf16", torch.bfloat16)
WEIGHT_FORMATS: dict[int, WeightFormat] = {8: Uint8Format(), 16: BF16_FORMAT, 32: FP32_FORMAT}  # by --backbone-bits
