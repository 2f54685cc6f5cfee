"""Rows concatenated without padding. Only attention uses padded tensors, in buckets of similar lengths."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_glue.data.batch_shapes import BatchShape


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return every `range(start, start + length)`, concatenated."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def concatenate(tensors: list[Tensor]) -> Tensor:
    """`torch.cat`, without the copy of a single tensor."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


class SequenceLayout:
    """Maps packed tokens to the slots of the padded buckets.

    Every index is computed on the device from `lengths`, so a CUDA graph replays it for each batch. If `shape` has
    more tokens than the rows, each padding token is paired with a masked slot and gets no gradient.
    """

    def __init__(self, lengths: Tensor, shape: BatchShape) -> None:
        self.lengths, self.shape, self.device = lengths, shape, lengths.device
        self.row_count, self.token_count = shape.row_count, shape.token_count
        self.starts = lengths.cumsum(0) - lengths
        self.attention_masks: list[Tensor] = []  # for each bucket: [rows, length]
        slots, row_counts = [], [row_count for row_count, _ in shape.buckets]
        buckets = zip(lengths.split(row_counts), self.starts.split(row_counts), shape.buckets, strict=True)
        for bucket_lengths, starts, (_, length) in buckets:
            positions = torch.arange(length, device=self.device)
            self.attention_masks.append(positions < bucket_lengths[:, None])
            # A masked slot repeats its row's first token, so it stays finite.
            slots.append((starts[:, None] + positions * self.attention_masks[-1]).flatten())
        self._token_of_slot = concatenate(slots)
        self._slot_mask = concatenate([mask.flatten() for mask in self.attention_masks])
        self._slot_of_token = (~self._slot_mask).byte().argsort(stable=True)[: self.token_count]

    @cached_property
    def token_mask(self) -> Tensor:
        """False for padding tokens."""
        return self._slot_mask[self._slot_of_token]

    @cached_property
    def row_of_token(self) -> Tensor:
        return torch.searchsorted(self.starts, self._token_of_slot[self._slot_of_token], right=True) - 1

    @cached_property
    def position_of_token(self) -> Tensor:
        """The index within the row; 0 for padding tokens."""
        return self._token_of_slot[self._slot_of_token] - self.starts[self.row_of_token]

    @property
    def self_attention_masks(self) -> list[Tensor]:
        """For each bucket, a mask that broadcasts to [rows, queries, keys]."""
        return [mask[:, None] for mask in self.attention_masks]

    def extend_rows(self, added_length: int) -> "SequenceLayout":
        return SequenceLayout(self.lengths + added_length, self.shape.extend_rows(added_length))

    def split_rows(self, values: Tensor) -> list[Tensor]:
        """Split the first dimension, of rows, by bucket."""
        row_counts = [row_count for row_count, _ in self.shape.buckets]
        return list(values.split(row_counts)) if len(row_counts) > 1 else [values]

    def pad(self, packed: Tensor, dim: int = 0) -> list[Tensor]:
        """Unflatten `dim` to [rows, length] for each bucket. The caller must apply `attention_masks`."""
        masks = self.attention_masks
        slots = packed if self.shape.is_dense else _Gather.apply(packed, dim, self._token_of_slot, self._slot_of_token)
        buckets = slots.split([mask.numel() for mask in masks], dim) if len(masks) > 1 else [slots]
        return [bucket.unflatten(dim, mask.shape) for bucket, mask in zip(buckets, masks, strict=True)]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        slots = concatenate([bucket.flatten(0, 1) for bucket in buckets])
        if self.shape.is_dense:
            return slots
        if self.shape.is_padded:
            return _Gather.apply(slots, 0, self._slot_of_token, self._token_or_padding_of_slot)
        return _Gather.apply(slots, 0, self._slot_of_token, self._token_of_slot, self._slot_mask)

    def compute_row_means(self, packed: Tensor) -> Tensor:
        """[tokens, features] to [rows, features]."""
        pairs = zip(self.pad(packed), self.attention_masks, strict=True)
        return concatenate([(bucket * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) for bucket, mask in pairs])

    def expand_rows(self, values: Tensor) -> Tensor:
        """[rows, features] to [tokens, features]."""
        return values.index_select(0, self.row_of_token)

    def compute_storage_indices(self, row_offsets: Tensor, sequence_count: int) -> Tensor:
        """[sequence_count, tokens], where each row stores that many sequences consecutively from its offset on."""
        rows, sequence_indices = self.row_of_token, torch.arange(sequence_count, device=self.device)[:, None]
        return (row_offsets[rows] + self.position_of_token) + sequence_indices * self.lengths[rows]

    def fill_padding(self, values: Tensor, fill_value: int) -> Tensor:
        return values.where(self.token_mask, fill_value)

    @cached_property
    def _token_or_padding_of_slot(self) -> Tensor:
        """Masked slots read the zero gradient of the last padding token, which saves a kernel to mask them."""
        return torch.where(self._slot_mask, self._token_of_slot, self.token_count - 1)


@dataclass(frozen=True)
class DenseLayout:
    """The counterpart of `SequenceLayout` for output positions: rows have one length, and attention is causal."""

    row_count: int
    lengths: int
    device: torch.device

    @property
    def row_of_token(self) -> Tensor:
        return torch.arange(self.row_count, device=self.device).repeat_interleave(self.lengths)

    @property
    def self_attention_masks(self) -> list[Tensor]:
        return [torch.ones(self.lengths, self.lengths, dtype=torch.bool, device=self.device).tril()]

    def pad(self, packed: Tensor, dim: int = 0) -> list[Tensor]:
        return [packed.unflatten(dim, (self.row_count, self.lengths))]

    def unpad(self, buckets: list[Tensor]) -> Tensor:
        return buckets[0].flatten(0, 1)

    def expand_rows(self, values: Tensor) -> Tensor:
        return values[:, None].expand(-1, self.lengths, -1).flatten(0, 1)

    def compute_storage_indices(self, row_offsets: Tensor, sequence_count: int) -> Tensor:
        """[sequence_count, rows, length]"""
        within_row = torch.arange(sequence_count * self.lengths, device=self.device).view(-1, 1, self.lengths)
        return row_offsets[:, None] + within_row

    def fill_padding(self, values: Tensor, fill_value: int) -> Tensor:
        return values


class _Gather(torch.autograd.Function):
    """`index_select` whose backward pass is a gather by `inverse`, several times faster than an atomic scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor, inverse: Tensor, mask: Tensor | None = None) -> Tensor:
        ctx.dim, ctx.inverse, ctx.mask = dim, inverse, mask
        return x.index_select(dim, index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad_input = grad_output.index_select(ctx.dim, ctx.inverse)
        if ctx.mask is not None:
            grad_input.mul_(ctx.mask.view(-1, *[1] * (grad_input.dim() - 1)))
        return grad_input, None, None, None, None


@dataclass(frozen=True)
class PackedBatch:
    input_ids: Tensor
    layout: SequenceLayout
