"""The feed-forward layer that skips zero activations, against dense matmuls."""

from dataclasses import replace

import pytest
import torch
from support.launching import SMALL
from support.networks import TEXTS, load_pretrained, pack_rows

from dist_glue.methods.base import BuildContext
from dist_glue.methods.loading import load_method_class
from dist_glue.models import sparse_feed_forward
from dist_glue.models.linear import Linear
from dist_glue.models.sparse_feed_forward import SparsePattern, apply_sparse_feed_forward
from dist_glue.models.weight_formats import FP32_FORMAT, WEIGHT_FORMATS
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.objectives.verbalizer import Verbalizer


def build_t5_small(method_name, skips_zeros, uses_int8=False, **context_fields):
    pretrained = load_pretrained(SMALL)
    method = load_method_class(method_name)().resolve_options(pretrained.backbone)
    loader = WeightLoader.create(pretrained, method.backbone_bits[0], uses_int8, {}, WeightLoader(pretrained).provider)
    context = BuildContext(replace(loader, skips_zeros=skips_zeros), Verbalizer(((4,), (5,))), **context_fields)
    torch.manual_seed(0)
    return method.build(context)


def pack_texts(texts):
    return pack_rows(load_pretrained(SMALL).tokenizer(list(texts)).input_ids)


def compute_gradients(network):
    torch.manual_seed(1)
    output = network(pack_texts(TEXTS))
    output[:, 0].sum().backward()
    parameters = network.get_trainable_parameters().values()
    return output, torch.cat([parameter.grad.flatten() for parameter in parameters if parameter.grad is not None])


@pytest.mark.parametrize("method_name", ["lora", "adapter", "bitfit", "prompt", "full"])
def test_outputs_and_gradients_equal_dense_ones(method_name, monkeypatch):
    expected_output, expected = compute_gradients(build_t5_small(method_name, False, paper_init=True))
    patterns, from_positions = [], SparsePattern.from_positions
    monkeypatch.setattr(SparsePattern, "from_positions", lambda *args: patterns.append(0) or from_positions(*args))
    output, actual = compute_gradients(build_t5_small(method_name, True, paper_init=True))
    assert len(patterns) == 12
    torch.testing.assert_close(output, expected_output, rtol=1e-4, atol=1e-4)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("method_name", ["bitfit", "full"])
def test_recomputation_repeats_the_dropout(method_name):
    networks = (build_t5_small(method_name, True, dropout_p=0.1, checkpointing=flag) for flag in (False, True))
    torch.testing.assert_close(*map(compute_gradients, networks))


@torch.no_grad()
def test_int8_row_is_independent_of_its_batch():
    network = build_t5_small("frozen", True, uses_int8=True).eval()
    alone, outlier = network(pack_texts(TEXTS[:1]))[0], "% ^ & " * 40
    for others in (TEXTS[1:], [outlier], [outlier, *TEXTS] * 3):
        # Attention sums in another order, which can move a few activations to the adjacent code.
        assert network(pack_texts([TEXTS[0], *others]))[0].exp() == pytest.approx(alone.exp(), abs=0.01)


def create_layers(bits=32):
    torch.manual_seed(0)
    weight_format, weights = WEIGHT_FORMATS[bits], (torch.randn(256, 16), torch.ones(16, 256))
    return [Linear("", weight_format.encode(weight), weight_format) for weight in weights]


@pytest.mark.parametrize("bits", WEIGHT_FORMATS)
@pytest.mark.parametrize("max_numpy_thread_count", [0, 1024])
def test_empty_rows_and_nan_are_kept(bits, max_numpy_thread_count, monkeypatch):
    monkeypatch.setattr(sparse_feed_forward, "MAX_NUMPY_THREAD_COUNT", max_numpy_thread_count)
    layers, projected = create_layers(bits), torch.randn(5, 256) - 2
    projected[[0, 4]], projected[2, 7] = -1, torch.nan
    output = apply_sparse_feed_forward(*layers, torch.zeros(5, 16), projected, 0.0)
    torch.testing.assert_close(output, layers[1](projected.relu()), equal_nan=True)
    assert output[2].isnan().all()


def test_dropout_keeps_the_mean():
    projected = (torch.rand(4000, 256) < 0.1).float()
    output = apply_sparse_feed_forward(*create_layers(), torch.zeros(4000, 16), projected, 0.3)[:, 0]
    assert output.mean().item() == pytest.approx(projected.sum(1).mean().item(), rel=0.02)
    assert (output - projected.sum(1)).std().item() == pytest.approx((25.6 * 0.3 / 0.7) ** 0.5, rel=0.1)


def test_dense_activations_are_left_to_dense_matmuls():
    assert apply_sparse_feed_forward(*create_layers(), torch.zeros(5, 16), torch.randn(5, 256), 0.0) is None


def test_column_major_weights_have_the_same_values():
    weight = torch.randn(3, 5)
    stored = replace(FP32_FORMAT, is_column_major=True).encode(weight).values
    assert torch.equal(stored, weight) and stored.T.is_contiguous()
