"""The empirical Fisher information of each weight, by which LST's paper recipe prunes the backbone."""

import math
import mmap
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dist_glue.data.packing import PackedBatch
from dist_glue.methods.base import AuxiliaryFit, BuildContext
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.models.factory import LayerFactory
from dist_glue.models.linear import get_gradient_factors
from dist_glue.models.weight_formats import MatmulMode

ROW_COUNT = 1024
MAX_TOKENS = 256  # a micro-batch that stays under the side network's own peak memory


class FisherScores:
    """Each weight's squared gradient, summed over this rank's examples.

    They are as large as the backbone in fp32, so they are in an unnamed file, and one matrix at a time is resident.
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]], sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        self.sum_over_ranks = sum_over_ranks
        sizes = [math.prod(shape) for shape in shapes.values()]
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, 4 * sum(sizes))  # so a full disk is an error here, and not a SIGBUS
            self._mapping = mmap.mmap(file.fileno(), 0)
        parts = torch.frombuffer(self._mapping, dtype=torch.float32).split(sizes)
        self.matrices = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def compute_row_scores(self, name: str, columns: Tensor | None) -> Tensor:
        """A collective."""
        matrix = self.matrices[name]
        row_scores = (matrix if columns is None else matrix[:, columns]).sum(1)
        self.release_pages()
        return self.sum_over_ranks(row_scores)

    def release_pages(self) -> None:
        """Move them from the resident set, which --device-gb limits, to the page cache. Their values are kept."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


def _add_squared_gradients(scores: Tensor, a: Tensor, b: Tensor, lengths: list[int]) -> None:
    """`a` and `b` are `get_gradient_factors`', for consecutive examples with `lengths` positions."""
    scores = scores.view(len(a), a.shape[-1], b.shape[-1])
    total = scores if a.device == scores.device else torch.zeros_like(scores, device=a.device)
    if max(lengths) == 1:  # each gradient is an outer product, and so is its square
        total.baddbmm_(a.square().mT, b.square())
    else:
        for example_a, example_b in zip(a.split(lengths, 1), b.split(lengths, 1), strict=True):
            gradient = example_a.mT @ example_b
            total.addcmul_(gradient, gradient)
    if total is not scores:
        scores += total.cpu()


class _FisherFunction(torch.autograd.Function):
    """The identity on `output`. Its backward pass adds the layer's squared gradients to `hook`'s scores."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, dummy_input: Tensor, x: Tensor, hook: "FisherHook", mode: MatmulMode
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.hook, ctx.mode = hook, mode
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ctx.hook.add_scores(*ctx.saved_tensors, grad_output.float(), ctx.mode)
        return grad_output, torch.zeros_like(ctx.hook.dummy_input), None, None, None


class FisherHook(nn.Module):
    def __init__(self, name: str, base_layer: nn.Module, factory: "FisherLayerFactory") -> None:
        super().__init__()
        self.base_layer, self.factory, self.scores = base_layer, factory, factory.scores.matrices[name]
        self.is_token_level = factory.backbone.get_stack_name(name) == factory.backbone.stacks[0].name
        self.dummy_input = nn.Parameter(torch.zeros(1))  # nothing else requires a gradient

    def forward(self, x: Tensor, mode: MatmulMode = "linear") -> Tensor:
        output = self.base_layer(x) if mode == "linear" else self.base_layer(x, mode)
        return _FisherFunction.apply(output, self.dummy_input, x, self, mode)

    def add_scores(self, x: Tensor, grad_output: Tensor, mode: MatmulMode) -> None:
        lengths = self.factory.lengths
        if x.is_floating_point():
            a, b = get_gradient_factors(x.float(), grad_output, mode)
            if not self.is_token_level:
                lengths = [a.shape[1] // len(lengths)] * len(lengths)
            token_count = sum(lengths)  # padding tokens follow
            _add_squared_gradients(self.scores, a[:, :token_count], b[:, :token_count], lengths)
            self.factory.scores.release_pages()
            return
        # The embedding's scores are summed over the vocabulary. Tokens after the examples' are the output prefix.
        for token_ids, rows in zip(*(part[: sum(lengths)].split(lengths) for part in (x, grad_output)), strict=True):
            is_same_token = (token_ids == token_ids[:, None]).float()
            self.scores[:, 0] += ((is_same_token @ rows) * rows).sum(0).cpu()


class FisherLayerFactory(LayerFactory):
    def __init__(self, context: BuildContext, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        super().__init__(context.weight_loader)
        shapes = {name: self.get_weight_shape(name) for name in self.backbone.linear_names}
        shapes[self.backbone.embedding_name] = (self.backbone.hidden_size, 1)
        self.scores = FisherScores(shapes, sum_over_ranks)
        self.lengths: list[int] = []  # of the current micro-batch's examples

    def create_linear(self, name: str) -> nn.Module:
        return FisherHook(name, super().create_linear(name), self)

    def create_embedding(self, name: str) -> nn.Module:
        layer = super().create_embedding(name)
        return FisherHook(name, layer, self) if name == self.backbone.embedding_name else layer


class FisherNetwork(PeftNetwork):
    def __init__(self, context: BuildContext, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        factory = FisherLayerFactory(context, sum_over_ranks)
        super().__init__(replace(context, dropout_p=0.0, checkpointing=True), factory, trains_head=False)
        self.factory = factory

    def forward(self, batch: PackedBatch) -> Tensor:
        self.factory.lengths = batch.layout.lengths.tolist()
        return super().forward(batch)


def compute_fisher_scores(context: BuildContext, fit: AuxiliaryFit) -> FisherScores:
    network = FisherNetwork(context, context.sum_over_ranks)
    fit(network, partial(torch.optim.SGD, lr=0.0), 1, ROW_COUNT, MAX_TOKENS)
    return network.factory.scores
