"""int8 matmuls, against floating-point ones."""

import pytest
import torch
from support.launching import SMALL
from support.networks import TEXTS, load_pretrained, pack_rows

from dist_glue.models import int8_format
from dist_glue.models.factory import LayerFactory
from dist_glue.models.int8_format import Int8Format
from dist_glue.models.weight_formats import FP32_FORMAT
from dist_glue.models.weight_loader import WeightLoader
from dist_glue.models.weight_provider import WeightProvider


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def run_both_passes(weight_format, weights, x):
    stored = [weight_format.encode(weight) for weight in weights]
    output = weight_format.matmul(x, stored, "linear", None)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, weight_format.matmul_transposed(gradient, stored, "linear")


@pytest.mark.parametrize(
    ("input_shape", "row_counts"),
    [
        ((9, 192), (40, 24)),
        ((3, 2, 48), (7,)),
    ],
)
def test_both_passes_are_close_to_fp32(input_shape, row_counts):
    torch.manual_seed(0)
    weights = [torch.randn(count, input_shape[-1]) * (1 + count) for count in row_counts]
    x = torch.randn(input_shape)
    results = (run_both_passes(weight_format, weights, x) for weight_format in (Int8Format(), FP32_FORMAT))
    assert all(0 < compute_relative_error(*pair) < 0.02 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("keeps_packed", [False, True])
def test_kernel_equals_float_product_of_extreme_codes(monkeypatch, keeps_packed):
    """Without VNNI, a sum of two products of 8-bit codes would saturate."""
    torch.manual_seed(0)
    weight, x = (int8_format.rotate_features(torch.randn(count, 256).sign()) for count in (32, 20))
    actual = run_both_passes(Int8Format(keeps_packed), [weight], x)
    monkeypatch.setattr(int8_format, "has_int8_kernels", lambda _: False)
    torch.testing.assert_close(actual, run_both_passes(Int8Format(), [weight], x), rtol=1e-5, atol=1e-4)


def test_outliers_and_zeros_in_other_rows_leave_a_row_unchanged():
    torch.manual_seed(0)
    weight, x = torch.randn(32, 128), torch.randn(8, 128)
    others = x.clone()
    others[1], others[2, 5] = 0, 1e4
    (expected, _), (actual, _) = (run_both_passes(Int8Format(), [weight], inputs) for inputs in (x, others))
    assert torch.equal(actual[0], expected[0]) and not actual[1].any()
    assert compute_relative_error(actual[2], weight @ others[2]) < 0.05


@torch.no_grad()
def test_t5_small_keeps_its_output():
    pretrained = load_pretrained(SMALL)
    loaders = [WeightLoader.create(pretrained, 16, uses_int8, {}, WeightProvider()) for uses_int8 in (True, False)]
    models = [pretrained.backbone.build_model(LayerFactory(loader), 0.0) for loader in loaders]
    outputs = [model([pack_rows(pretrained.tokenizer(TEXTS).input_ids)], torch.tensor([0])) for model in models]
    assert 0 < compute_relative_error(*outputs) < 0.03
    stored_bytes = sum(tensor.nbytes for tensor in (*models[0].parameters(), *models[0].buffers()))
    assert stored_bytes == pytest.approx(loaders[0].backbone_bytes, rel=1e-3)
