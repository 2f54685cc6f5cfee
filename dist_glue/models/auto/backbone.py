"""The `Backbone` of any model that `trace_architecture` accepts."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from dist_glue.data.encoding import InputTemplate
from dist_glue.data.packing import SequenceLayout
from dist_glue.data.tasks import Task
from dist_glue.models.auto.architecture import Architecture
from dist_glue.models.auto.checkpoints import create_converters, map_checkpoint_keys
from dist_glue.models.auto.model import STACK_NAME, AutoBackboneModel, AutoBlock, FinalNorm, InputLayer
from dist_glue.models.auto.pooling import pool_rows
from dist_glue.models.auto.side_weights import RandomEncoderWeights
from dist_glue.models.auto.skeleton import create_skeleton, is_within
from dist_glue.models.auto.template import create_tokenizer_template
from dist_glue.models.backbone import GatherParameters, LanguageHead, PruningConfig, StackConfig, TensorReaders
from dist_glue.models.factory import LayerFactory
from dist_glue.models.weights import Weights


@dataclass(frozen=True)
class SentenceConfig:
    """What a sentence-transformers directory prescribes."""

    pooling_mode: str | None = None
    max_length: int | None = None
    lowercases: bool = False


class AutoBackbone:
    language_head: LanguageHead | None = None
    sparse_input_names: frozenset[str] = frozenset()
    per_head_names: frozenset[str] = frozenset()

    def __init__(
        self,
        config: Any,
        config_text: str,
        architecture: Architecture,
        sentence_config: SentenceConfig,
        num_layers: int | None = None,
    ) -> None:
        self.config, self.config_text = config, config_text
        self.architecture, self.sentence_config = architecture, sentence_config
        self.hidden_size, self.embedding_name = architecture.hidden_size, architecture.embedding_name
        self.vocab_size = architecture.tensor_shapes[self.embedding_name][0]
        self.stacks = (StackConfig(STACK_NAME, len(architecture.block_names[:num_layers]), is_token_level=True),)
        self.tensor_shapes, self.transposed_names = architecture.tensor_shapes, architecture.transposed_names
        self.linear_names = architecture.linear_names
        self.pooling_mode = sentence_config.pooling_mode or ("lasttoken" if architecture.is_causal else "mean")
        position_count = getattr(config, "max_position_embeddings", None) or 0
        self.position_count = position_count - architecture.position_offset if position_count > 0 else None
        self.default_max_length = sentence_config.max_length

    @property
    def block_activation_bytes(self) -> int:
        """Each linear layer's input and output, doubled as a margin for what attention saves on padded rows."""
        names = [name for name in self.architecture.linear_names if is_within(name, self.architecture.block_names[:1])]
        return 2 * 4 * max(sum(sum(self.tensor_shapes[name]) for name in names), self.hidden_size)

    @property
    def max_block_parameter_count(self) -> int:
        shapes, block_names = self.tensor_shapes.items(), self.architecture.block_names
        return max(sum(math.prod(shape) for name, shape in shapes if is_within(name, [block])) for block in block_names)

    @property
    def peft_config(self) -> dict[str, Any]:
        return {"target_modules": list(self.architecture.linear_names), "fan_in_fan_out": bool(self.transposed_names)}

    def format_architecture(self) -> str:
        return f"{self.config_text} {self.pooling_mode} {self.sentence_config.lowercases}"

    def map_checkpoint_keys(self, keys: Iterable[str]) -> dict[str, str]:
        key_by_name = map_checkpoint_keys(create_skeleton(self.config, 0.0), list(keys))
        key_by_name = {name.removesuffix(".weight"): key for name, key in key_by_name.items()}
        if "lm_head" in key_by_name and getattr(self.config, "tie_word_embeddings", False):
            key_by_name.setdefault(self.embedding_name, key_by_name["lm_head"])  # tied tensors are saved once
        return key_by_name

    def create_converters(self, readers: TensorReaders) -> TensorReaders:
        converters = create_converters(create_skeleton(self.config, 0.0), readers)
        return {key.removesuffix(".weight"): converter for key, converter in converters.items()}

    def create_input_template(self, task: Task, tokenizer: Any) -> InputTemplate:
        token_type_offset = self.vocab_size * self.architecture.has_token_types
        template = create_tokenizer_template(tokenizer, len(task.prompts), token_type_offset)
        return replace(template, lowercases=self.sentence_config.lowercases)

    def build_model(
        self,
        factory: LayerFactory,
        dropout_p: float,
        checkpointing: bool = False,
        gather_parameters: GatherParameters = nullcontext,
    ) -> AutoBackboneModel:
        skeleton = create_skeleton(self.config, dropout_p)
        return AutoBackboneModel(
            skeleton, self.architecture, self.pooling_mode, factory, checkpointing, gather_parameters
        )

    def build_block(self, factory: LayerFactory, stack_name: str, index: int, dropout_p: float) -> AutoBlock:
        return AutoBlock(create_skeleton(self.config, dropout_p), self.architecture, factory, index)

    def build_context_builder(self, factory: LayerFactory, stack_name: str) -> InputLayer:
        # Frozen, as a block's arguments don't depend on the embeddings' norm, which would get no gradient.
        return InputLayer(create_skeleton(self.config, 0.0), self.architecture, LayerFactory(factory.weight_loader))

    def build_final_norm(self, factory: LayerFactory, stack_name: str) -> nn.Module:
        return FinalNorm(create_skeleton(self.config, 0.0), self.architecture, factory)

    def pool(self, hidden_states: Tensor, layout: SequenceLayout) -> Tensor:
        return pool_rows(self.pooling_mode, hidden_states, layout)

    def pool_tokens(self, hidden_states: Tensor, layout: SequenceLayout) -> Tensor:
        return self.pool(hidden_states, layout)

    def get_stack_name(self, tensor_name: str) -> str:
        return STACK_NAME

    def is_lora_target(self, tensor_name: str) -> bool:
        return tensor_name in self.architecture.lora_targets

    def is_adapter_target(self, tensor_name: str) -> bool:
        return tensor_name in self.architecture.adapter_targets

    def with_num_layers(self, num_layers: int) -> "AutoBackbone":
        return AutoBackbone(self.config, self.config_text, self.architecture, self.sentence_config, num_layers)

    def prune(self, weights: Weights, hidden_size: int, pruning: PruningConfig) -> Weights:
        return RandomEncoderWeights(hidden_size, self.stacks[0].num_layers)
