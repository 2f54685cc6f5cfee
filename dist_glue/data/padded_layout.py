"""The counterpart of `SequenceLayout` for one right-padded batch. Its sizes may be symbolic, as in an export."""

import torch
from torch import Tensor

from dist_glue.data.batch_shapes import BatchShape
from dist_glue.data.packing import SequenceLayout


class PaddedLayout(SequenceLayout):
    """Every slot counts as a token, so no tensor's size depends on the mask."""

    def __init__(self, attention_mask: Tensor) -> None:
        (self.row_count, length), self.device = attention_mask.shape, attention_mask.device
        self.token_count = self.row_count * length
        self.shape = BatchShape(self.token_count, ((self.row_count, length),))
        self.attention_masks, self.lengths = [attention_mask], attention_mask.sum(1)
        rows, positions = torch.arange(self.row_count), torch.arange(length)
        self.starts = rows * length
        self.row_of_token = rows[:, None].expand(-1, length).flatten()
        self.position_of_token = positions.expand(self.row_count, -1).flatten()

    def extend_rows(self, added_length: int) -> "PaddedLayout":
        (mask,) = self.attention_masks
        return PaddedLayout(torch.cat([mask.new_ones(self.row_count, added_length), mask], 1))

    def pad(self, packed: Tensor, dim: int = 0) -> list[Tensor]:
        return [packed.unflatten(dim, self.attention_masks[0].shape)]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        return buckets[0].flatten(0, 1)
