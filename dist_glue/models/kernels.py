"""Operations that torch fuses on a GPU, and whose CPU kernels are two to three times slower than these."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is excluded: it builds a plan for each new shape, and may round the dropout probability. Flash takes no bias.
FUSED_ATTENTION_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def apply_dropout(x: Tensor, dropout_p: float, training: bool) -> Tensor:
    if not (training and dropout_p):
        return x
    if x.device.type != "cpu":
        return F.dropout(x, dropout_p)
    # Random number generation dominates the cost, so each 64-bit number masks four elements.
    random_bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    mask = random_bits.view(torch.int16)[: x.numel()].view(x.shape).ge_(round(dropout_p * 2**16) - 2**15)
    return _ApplyMask.apply(x, mask.to(torch.uint8), 1 / (1 - dropout_p))


class _ApplyMask(torch.autograd.Function):
    """Saves one byte for each element, where a product would save the mask as floats."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(mask)
        return mask.to(x.dtype).mul_(scale).mul_(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return ctx.saved_tensors[0].to(grad_output.dtype).mul_(ctx.scale).mul_(grad_output), None, None


def apply_relu(x: Tensor) -> Tensor:
    """Without gradients it overwrites `x`."""
    if not x.requires_grad:
        return x.relu_()
    return _Relu.apply(x) if x.device.type == "cpu" else x.relu()


class _Relu(torch.autograd.Function):
    """torch's backward kernel branches on each element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(output := x.relu())
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:  # type: ignore[override]
        return ctx.saved_tensors[0].sign().mul_(grad_output)


def compute_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if x.device.type != "cpu":
        return F.rms_norm(x, x.shape[-1:], weight, epsilon)
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
    normalized = x * (mean_square + epsilon).rsqrt()
    return normalized * weight if weight.requires_grad else normalized.mul_(weight)


def compute_matmul_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout_p: float) -> Tensor:
    """The attention scores are not scaled."""
    return apply_dropout((q @ k.contiguous().mT).add_(bias).softmax(-1), dropout_p, True) @ v


def compute_fused_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout_p: float) -> Tensor:
    with sdpa_kernel(FUSED_ATTENTION_BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p, scale=1.0)
