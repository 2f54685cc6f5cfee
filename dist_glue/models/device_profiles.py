"""The defaults that depend on the device type."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.batch_shapes import BatchShape, compute_exact_shape, compute_rounded_shape
from dist_glue.models import kernels

_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


@dataclass(frozen=True)
class DeviceProfile:
    max_tokens: int  # the default token budget of a micro-batch, where memory allows
    compute_shape: Callable[[np.ndarray, int], BatchShape]  # chooses the attention buckets
    attention: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]  # the kernel for packed tokens


# Above 2,048 tokens a CPU's matmuls get no faster, and activations exceed its cache.
CPU_PROFILE = DeviceProfile(2048, compute_exact_shape, kernels.compute_matmul_attention)
# 8,192 tokens hold 100 rows of most GLUE tasks, so the decoder's small kernels run once in a step.
GPU_PROFILE = DeviceProfile(8192, compute_rounded_shape, kernels.compute_fused_attention)


def has_slow_matmuls(device: torch.device) -> bool:
    """Whether sparse and int8 matmuls repay the passes that prepare them. Matrix units make dense ones too fast."""
    return device.type == "cpu" and not _HAS_AMX


def get_device_profile(device: torch.device) -> DeviceProfile:
    return GPU_PROFILE if device.type == "cuda" else CPU_PROFILE
