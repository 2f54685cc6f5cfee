"""A network's trainable tensors as views of one buffer, so that DeepSpeed handles one parameter in a step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dist_glue.data.batch_shapes import round_up
from dist_glue.runtime.hardware import MAX_SMALL_TENSOR_SIZE

ALIGNMENT = 8  # elements; cuBLAS uses slower kernels on unaligned operands


class FlatParameters(nn.Module):
    """The module that DeepSpeed trains. The network computes on `weights`, and accumulates into `gradients`."""

    def __init__(self, trainable: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        self.shapes = {key: tensor.shape for key, tensor in trainable.items()}
        self.sizes = [round_up(shape.numel(), ALIGNMENT) for shape in self.shapes.values()]
        self.weights = self.flatten(trainable, device)
        self.parameter = nn.Parameter(self.weights)
        self.gradients = torch.zeros_like(self.weights)
        self._small_tensors: list[tuple[Tensor, Tensor]] = []  # each view of `weights`, with that of `gradients`

    @torch.no_grad()
    def flatten(self, tensors: Mapping[str, Tensor], device: torch.device) -> Tensor:
        flat = torch.zeros(sum(self.sizes), device=device)
        for key, view in self.unflatten(flat).items():
            view.copy_(tensors[key])
        return flat

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self.shapes.items(), flat.split(self.sizes), strict=True)
        return {key: part[: shape.numel()].view(shape) for (key, shape), part in parts}

    def bind(self, network: nn.Module, trainable: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        """Replace the network's trainable parameters by plain views, which ZeRO ignores. Return the views."""
        if self.parameter.numel():  # stages 1 and 2 have moved it, and stage 3 has partitioned it
            self.weights = self.parameter.data
        views = {key: view.data.requires_grad_() for key, view in self.unflatten(self.weights).items()}
        view_by_id = {id(parameter): views[key] for key, parameter in trainable.items()}
        for module in network.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if id(parameter) in view_by_id:
                    delattr(module, name)
                    setattr(module, name, view_by_id[id(parameter)])
        for view, gradient in zip(views.values(), self.unflatten(self.gradients).values(), strict=True):
            if view.numel() > MAX_SMALL_TENSOR_SIZE:
                view.grad = gradient  # autograd adds in place, so no second copy of the gradients accumulates
            else:
                self._small_tensors.append((view, gradient))
        return views

    def accumulate_gradients(self, loss: Tensor) -> None:
        """Run the backward pass. Small gradients are added together, in a few kernels."""
        try:
            loss.backward()
            pairs = [(total, view.grad.contiguous()) for view, total in self._small_tensors if view.grad is not None]
            if pairs:
                torch._foreach_add_(*zip(*pairs, strict=True))
        finally:
            for view, _ in self._small_tensors:
                view.grad = None

    def forward(self) -> Tensor:
        """Return a surrogate loss, whose gradient with respect to `parameter` is `gradients`."""
        return _AttachGradient.apply(self.parameter, self.gradients)

    @torch.no_grad()
    def finish_step(self) -> None:
        self.gradients.zero_()
        if self.parameter.data_ptr() != self.weights.data_ptr():  # stage 3 gathers into new memory after each step
            self.parameter.data = self.weights.copy_(self.parameter)


class _AttachGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, gradients: Tensor) -> Tensor:
        ctx.gradients = gradients
        return gradients.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # The incoming gradient is 1, as the configuration allows no loss scaling. Autograd adopts an alias uncopied.
        return ctx.gradients.detach(), None
