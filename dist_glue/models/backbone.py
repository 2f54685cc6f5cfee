"""The interface between a model architecture and the rest of the package."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from dist_glue.data.encoding import InputTemplate
from dist_glue.data.packing import PackedBatch, SequenceLayout
from dist_glue.data.tasks import Task

if TYPE_CHECKING:
    from dist_glue.models.factory import LayerFactory
    from dist_glue.models.weights import Weights

EMBEDDING_LAYER_INDEX = -1

# The indices of the tapped blocks, by stack name. Each stack's embeddings are an additional, first tap.
Taps = Mapping[str, tuple[int, ...]]
# Receives a stack's name, a block's index or EMBEDDING_LAYER_INDEX, and the hidden states of each batch after it.
HiddenStateHook = Callable[[str, int, list[Tensor]], None]
# Maps a batch's token embeddings and layout to longer ones.
EmbeddingHook = Callable[[Tensor, SequenceLayout], tuple[Tensor, SequenceLayout]]
GatherParameters = Callable[[nn.Module], AbstractContextManager]
TensorReaders = Mapping[str, Callable[[], Tensor]]


@dataclass(frozen=True)
class StackConfig:
    name: str
    num_layers: int
    # True: hidden states are [tokens, hidden_size]. False: they are [rows, output positions, hidden_size].
    is_token_level: bool


@dataclass(frozen=True)
class LanguageHead:
    """The output embedding of a backbone that answers with label words."""

    untied_name: str
    is_tied: bool  # whether the head is the embedding, unless a checkpoint stores a different one
    input_scale: float  # the factor between the final hidden states and the head's input
    start_token_id: int
    input_norm_names: Mapping[str, str]  # for each linear layer that reads a norm's output, the head included


class Block(nn.Module):
    """A transformer layer, called as `block(hidden_states, attention_context)`. ZeRO-3 gathers it as one unit."""


def keep_saved_tensors() -> AbstractContextManager:
    """Exempt from recomputation what autograd saves within the context."""
    return saved_tensors_hooks(Tensor.detach, Tensor.detach)


def run_block(block: nn.Module, checkpointing: bool, hidden_states: Tensor, *args: Any) -> Any:
    if not torch.is_grad_enabled():
        return block(hidden_states, *args)
    if not hidden_states.requires_grad and any(parameter.requires_grad for parameter in block.parameters()):
        # ZeRO-3 reduces a block's gradients once its input has one. Otherwise it does so before they exist.
        hidden_states = hidden_states.detach().requires_grad_()
    if checkpointing:
        # The determinism check compares shapes, which ZeRO-3 changes as it releases weights.
        return checkpoint(block, hidden_states, *args, use_reentrant=False, determinism_check="none")
    return block(hidden_states, *args)


class AttentionContextBuilder(nn.Module, ABC):
    @abstractmethod
    def create_context(self, hidden_states: Tensor, layout: SequenceLayout, previous_output: Tensor | None) -> Any:
        """Return the masks and biases that a stack's blocks share. `previous_output` is the preceding stack's."""


class BackboneModel(nn.Module, ABC):
    embedding: nn.Module

    @abstractmethod
    def forward(
        self,
        batches: list[PackedBatch],
        output_prefix: Tensor,
        hidden_state_hook: HiddenStateHook | None = None,
        embedding_hook: EmbeddingHook | None = None,
    ) -> Tensor:
        """Return the head's input for the rows of all `batches`: [rows, output positions, hidden_size]."""


@dataclass(frozen=True)
class PruningConfig:
    taps: Taps
    # One chain through every block of all stacks, with rows ranked over the kept columns and across heads.
    is_chained: bool = False
    # Maps a matrix's name and columns (None for all) to each row's score. By default, the weights' magnitudes.
    compute_row_scores: Callable[[str, Tensor | None], Tensor] | None = None


class Backbone(Protocol):
    """An architecture. It holds no weights, and builds its modules through a `LayerFactory`."""

    @property
    def config(self) -> Any: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def stacks(self) -> tuple[StackConfig, ...]:
        """In execution order. A stack attends to the preceding one's output, and the last one feeds the head."""

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor but the head's, in the order of use, by its checkpoint key without `.weight`."""

    @property
    def embedding_name(self) -> str: ...

    @property
    def transposed_names(self) -> frozenset[str]:
        """The matrices that a checkpoint stores as [in_features, out_features]."""

    @property
    def linear_names(self) -> tuple[str, ...]:
        """The blocks' linear layers."""

    @property
    def sparse_input_names(self) -> frozenset[str]:
        """The linear layers that read a ReLU's output, and can skip its zeros."""

    @property
    def per_head_names(self) -> frozenset[str]:
        """The linear layers that are applied in a `MatmulMode` other than "linear"."""

    @property
    def language_head(self) -> LanguageHead | None: ...

    @property
    def position_count(self) -> int | None:
        """The longest input that the model accepts."""

    @property
    def default_max_length(self) -> int | None:
        """The length to which the model's authors truncate, if it is shorter."""

    @property
    def pooling_mode(self) -> str:
        """How the head's input is taken from the last stack, by sentence-transformers' names."""

    @property
    def block_activation_bytes(self) -> int:
        """An estimate of what one block saves for the backward pass, for each token."""

    @property
    def max_block_parameter_count(self) -> int: ...

    @property
    def peft_config(self) -> dict[str, Any]:
        """peft's `task_type`, and as `target_modules` every linear layer."""

    def format_architecture(self) -> str:
        """Return the text that the backbone's fingerprint hashes."""

    def map_checkpoint_keys(self, keys: Iterable[str]) -> dict[str, str]:
        """Return a checkpoint's `keys` by tensor name."""

    def create_converters(self, readers: TensorReaders) -> TensorReaders:
        """Given a checkpoint's tensors by key, return by name the tensors that are split or merged from them."""

    def create_input_template(self, task: Task, tokenizer: Any) -> InputTemplate: ...

    def build_model(
        self,
        factory: "LayerFactory",
        dropout_p: float,
        checkpointing: bool = False,
        gather_parameters: GatherParameters = nullcontext,
    ) -> BackboneModel: ...

    def build_block(self, factory: "LayerFactory", stack_name: str, index: int, dropout_p: float) -> Block: ...

    def build_context_builder(self, factory: "LayerFactory", stack_name: str) -> AttentionContextBuilder: ...

    def build_final_norm(self, factory: "LayerFactory", stack_name: str) -> nn.Module: ...

    def pool(self, hidden_states: Tensor, layout: SequenceLayout) -> Tensor:
        """Map the last stack's output to [rows, output positions, hidden_size]."""

    def pool_tokens(self, hidden_states: Tensor, layout: SequenceLayout) -> Tensor:
        """Map the first stack's output to [rows, 1, hidden_size]."""

    def get_stack_name(self, tensor_name: str) -> str:
        """The embedding belongs to the first stack."""

    def is_lora_target(self, tensor_name: str) -> bool: ...

    def is_adapter_target(self, tensor_name: str) -> bool: ...

    def with_num_layers(self, num_layers: int) -> "Backbone": ...

    def prune(self, weights: "Weights", hidden_size: int, pruning: PruningConfig) -> "Weights":
        """Return the tapped blocks at a smaller `hidden_size`.

        A backbone that can't be pruned returns random blocks.
        """
