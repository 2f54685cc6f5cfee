"""Features: the frozen backbone's hidden states at the tapped layers, which are a side network's only input."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.packing import DenseLayout, PackedBatch, SequenceLayout
from dist_glue.models.backbone import EMBEDDING_LAYER_INDEX, Backbone, BackboneModel, Taps

# T5's features reach 88,000, past fp16's range. Uncached features are rounded too, so a cache changes no result.
FEATURE_DTYPE = torch.bfloat16

StackLayout = SequenceLayout | DenseLayout
# Receives a batch's index, a stack's name, a tap's index and the hidden states at that tap.
TapWriter = Callable[[int, str, int, Tensor], None]


@dataclass(frozen=True)
class Features:
    hidden_states: dict[
        str, Tensor
    ]  # by stack name: [taps, tokens, hidden_size] or [taps, rows, positions, hidden_size]
    stack_layouts: dict[str, StackLayout]
    layout: SequenceLayout  # of the input tokens


@dataclass(frozen=True)
class FeatureConfig:
    backbone: Backbone
    taps: Taps
    output_length: int  # positions for each row, in a stack that is not token-level

    @property
    def tap_counts(self) -> dict[str, int]:
        return {stack_name: 1 + len(block_indices) for stack_name, block_indices in self.taps.items()}

    @property
    def vector_bytes(self) -> int:
        return self.backbone.hidden_size * FEATURE_DTYPE.itemsize

    def find_tap_indices(self, taps: Taps, device: torch.device) -> dict[str, Tensor] | None:
        """Return the positions of `taps` among these, or None if they are the same."""
        if taps == self.taps:
            return None
        return {
            name: torch.tensor([0, *(1 + self.taps[name].index(index) for index in indices)], device=device)
            for name, indices in taps.items()
        }

    def count_vectors(self, lengths: np.ndarray) -> np.ndarray:
        """Return the number of feature vectors of each row."""
        counts = np.zeros_like(lengths)
        for stack in self.backbone.stacks:
            counts += self.tap_counts[stack.name] * (lengths if stack.is_token_level else self.output_length)
        return counts

    def create_stack_layouts(self, layout: SequenceLayout) -> dict[str, StackLayout]:
        output_layout = DenseLayout(layout.row_count, self.output_length, layout.device)
        return {stack.name: layout if stack.is_token_level else output_layout for stack in self.backbone.stacks}


def write_taps(
    model: BackboneModel, batches: list[PackedBatch], output_prefix: Tensor, taps: Taps, write_tap: TapWriter
) -> None:
    def write_if_tapped(stack_name: str, block_index: int, states: list[Tensor]) -> None:
        tapped_indices = (EMBEDDING_LAYER_INDEX, *taps[stack_name])
        if block_index in tapped_indices:
            for batch_index, state in enumerate(states):
                write_tap(batch_index, stack_name, tapped_indices.index(block_index), state.to(FEATURE_DTYPE))

    model(batches, output_prefix, write_if_tapped)


def compute_features(
    model: BackboneModel, batch: PackedBatch, output_prefix: Tensor, config: FeatureConfig
) -> Features:
    """Differentiable, unlike features that pass through a `FeatureBuffer`."""
    states: dict[str, list[Tensor]] = defaultdict(list)
    write_taps(model, [batch], output_prefix, config.taps, lambda _batch, name, _tap, state: states[name].append(state))
    hidden_states = {name: torch.stack(tensors) for name, tensors in states.items()}
    return Features(hidden_states, config.create_stack_layouts(batch.layout), batch.layout)
