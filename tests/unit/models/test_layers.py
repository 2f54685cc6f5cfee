"""Linear layers, weight formats and kernels."""

import pytest
import torch

from dist_glue.models.kernels import apply_dropout
from dist_glue.models.linear import Linear, apply_linears
from dist_glue.models.weight_formats import FP32_FORMAT, WEIGHT_FORMATS, StoredWeight


def test_linear_subclass_keeps_overridden_forward():
    class DoubledLinear(Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    weight, x = torch.randn(4, 3), torch.randn(5, 3)
    layers = [layer_class("name", StoredWeight(weight), FP32_FORMAT) for layer_class in (Linear, DoubledLinear)]
    torch.testing.assert_close(apply_linears(layers, x), torch.cat([x @ weight.T, 2 * x @ weight.T], -1))


def test_quantization_follows_paper_formula_and_preserves_constant_rows():
    weight = torch.cat([torch.randn(5, 64), torch.rand(1, 64) + 3, torch.full((1, 64), -2.5), torch.zeros(1, 64)])
    stored = WEIGHT_FORMATS[8].encode(weight)
    for row, codes in zip(weight[:6], stored.values, strict=False):
        step = (row.max() - row.min()) / 255
        assert torch.equal(codes.float(), ((row / step).round() + (255 - row.max() / step).round()).clamp(0, 255))
    dequantized = WEIGHT_FORMATS[8].dequantize(stored)
    assert ((dequantized - weight).abs() <= stored.scale).all()
    assert torch.equal(dequantized[6:], weight[6:])


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS.values(), ids=lambda weight_format: weight_format.name)
def test_weight_format_counts_its_bytes_and_looks_up_rows(weight_format):
    stored, indices = weight_format.encode(torch.randn(7, 16)), torch.tensor([3, 0, 3])
    assert weight_format.count_bytes((7, 16)) == sum(part.nbytes for part in stored if part is not None)
    assert torch.equal(weight_format.lookup_rows(stored, indices), weight_format.dequantize(stored)[indices].float())


@pytest.mark.parametrize(("mode", "shape"), [("linear", (3, 2, 6)), ("keys", (2, 3, 4)), ("values", (2, 3, 6))])
def test_linear_gradients_match_autograd(mode, shape):
    weight, x = torch.randn(8, 6, requires_grad=True), torch.randn(shape, requires_grad=True)
    equations = {"keys": "hnk,hkd->hnd", "values": "hnd,hkd->hnk"}
    expected = x @ weight.T if mode == "linear" else torch.einsum(equations[mode], x, weight.view(2, 4, 6))
    layer = Linear("name", StoredWeight(weight.detach().clone()), FP32_FORMAT, trainable=True)
    actual_gradients = torch.autograd.grad(layer(x, mode).square().sum(), [x, layer.weight])
    torch.testing.assert_close(actual_gradients, torch.autograd.grad(expected.square().sum(), [x, weight]))


def test_dropout_zeroes_expected_fraction_and_preserves_mean():
    torch.manual_seed(0)
    output = apply_dropout(torch.ones(1001, 999), 0.1, training=True)
    assert (output == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert output.mean() == pytest.approx(1, abs=0.002)
