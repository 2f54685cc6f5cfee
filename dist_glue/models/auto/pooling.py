"""Reduces each row's token states to one vector."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_glue.data.packing import SequenceLayout, concatenate


def _pool_last_token(states: Tensor, mask: Tensor) -> Tensor:
    return states.gather(1, (mask.sum(1) - 1)[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]


# By sentence-transformers' names. Each maps [rows, length, hidden_size] and its mask to [rows, hidden_size].
POOLING_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.where(mask[..., None], -torch.inf).amax(1),
    "lasttoken": _pool_last_token,
}


def pool_rows(mode: str, hidden_states: Tensor, layout: SequenceLayout, skipped_count: int = 0) -> Tensor:
    """Return [rows, 1, hidden_size]. The first `skipped_count` tokens of each row are left out."""
    buckets = zip(layout.pad(hidden_states.float()), layout.attention_masks, strict=True)
    pool = POOLING_FUNCTIONS[mode]
    return concatenate([pool(states[:, skipped_count:], mask[:, skipped_count:]) for states, mask in buckets])[:, None]
