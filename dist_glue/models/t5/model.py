"""T5's forward pass, for every method, for feature extraction and for prediction."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from dist_glue.data.packing import PackedBatch
from dist_glue.models.backbone import (
    EMBEDDING_LAYER_INDEX,
    BackboneModel,
    EmbeddingHook,
    GatherParameters,
    HiddenStateHook,
    run_block,
)
from dist_glue.models.factory import LayerFactory
from dist_glue.models.kernels import apply_dropout
from dist_glue.models.t5.attention_context import AttentionContext, RelativePositionBias
from dist_glue.models.t5.blocks import T5Block
from dist_glue.models.t5.config import DECODER, EMBEDDING, ENCODER, T5ModelConfig, get_final_norm_name
from dist_glue.utils.schema import Schema


class T5Stack(nn.Module):
    weight_schema = Schema(("positions", "position_bias"), "blocks", "final_norm")

    def __init__(self, config: T5ModelConfig, factory: LayerFactory, name: str, dropout_p: float) -> None:
        super().__init__()
        provider = factory.provider
        self.position_bias = provider.move_module(RelativePositionBias(config, factory, name))
        self.blocks = nn.ModuleList(
            provider.build_block(partial(T5Block, config, factory, name, index, dropout_p))
            for index in range(config.num_layers_by_stack[name])
        )
        self.final_norm = provider.move_module(factory.create_norm(get_final_norm_name(name)))


class T5Model(BackboneModel):
    """Runs several batches through each block in turn, so that a sharded block is gathered once for all of them."""

    weight_schema = Schema("embedding", "encoder", "decoder")

    def __init__(
        self,
        config: T5ModelConfig,
        factory: LayerFactory,
        dropout_p: float,
        checkpointing: bool,
        gather_parameters: GatherParameters,
    ) -> None:
        super().__init__()
        self.embedding = factory.provider.build_block(partial(factory.create_embedding, EMBEDDING))
        self.encoder = T5Stack(config, factory, ENCODER, dropout_p)
        self.decoder = T5Stack(config, factory, DECODER, dropout_p)
        self.dropout_p, self.checkpointing, self.gather_parameters = dropout_p, checkpointing, gather_parameters

    def forward(
        self,
        batches: list[PackedBatch],
        output_prefix: Tensor,
        hidden_state_hook: HiddenStateHook | None = None,
        embedding_hook: EmbeddingHook | None = None,
    ) -> Tensor:
        input_ids = [*(batch.input_ids for batch in batches), output_prefix]
        with self.gather_parameters(self.embedding):
            *states, decoder_input = self.embedding(torch.cat(input_ids)).split([ids.shape[0] for ids in input_ids])
        layouts = [batch.layout for batch in batches]
        if embedding_hook:
            for index, layout in enumerate(layouts):
                states[index], layouts[index] = embedding_hook(states[index], layout)
        row_counts = [layout.row_count for layout in layouts]

        def report_encoder_states(block_index: int, states: list[Tensor]) -> None:
            if hidden_state_hook:
                hidden_state_hook(ENCODER, block_index, states)

        def report_decoder_states(block_index: int, states: list[Tensor]) -> None:
            if hidden_state_hook:
                hidden_state_hook(DECODER, block_index, list(states[0].split(row_counts)))

        contexts = [self.encoder.position_bias.create_encoder_context(layout) for layout in layouts]
        self._run_stack(self.encoder, states, contexts, report_encoder_states)
        del contexts
        # The decoder has few positions, so it runs on the rows of all batches at once.
        context = self.decoder.position_bias.create_decoder_context(len(output_prefix), states, layouts)
        states = [decoder_input.expand(sum(row_counts), -1, -1)]
        self._run_stack(self.decoder, states, [context], report_decoder_states)
        return states[0]

    def _run_stack(
        self,
        stack: T5Stack,
        states: list[Tensor],
        contexts: list[AttentionContext],
        report_states: Callable[[int, list[Tensor]], None],
    ) -> None:
        """Update `states` in place, so that each batch's previous hidden states are freed at once."""
        states[:] = [apply_dropout(state, self.dropout_p, self.training) for state in states]
        report_states(EMBEDDING_LAYER_INDEX, states)
        for block_index, block in enumerate(stack.blocks):
            with self.gather_parameters(block):
                for index, context in enumerate(contexts):
                    states[index] = run_block(block, self.checkpointing, states[index], context)
            report_states(block_index, states)
        for index in range(len(states)):
            states[index] = apply_dropout(stack.final_norm(states[index]), self.dropout_p, self.training)
