"""Packed rows and their attention buckets."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.networks import create_layout

from dist_glue.data.batch_shapes import compute_exact_shape, compute_rounded_shape


@given(
    st.lists(st.integers(1, 40) | st.sampled_from([32, 300]), min_size=1, max_size=40),
    st.sampled_from([compute_exact_shape, compute_rounded_shape]),
)
@example([32] * 8, compute_rounded_shape)  # no slot is left for a padding token
@example([300] + [5] * 39, compute_rounded_shape)  # two buckets
@settings(derandomize=True, max_examples=100, deadline=None)
def test_padding_and_unpadding_preserve_values_and_gradients_in_any_order(lengths, compute_shape):
    layout = create_layout(lengths, compute_shape)
    packed = torch.arange(layout.token_count, dtype=torch.float32)[:, None].requires_grad_()
    tokens, restored = packed[: sum(lengths)], layout.unpad(layout.pad(packed))[: sum(lengths)]
    assert torch.equal(restored, tokens)
    assert torch.equal(*(torch.autograd.grad(part.square().sum(), packed)[0] for part in (restored, tokens)))
    means = torch.stack([row.mean(0) for row in tokens.split(lengths)])
    assert torch.allclose(layout.compute_row_means(packed)[: len(lengths)], means)
    assert layout.row_of_token[: sum(lengths)].tolist() == np.repeat(range(len(lengths)), lengths).tolist()
    assert layout.position_of_token[: sum(lengths)].tolist() == [index for size in lengths for index in range(size)]


@pytest.mark.parametrize("added_length", [0, 100])
def test_rounded_buckets_are_aligned_for_fused_attention(added_length):
    for length in range(1, 600, 7):
        shape = compute_rounded_shape(np.array([length] + [1 + length // 5] * 99), added_length)
        assert all(size % 8 == 0 for _, size in shape.extend_rows(added_length).buckets)
