"""The forward pass of a transformers model, block by block. Tokens are packed, and padded within attention."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from dist_glue.data.packing import PackedBatch, SequenceLayout, concatenate
from dist_glue.models.auto.architecture import Architecture
from dist_glue.models.auto.layers import load_module
from dist_glue.models.auto.packed_call import call_packed_block
from dist_glue.models.auto.pooling import pool_rows
from dist_glue.models.auto.recording import BlockArguments, RecordingModel
from dist_glue.models.backbone import (
    EMBEDDING_LAYER_INDEX,
    AttentionContextBuilder,
    BackboneModel,
    Block,
    EmbeddingHook,
    GatherParameters,
    HiddenStateHook,
    run_block,
)
from dist_glue.models.factory import LayerFactory
from dist_glue.models.kernels import FUSED_ATTENTION_BACKENDS
from dist_glue.utils.schema import Schema

STACK_NAME = "encoder"  # also of a decoder-only model


@dataclass(frozen=True)
class AttentionContext:
    """Not a tuple, in which ZeRO-3 would hook each tensor, although ranks have different numbers of buckets."""

    layout: SequenceLayout
    arguments: list[list[BlockArguments]]  # for each attention bucket, each block's


class InputLayer(Block, AttentionContextBuilder):
    """All that precedes the first block, except the token embedding. It consumes `skeleton`."""

    weight_schema = Schema("recording_model")

    def __init__(self, skeleton: Any, architecture: Architecture, factory: LayerFactory) -> None:
        super().__init__()
        self.has_token_types = architecture.has_token_types
        self.embedding_size = architecture.tensor_shapes[architecture.embedding_name][1]
        self.recording_model = RecordingModel(skeleton, architecture.block_names, architecture.block_output_length)
        for name in (architecture.embedding_name, *architecture.final_norm_names, *architecture.unused_names):
            skeleton.set_submodule(name, nn.Identity())
        load_module(skeleton, "", factory, linear_names=())

    def forward(
        self, embeddings: Tensor, layout: SequenceLayout, second_text_lengths: Tensor | None = None
    ) -> tuple[Tensor, AttentionContext]:
        """Return the first block's input, and the context. A row's last `second_text_lengths` tokens have type 1."""
        type_boundaries = layout.lengths if second_text_lengths is None else layout.lengths - second_text_lengths
        boundaries_by_bucket = layout.split_rows(type_boundaries)
        states, arguments = [], []
        for bucket, mask, boundaries in zip(
            layout.pad(embeddings), layout.attention_masks, boundaries_by_bucket, strict=True
        ):
            # Padding is on the right, where it shifts no position, so a row gives the same output as it does alone.
            inputs = {"inputs_embeds": bucket, "attention_mask": mask.long()}
            if self.has_token_types:
                inputs["token_type_ids"] = (
                    torch.arange(mask.shape[1], device=mask.device) >= boundaries[:, None]
                ).long()
            bucket_states, bucket_arguments = self.recording_model(**inputs)
            states.append(bucket_states.float())
            arguments.append(bucket_arguments)
        return layout.unpad(states), AttentionContext(layout, arguments)

    def create_context(
        self, hidden_states: Tensor, layout: SequenceLayout, previous_output: Tensor | None
    ) -> AttentionContext:
        return self(hidden_states.new_zeros(layout.token_count, self.embedding_size), layout)[1]


class AutoBlock(Block):
    weight_schema = Schema("block")

    def __init__(self, skeleton: Any, architecture: Architecture, factory: LayerFactory, index: int) -> None:
        super().__init__()
        self.index, name = index, architecture.block_names[index]
        self.block = load_module(skeleton.get_submodule(name), name, factory, architecture.linear_names)
        self.attention_name = architecture.attention_names[index]

    def forward(self, hidden_states: Tensor, context: AttentionContext, indices: Sequence[int] = ()) -> Tensor:
        """A block that the model calls several times gets the `indices` of the calls to make."""
        with sdpa_kernel(FUSED_ATTENTION_BACKENDS) if hidden_states.is_cuda else nullcontext():
            for index in indices or (self.index,):
                arguments = [bucket_arguments[index] for bucket_arguments in context.arguments]
                hidden_states = call_packed_block(
                    self.block, self.attention_name, hidden_states, context.layout, arguments
                )
        return hidden_states.float()


class FinalNorm(nn.Module):
    """It has no layers if the blocks normalize their own outputs."""

    weight_schema = Schema("layers")

    def __init__(self, skeleton: Any, architecture: Architecture, factory: LayerFactory) -> None:
        super().__init__()
        names = architecture.final_norm_names
        self.layers = nn.Sequential(*(load_module(skeleton.get_submodule(name), name, factory, ()) for name in names))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.layers(hidden_states.float())


class AutoBackboneModel(BackboneModel):
    weight_schema = Schema("embedding", "blocks", "final_norm", "input_layer")

    def __init__(
        self,
        skeleton: Any,
        architecture: Architecture,
        pooling_mode: str,
        factory: LayerFactory,
        checkpointing: bool,
        gather_parameters: GatherParameters,
    ) -> None:
        super().__init__()
        provider, name = factory.provider, architecture.embedding_name
        block_names = architecture.block_names[: factory.backbone.stacks[0].num_layers]
        distinct_names = list(dict.fromkeys(block_names))
        self.embedding = provider.build_block(partial(load_module, skeleton.get_submodule(name), name, factory, ()))
        self.blocks = nn.ModuleList(
            provider.build_block(partial(AutoBlock, skeleton, architecture, factory, block_names.index(name)))
            for name in distinct_names
        )
        self.final_norm = provider.move_module(FinalNorm(skeleton, architecture, factory))
        self.input_layer = provider.move_module(InputLayer(skeleton, architecture, factory))
        self.block_order = [distinct_names.index(name) for name in block_names]
        self.vocab_size, self.pooling_mode = factory.backbone.vocab_size, pooling_mode
        self.checkpointing, self.gather_parameters = checkpointing, gather_parameters

    def forward(
        self,
        batches: list[PackedBatch],
        output_prefix: Tensor,
        hidden_state_hook: HiddenStateHook | None = None,
        embedding_hook: EmbeddingHook | None = None,
    ) -> Tensor:
        with self.gather_parameters(self.embedding):
            states = [self.embedding(batch.input_ids % self.vocab_size) for batch in batches]
        contexts: list[AttentionContext] = []
        for index, batch in enumerate(batches):
            layout = batch.layout
            token_types = zip(layout.pad(batch.input_ids >= self.vocab_size), layout.attention_masks, strict=True)
            second_text_lengths = concatenate([(types & mask).sum(1) for types, mask in token_types])
            if embedding_hook:
                states[index], layout = embedding_hook(states[index], layout)
            states[index], context = run_block(self.input_layer, False, states[index], layout, second_text_lengths)
            contexts.append(context)
        if hidden_state_hook:
            hidden_state_hook(STACK_NAME, EMBEDDING_LAYER_INDEX, states)
        # ZeRO-3 reduces a block's gradients after each call, so a block that repeats is called once if possible.
        for _, group in groupby(
            range(len(self.block_order)), None if hidden_state_hook else self.block_order.__getitem__
        ):
            block_indices = tuple(group)
            with self.gather_parameters(block := self.blocks[self.block_order[block_indices[0]]]):
                for index, context in enumerate(contexts):
                    states[index] = run_block(block, self.checkpointing, states[index], context, block_indices)
            if hidden_state_hook:
                hidden_state_hook(STACK_NAME, block_indices[0], states)
        pooled = []
        for batch, state, context in zip(batches, states, contexts, strict=True):
            added_token_count = context.layout.shape.max_length - batch.layout.shape.max_length
            pooled.append(pool_rows(self.pooling_mode, self.final_norm(state), context.layout, added_token_count))
        return concatenate(pooled)
