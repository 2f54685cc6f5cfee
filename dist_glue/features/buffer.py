"""Features on the device, in one tensor whose address CUDA graphs can keep."""

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.packing import SequenceLayout
from dist_glue.features.taps import FEATURE_DTYPE, FeatureConfig, Features, StackLayout, TapWriter

PADDING_OFFSET = 0


class FeatureBuffer:
    """Feature vectors: a padding row, then the cache's device tier, then scratch space.

    A row is contiguous, as in a cache shard: stack by stack, and tap by tap. Its offset is its first vector's index.
    """

    def __init__(self, config: FeatureConfig, device: torch.device) -> None:
        self.config = config
        self.scratch_offset = int(config.count_vectors(np.ones(1, np.int64))[0])
        self.vectors = torch.zeros(self.scratch_offset, config.backbone.hidden_size, dtype=FEATURE_DTYPE, device=device)

    @property
    def scratch_capacity(self) -> int:
        return len(self.vectors) - self.scratch_offset

    def reallocate(self, scratch_capacity: int, added_cache_capacity: int = 0) -> int:
        """Discard the scratch space, and return the offset of the added cache space. The buffer's address changes."""
        kept_count = self.scratch_offset
        self.vectors = self.vectors[:kept_count].clone()  # frees the old scratch space before the new is allocated
        self.scratch_offset += added_cache_capacity
        vectors = self.vectors.new_empty(self.scratch_offset + scratch_capacity, self.vectors.shape[1])
        vectors[:kept_count] = self.vectors
        self.vectors = vectors
        return kept_count

    def gather_features(
        self, layout: SequenceLayout, offsets: Tensor, tap_indices: dict[str, Tensor] | None = None
    ) -> Features:
        """`tap_indices` selects some of each stack's taps."""
        stack_layouts, hidden_states = self.config.create_stack_layouts(layout), {}
        for name, indices in self._compute_indices(stack_layouts, offsets).items():
            indices = indices[tap_indices[name]] if tap_indices else indices
            hidden_states[name] = self.vectors.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        return Features(hidden_states, stack_layouts, layout)

    def create_writer(self, layouts: list[SequenceLayout], offsets: list[Tensor]) -> TapWriter:
        """`layouts` and `offsets` have an entry for each batch."""
        indices_by_batch = []
        for layout, row_offsets in zip(layouts, offsets, strict=True):
            stack_layouts = self.config.create_stack_layouts(layout)
            indices = self._compute_indices(stack_layouts, row_offsets)
            indices_by_batch.append(
                {name: stack_layouts[name].fill_padding(index, PADDING_OFFSET) for name, index in indices.items()}
            )

        def write_tap(batch_index: int, stack_name: str, tap_index: int, states: Tensor) -> None:
            indices = indices_by_batch[batch_index][stack_name][tap_index]
            self.vectors.index_copy_(0, indices.flatten(), states.flatten(0, -2))

        return write_tap

    def _compute_indices(self, stack_layouts: dict[str, StackLayout], offsets: Tensor) -> dict[str, Tensor]:
        indices = {}
        for name, tap_count in self.config.tap_counts.items():
            indices[name] = stack_layouts[name].compute_storage_indices(offsets, tap_count)
            offsets = offsets + tap_count * stack_layouts[name].lengths
        return indices
