"""Embeddings and norms. Weights stay in their storage format, and are upcast only while they are used."""

from typing import Any

import torch
from torch import Tensor, nn

from dist_glue.models.kernels import compute_rms_norm
from dist_glue.models.weight_formats import StoredWeight, WeightFormat
from dist_glue.models.weight_provider import DeferredWeight
from dist_glue.utils.schema import Schema


def enable_autocast(compute_dtype: torch.dtype, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=compute_dtype == torch.bfloat16)


def cast_to_compute_dtype(x: Tensor) -> Tensor:
    """Cast `x` to the autocast dtype, or to fp32 if autocast is disabled."""
    device_type = x.device.type
    return x.to(torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32)


class MatrixLayer(nn.Module):
    weight_schema = Schema("weight")

    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(
        self, name: str, stored: StoredWeight | DeferredWeight, weight_format: WeightFormat, trainable: bool = False
    ) -> None:
        super().__init__()
        self.tensor_name, self.weight_format = name, weight_format
        self.deferred_weight = None if isinstance(stored, StoredWeight) else stored
        if not isinstance(stored, StoredWeight):
            self.row_count = stored.shape[0]
            return
        self.row_count = len(stored.values)  # ZeRO-3 changes the parameter's shape
        self.weight = nn.Parameter(stored.values, requires_grad=trainable)
        self.register_buffer("scale", stored.scale)
        self.register_buffer("zero_point", stored.zero_point)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and self.deferred_weight:
            return self.stored_weight.values
        return super().__getattr__(name)

    @property
    def stored_weight(self) -> StoredWeight:
        if self.deferred_weight:
            return self.deferred_weight.load_weight()
        return StoredWeight(self.weight, self.scale, self.zero_point)


class Embedding(MatrixLayer):
    def forward(self, input_ids: Tensor) -> Tensor:
        if self.deferred_weight:
            return self.weight_format.lookup_rows(*self.deferred_weight.select_rows(input_ids))
        return self.weight_format.lookup_rows(self.stored_weight, input_ids)


class RMSNorm(nn.Module):
    weight_schema = Schema("weight")

    def __init__(self, name: str, weight: Tensor, epsilon: float, trainable: bool = False) -> None:
        super().__init__()
        self.tensor_name, self.epsilon = name, epsilon
        self.weight = nn.Parameter(weight, requires_grad=trainable)

    def forward(self, x: Tensor) -> Tensor:
        return compute_rms_norm(x.float(), self.weight, self.epsilon)
