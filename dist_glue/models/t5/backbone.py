"""T5's implementation of the `Backbone` interface."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dist_glue.data.encoding import InputTemplate
from dist_glue.data.packing import SequenceLayout
from dist_glue.data.tasks import Task
from dist_glue.models.backbone import GatherParameters, LanguageHead, PruningConfig, StackConfig, TensorReaders
from dist_glue.models.factory import LayerFactory
from dist_glue.models.t5.attention_context import RelativePositionBias
from dist_glue.models.t5.blocks import T5Block
from dist_glue.models.t5.config import (
    DECODER,
    EMBEDDING,
    ENCODER,
    HEAD,
    T5_CONFIG_SCHEMA,
    T5ModelConfig,
    get_final_norm_name,
)
from dist_glue.models.t5.model import T5Model
from dist_glue.models.t5.pruning import PrunedWeights
from dist_glue.models.weights import Weights

BASE_MODEL_PREFIX = "transformer."  # of the keys that T5ForSequenceClassification saves
EMBEDDING_ALIASES = ("encoder.embed_tokens", "decoder.embed_tokens")


class T5Backbone:
    embedding_name = EMBEDDING
    transposed_names: frozenset[str] = frozenset()
    pooling_mode = "cls"  # the decoder's first position
    position_count = default_max_length = None

    def __init__(self, config: T5ModelConfig) -> None:
        self.config = config
        self.hidden_size, self.vocab_size = config.hidden_size, config.vocab_size
        self.stacks = tuple(
            StackConfig(name, num_layers, is_token_level=name == ENCODER)
            for name, num_layers in config.num_layers_by_stack.items()
        )
        self.tensor_shapes = config.compute_tensor_shapes()
        self.linear_names = tuple(
            name
            for stack in self.stacks
            for index in range(stack.num_layers)
            for sublayer in config.list_sublayers(stack.name, index)
            for name in (*sublayer.input_names, sublayer.output_name)
        )
        has_relu = config.activation == "relu" and not config.is_gated
        self.sparse_input_names = frozenset(name for name in self.tensor_shapes if has_relu and name.endswith(".wo"))
        per_head_suffixes = ("EncDecAttention.k", "EncDecAttention.v")
        self.per_head_names = frozenset(name for name in self.tensor_shapes if name.endswith(per_head_suffixes))
        self.language_head = LanguageHead(
            untied_name=HEAD,
            is_tied=config.scale_decoder_outputs,
            input_scale=config.hidden_size**-0.5 if config.scale_decoder_outputs else 1.0,
            start_token_id=config.decoder_start_token_id,
            input_norm_names=dict(self._iterate_input_norms()),
        )

    @property
    def block_activation_bytes(self) -> int:
        config = self.config
        return 4 * (6 * config.hidden_size + 4 * config.num_heads * config.head_dim + 2 * config.intermediate_size)

    @property
    def max_block_parameter_count(self) -> int:
        shapes = self.tensor_shapes.items()
        return sum(math.prod(shape) for name, shape in shapes if name.startswith(f"{DECODER}.block.0."))

    @property
    def peft_config(self) -> dict[str, Any]:
        target_modules = [*"qkvo", *self.config.feed_forward_input_names, "wo", HEAD]
        return {"task_type": "SEQ_2_SEQ_LM", "target_modules": target_modules}

    def format_architecture(self) -> str:
        return T5_CONFIG_SCHEMA.format_fields("Shape", self.config)

    def map_checkpoint_keys(self, keys: Iterable[str]) -> dict[str, str]:
        key_by_name = {key.removeprefix(BASE_MODEL_PREFIX).removesuffix(".weight"): key for key in keys}
        # Tied tensors are saved once, under any one of their names.
        for alias in (*EMBEDDING_ALIASES, HEAD) if self.language_head.is_tied else EMBEDDING_ALIASES:
            if alias in key_by_name:
                key_by_name.setdefault(EMBEDDING, key_by_name[alias])
        return key_by_name

    def create_converters(self, readers: TensorReaders) -> TensorReaders:
        return {}

    def create_input_template(self, task: Task, tokenizer: Any) -> InputTemplate:
        """`<prefix> <prompt>: <text> <prompt>: <text></s>`"""
        prompts = tuple(f"{task.prefix * (index == 0)} {prompt}:" for index, prompt in enumerate(task.prompts))
        return InputTemplate.from_prompts(prompts, tokenizer)

    def build_model(
        self,
        factory: LayerFactory,
        dropout_p: float,
        checkpointing: bool = False,
        gather_parameters: GatherParameters = nullcontext,
    ) -> T5Model:
        return T5Model(self.config, factory, dropout_p, checkpointing, gather_parameters)

    def build_block(self, factory: LayerFactory, stack_name: str, index: int, dropout_p: float) -> T5Block:
        return T5Block(self.config, factory, stack_name, index, dropout_p)

    def build_context_builder(self, factory: LayerFactory, stack_name: str) -> RelativePositionBias:
        return RelativePositionBias(self.config, factory, stack_name)

    def build_final_norm(self, factory: LayerFactory, stack_name: str) -> nn.Module:
        return factory.create_norm(get_final_norm_name(stack_name))

    def pool(self, hidden_states: Tensor, layout: SequenceLayout) -> Tensor:
        return hidden_states  # the decoder's states are already those of the output positions

    def pool_tokens(self, hidden_states: Tensor, layout: SequenceLayout) -> Tensor:
        return layout.compute_row_means(hidden_states)[:, None]

    def get_stack_name(self, tensor_name: str) -> str:
        return DECODER if tensor_name.startswith(DECODER) else ENCODER

    def is_lora_target(self, tensor_name: str) -> bool:
        return tensor_name.endswith((".q", ".v"))

    def is_adapter_target(self, tensor_name: str) -> bool:
        return tensor_name.endswith(("SelfAttention.o", ".wo"))

    def _iterate_input_norms(self) -> Iterator[tuple[str, str]]:
        yield HEAD, get_final_norm_name(DECODER)
        for stack in self.stacks:
            for block_index in range(stack.num_layers):
                for sublayer in self.config.list_sublayers(stack.name, block_index):
                    for name in sublayer.input_names:
                        reads_encoder = name in sublayer.encoder_input_names
                        yield name, get_final_norm_name(ENCODER) if reads_encoder else sublayer.norm_name

    def with_num_layers(self, num_layers: int) -> "T5Backbone":
        return T5Backbone(replace(self.config, num_encoder_layers=num_layers, num_decoder_layers=num_layers))

    def prune(self, weights: Weights, hidden_size: int, pruning: PruningConfig) -> Weights:
        head_dim, intermediate_size = (
            max(1, size * hidden_size // self.hidden_size)
            for size in (self.config.head_dim, self.config.intermediate_size)
        )
        config = replace(self.config, hidden_size=hidden_size, head_dim=head_dim, intermediate_size=intermediate_size)
        return PrunedWeights(T5Backbone(config), config, weights, pruning)
