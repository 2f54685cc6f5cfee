"""Calls a transformers block on packed tokens. Only its attention is padded, and runs once for each bucket."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from dist_glue.data.packing import SequenceLayout
from dist_glue.models.auto.layers import AffineLayer
from dist_glue.models.auto.recording import BlockArguments, call_block, get_hidden_states


@dataclass(frozen=True)
class _BucketValues:
    """A block's argument, such as a mask, for each bucket. It is opaque, so any use outside attention raises."""

    values: Sequence[Any]


def call_packed_block(
    block: nn.Module,
    attention_name: str,
    hidden_states: Tensor,
    layout: SequenceLayout,
    arguments_by_bucket: Sequence[BlockArguments],
) -> Tensor:
    """Map [tokens, hidden_size] to the same. An empty `attention_name` runs the whole block for each bucket."""
    args_by_bucket, kwargs_by_bucket = zip(*arguments_by_bucket, strict=True)
    args = tuple(map(_merge_values, zip(*args_by_bucket, strict=True)))
    kwargs = {key: _merge_values([each[key] for each in kwargs_by_bucket]) for key in kwargs_by_bucket[0]}
    attention = block.get_submodule(attention_name)
    with _wrap_forward(attention, partial(_call_by_bucket, attention, layout)):
        return call_block(block, hidden_states[None], (args, kwargs)).squeeze(0)


def _merge_values(values: Sequence[Any]) -> Any:
    """A block may branch on a constant. A mask is not one, although it is None for a bucket without padding."""
    is_constant = all(isinstance(value, int | float | str | None) for value in values) and len(set(values)) == 1
    return values[0] if is_constant else _BucketValues(values)


def _select_value(argument: Any, bucket_index: int) -> Any:
    return argument.values[bucket_index] if isinstance(argument, _BucketValues) else argument


@contextmanager
def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the original method first. A wrapper module would change the names of the stored tensors."""
    module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward


class _PackedProjection:
    """Runs a linear layer that reads the attention's input, such as the query's, once for all buckets."""

    def __init__(self, packed: Tensor, buckets: list[Tensor], layout: SequenceLayout) -> None:
        self.packed, self.buckets, self.layout = packed, buckets, layout
        self.outputs: list[Tensor] = []

    def __call__(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        for index, bucket in enumerate(self.buckets):
            if x is bucket:
                self.outputs = self.outputs or self.layout.pad(forward(self.packed))
                return self.outputs[index].clone()  # autograd rejects in-place updates of a split's views
        return forward(x)


def _call_by_bucket(
    attention: nn.Module,
    layout: SequenceLayout,
    forward: Callable[..., Any],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    packed_input, outputs = hidden_states.squeeze(0), []
    buckets = layout.pad(packed_input)
    with ExitStack() as stack:
        for layer in attention.children():
            if isinstance(layer, AffineLayer) and len(buckets) > 1:
                stack.enter_context(_wrap_forward(layer, _PackedProjection(packed_input, buckets, layout)))
        for index, states in enumerate(buckets):
            bucket_args = [_select_value(argument, index) for argument in args]
            bucket_kwargs = {key: _select_value(argument, index) for key, argument in kwargs.items()}
            output = forward(states, *bucket_args, **bucket_kwargs)
            outputs.append(get_hidden_states(output))
    packed_output = layout.unpad(outputs)[None]
    return packed_output if isinstance(output, Tensor) else (packed_output, *[None] * (len(output) - 1))
