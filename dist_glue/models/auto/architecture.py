"""Finds a model's structure by running it on a few tokens with random weights, so that no family needs its own code."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dist_glue.data.batch_shapes import BatchShape
from dist_glue.data.packing import SequenceLayout
from dist_glue.errors import UserError
from dist_glue.models.auto.packed_call import call_packed_block
from dist_glue.models.auto.recording import RecordingModel, call_block, get_hidden_states
from dist_glue.models.auto.skeleton import create_skeleton, is_transposed_linear, is_within

# The second row is the first's prefix, padded. The third differs from the first in its last token.
INPUT_IDS = ((5, 6, 7, 8, 9), (5, 6, 7, 9, 9), (5, 6, 7, 8, 4))
ATTENTION_MASK = ((1, 1, 1, 1, 1), (1, 1, 1, 0, 0), (1, 1, 1, 1, 1))
PREFIX_LENGTH, RANDOM_EMBEDDING_COUNT = 3, 10
WEIGHT_STD, TOLERANCE = 0.05, 1e-3
_QUERY_OR_VALUE = re.compile(r"(q|v|query|value)(_proj|_lin)?")


@dataclass(frozen=True)
class Architecture:
    """Names are those of modules in the transformers model."""

    hidden_size: int
    embedding_name: str
    block_names: tuple[str, ...]  # in execution order; a block that shares its weights occurs several times
    block_output_length: int | None  # of the tuple that a block returns, if it returns one
    attention_names: tuple[str, ...]  # within each block: the module that runs on padded rows; "" is the whole block
    final_norm_names: tuple[str, ...]
    unused_names: tuple[str, ...]  # after the last block, such as a pooler
    linear_names: tuple[str, ...]  # in the blocks
    transposed_names: frozenset[str]  # linear layers whose stored weight is [in_features, out_features]
    lora_targets: frozenset[str]
    adapter_targets: frozenset[str]
    tensor_shapes: dict[str, tuple[int, ...]]
    is_causal: bool
    has_token_types: bool
    position_offset: int  # the rows of the position embedding that precede the first position


@dataclass(frozen=True)
class _Call:
    name: str
    module: nn.Module
    input: Any
    output: Any


@torch.no_grad()
def trace_architecture(config: Any) -> Architecture:
    """Raise a `UserError` with the reason if the model can't run block by block on padded batches."""
    model = _create_random_model(config)
    embedding, names = model.get_input_embeddings(), {module: name for name, module in model.named_modules()}
    input_ids, mask = torch.tensor(INPUT_IDS), torch.tensor(ATTENTION_MASK)
    calls = _record_calls(model, input_ids=input_ids, attention_mask=mask)
    block_calls = _find_block_calls(model, calls)
    block_names, output = tuple(call.name for call in block_calls), get_hidden_states(block_calls[-1].output)
    if output.shape[:-1] != input_ids.shape:
        raise UserError("its blocks don't return one vector for each token of each row")

    last_index = max(index for index, call in enumerate(calls) if call is block_calls[-1])
    final_calls = [call for call in calls[last_index + 1 :] if not any(call.module.children())]
    final_norm_names = tuple(call.name for call in final_calls if _is_norm_call(call, output))
    unused_names = tuple(call.name for call in final_calls if call.name not in final_norm_names)
    linear_calls = {call.name: call for call in calls if _is_linear_call(call) and is_within(call.name, block_names)}
    transposed_names = frozenset(name for name, call in linear_calls.items() if is_transposed_linear(call.module))
    tensors = {key.removesuffix(".weight"): tensor for key, tensor in model.state_dict().items()}
    calls_by_block = [
        [call for name, call in linear_calls.items() if is_within(name, [block])] for block in block_names
    ]
    tables = [module for module in names if isinstance(module, nn.Embedding) and module is not embedding]
    block_output = block_calls[0].output
    architecture = Architecture(
        hidden_size=output.shape[-1],
        embedding_name=names[embedding],
        block_names=block_names,
        block_output_length=None if isinstance(block_output, Tensor) else len(block_output),
        attention_names=tuple(map(_find_attention_name, block_names, calls_by_block)),
        final_norm_names=final_norm_names,
        unused_names=unused_names,
        linear_names=tuple(linear_calls),
        transposed_names=transposed_names,
        lora_targets=frozenset(chain.from_iterable(map(_find_lora_targets, calls_by_block))),
        adapter_targets=frozenset(chain.from_iterable(map(_find_adapter_targets, calls_by_block))),
        tensor_shapes={
            name: tuple(tensor.T.shape if name in transposed_names else tensor.shape)
            for name, tensor in tensors.items()
            if tensor.is_floating_point() and not is_within(name, unused_names)
        },
        is_causal=_is_causal(output),
        has_token_types=getattr(config, "type_vocab_size", 0) > 1 and "token_type_ids" in _list_inputs(model),
        position_offset=max((table.padding_idx + 1 for table in tables if table.padding_idx is not None), default=0),
    )
    return _verify_replay(_create_random_model(config), architecture, embedding(input_ids), mask, output)


def _create_random_model(config: Any) -> Any:
    """The weights are views of one buffer, and most of the embedding is never touched, so they take little memory."""
    model = create_skeleton(config, dropout_p=0.0).eval()
    if model.main_input_name != "input_ids" or not {"inputs_embeds", "attention_mask"} <= _list_inputs(model):
        raise UserError("it doesn't take token embeddings and an attention mask")
    embedding = model.get_input_embeddings()
    size = max(parameter.numel() for parameter in model.parameters() if parameter is not embedding.weight)
    size = max(size, embedding.weight[:RANDOM_EMBEDDING_COUNT].numel())
    values = torch.randn(size, generator=torch.Generator().manual_seed(0)).mul_(WEIGHT_STD)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if module is embedding:
                weight = torch.from_numpy(np.zeros(parameter.shape, np.float32))
                rows = weight[:RANDOM_EMBEDDING_COUNT]
                rows.copy_(values[: rows.numel()].view_as(rows) / WEIGHT_STD)
            else:
                weight = values[: parameter.numel()].view(parameter.shape)
                weight = weight + 1 if weight.dim() == 1 and name == "weight" else weight  # a norm's gain
            setattr(module, name, nn.Parameter(weight, requires_grad=False))
    return model


def _list_inputs(model: nn.Module) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _record_calls(model: nn.Module, **inputs: Tensor) -> list[_Call]:
    """Return every module's calls, in the order in which they end."""
    calls, names = [], {module: name for name, module in model.named_modules()}

    def record_call(module: nn.Module, args: tuple, output: Any) -> None:
        calls.append(_Call(names[module], module, args[0] if args else None, output))

    handles = [module.register_forward_hook(record_call) for module in names]
    model(**inputs)
    for handle in handles:
        handle.remove()
    return calls


def _find_block_calls(model: nn.Module, calls: list[_Call]) -> list[_Call]:
    """The blocks are the members of the largest `ModuleList`."""
    module_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = max(module_lists, key=lambda modules: sum(map(torch.numel, modules.parameters())), default=())
    block_calls = [call for call in calls if any(call.module is block for block in blocks)]
    if not block_calls or not all(isinstance(call.input, Tensor) for call in block_calls):
        raise UserError("it has no list of blocks that take hidden states")
    return block_calls


def _is_linear_call(call: _Call) -> bool:
    """A subclass of `nn.Linear` may compute something else."""
    if not isinstance(module := call.module, nn.Linear):
        return is_transposed_linear(module)
    output = module(call.input)
    return isinstance(output, Tensor) and torch.allclose(output, nn.Linear.forward(module, call.input), atol=1e-4)


def _is_norm_call(call: _Call, hidden_states: Tensor) -> bool:
    has_same_shape = getattr(call.input, "shape", None) == getattr(call.output, "shape", None) == hidden_states.shape
    return has_same_shape and all(parameter.dim() == 1 for parameter in call.module.parameters())


def _is_causal(output: Tensor) -> bool:
    """Whether the last token changes earlier positions only by rounding error, compared with its own position."""
    changes = (output[0] - output[2]).abs().amax(-1)
    return bool(changes[:-1].max() < 1e-4 * changes[-1])


def _find_attention_name(block_name: str, calls: list[_Call]) -> str:
    """Return the parent of the block's first linear layer, relative to the block."""
    return calls[0].name.removeprefix(f"{block_name}.").rpartition(".")[0] if calls else ""


def _find_lora_targets(calls: list[_Call]) -> list[str]:
    """Return the query and value projections, or else the block's first linear layer, in which they are fused."""
    names = [call.name for call in calls]
    return [name for name in names if _QUERY_OR_VALUE.fullmatch(name.rpartition(".")[2])] or names[:1]


def _find_adapter_targets(calls: list[_Call]) -> Iterator[str]:
    """Yield the output projections: those that return to the block's hidden size, from an input that no other reads."""
    for call in calls[1:]:
        has_exclusive_input = sum(other.input.data_ptr() == call.input.data_ptr() for other in calls) == 1
        if has_exclusive_input and call.output.shape[-1] == calls[0].input.shape[-1]:
            yield call.name


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= TOLERANCE * expected.norm())


def _verify_replay(
    model: nn.Module, architecture: Architecture, embeddings: Tensor, mask: Tensor, expected: Tensor
) -> Architecture:
    """Return `architecture`, without its `attention_names` if packing tokens outside them changes the output."""
    blocks = [model.get_submodule(name) for name in architecture.block_names]
    recording_model = RecordingModel(model, architecture.block_names, architecture.block_output_length)

    def is_reproduced(row: int, length: int) -> bool:
        inputs = {"inputs_embeds": embeddings[row, None, :length], "attention_mask": mask[row, None, :length]}
        states, arguments = recording_model(**inputs)
        for block, block_arguments in zip(blocks, arguments, strict=True):
            states = call_block(block, states, block_arguments)
        return _is_close(states[0], expected[row, :length])

    def is_reproduced_packed() -> bool:
        """Each row is a bucket."""
        row_count, length = mask.shape
        layout = SequenceLayout(mask.sum(1), BatchShape(int(mask.sum()), ((1, length),) * row_count))
        records = [
            recording_model(inputs_embeds=embeddings[row, None], attention_mask=mask[row, None])
            for row in range(row_count)
        ]
        states = layout.unpad([bucket_states for bucket_states, _ in records])
        try:
            for index, (block, name) in enumerate(zip(blocks, architecture.attention_names, strict=True)):
                states = call_packed_block(block, name, states, layout, [arguments[index] for _, arguments in records])
        except Exception:  # a block that reads its mask or positions outside attention can raise anything
            return False
        return _is_close(states, expected[mask.bool()])

    if not is_reproduced(0, mask.shape[1]):
        raise UserError("its blocks, run one after another, don't give its output")
    if not is_reproduced(1, PREFIX_LENGTH):
        raise UserError("padding changes its output, so a row's result would depend on its batch")
    return architecture if is_reproduced_packed() else replace(architecture, attention_names=("",) * len(blocks))
