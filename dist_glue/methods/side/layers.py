"""The layers that side networks share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dist_glue.features.taps import FEATURE_DTYPE, Features
from dist_glue.methods.base import BuildContext
from dist_glue.methods.initialization import PAPER_INIT_STD, create_output_linear
from dist_glue.models.factory import LayerFactory, replicate_frozen_parameters
from dist_glue.models.layers import cast_to_compute_dtype
from dist_glue.utils.schema import Schema


class TapLinear(nn.Module):
    """One linear layer for each tap, in one matmul: [taps, n, in_features] to [taps, n, out_features]."""

    weight_schema = Schema("weight", "bias")

    def __init__(self, tap_count: int, in_features: int, out_features: int, paper_init: bool) -> None:
        super().__init__()
        std = PAPER_INIT_STD if paper_init else in_features**-0.5
        self.weight = nn.Parameter(torch.randn(tap_count, in_features, out_features) * std)
        self.bias = nn.Parameter(torch.zeros(tap_count, 1, out_features))

    def forward(self, x: Tensor, input_scale: Tensor | None = None) -> Tensor:
        """`input_scale` has a factor for each input vector. It is applied to the output, which is much smaller."""
        weight = cast_to_compute_dtype(self.weight)
        output = _UpcastMatmul.apply(x, weight) if _upcasts_by_tap(x) else torch.bmm(x.to(weight.dtype), weight)
        bias = self.bias.to(output.dtype)
        return output.add_(bias) if input_scale is None else torch.addcmul(bias, output, input_scale.to(output.dtype))


def _upcasts_by_tap(x: Tensor) -> bool:
    """One tap in fp32 fits a CPU's cache, and all of them don't."""
    is_upcast = x.dtype == FEATURE_DTYPE and not torch.is_autocast_enabled(x.device.type)
    return is_upcast and x.device.type == "cpu" and not torch.compiler.is_exporting()


class _UpcastMatmul(torch.autograd.Function):
    """`bmm(x.float(), weight)`, without an fp32 copy of all of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.stack([tap.float() @ tap_weight for tap, tap_weight in zip(x, weight, strict=True)])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), grad_input, grad_weight = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            grad_input = grad_output @ weight.mT
        if ctx.needs_input_grad[1]:
            grad_weight = torch.stack([tap.float().T @ grad for tap, grad in zip(x, grad_output, strict=True)])
        return grad_input, grad_weight


def compute_rms(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(cast_to_compute_dtype(x), dim=-1, keepdim=True)
    return norm.float() * x.shape[-1] ** -0.5 + 1e-6


def compute_tap_rms(x: Tensor) -> Tensor:
    return torch.stack([compute_rms(tap) for tap in x]) if _upcasts_by_tap(x) else compute_rms(x)


def copy_final_norm(context: BuildContext, stack_name: str, trainable: bool) -> nn.Module:
    factory = LayerFactory(context.weight_loader)
    factory.trains_norms = trainable
    return replicate_frozen_parameters(context.backbone.build_final_norm(factory, stack_name))


class SideOutput(nn.Module):
    """Projects the side network's last stack to the backbone's hidden size, for the head."""

    weight_schema = Schema("up", "norm")

    def __init__(
        self, context: BuildContext, side_hidden_size: int, trains_norm: bool = False, requires_norm: bool = False
    ) -> None:
        """Without `requires_norm`, only an output that is added to the last tap has a norm."""
        super().__init__()
        self.backbone, self.stack_name = context.backbone, context.backbone.stacks[-1].name
        self.adds_last_tap = not context.paper_init
        self.up = create_output_linear(side_hidden_size, self.backbone.hidden_size, context.paper_init)
        has_norm = requires_norm or self.adds_last_tap
        self.norm = copy_final_norm(context, self.stack_name, trains_norm) if has_norm else None

    def forward(self, side_states: Tensor, features: Features) -> Tensor:
        output = self.up(side_states)
        if self.adds_last_tap:
            last_tap = features.hidden_states[self.stack_name][-1]
            output = last_tap + output * compute_rms(last_tap)
        if self.norm is not None:
            output = self.norm(output)
        return self.backbone.pool(output, features.layout)


# Builds a feed-forward layer for each tap, from `tap_count`, `hidden_size` and `paper_init`.
ExpertFactory = Callable[[int, int, bool], nn.Module]
# Builds a mixture of such experts, from the context, the expert factory, `tap_count` and `hidden_size`.
MixtureFactory = Callable[[BuildContext, ExpertFactory, int, int], nn.Module]


class SingleExpert(nn.Module):
    weight_schema = Schema("expert")

    def __init__(self, context: BuildContext, create_expert: ExpertFactory, tap_count: int, hidden_size: int) -> None:
        super().__init__()
        self.expert = create_expert(tap_count, hidden_size, context.paper_init)

    def forward(self, x: Tensor, features: Features, stack_name: str) -> Tensor:
        return self.expert(x)
