"""The default ZeRO stage."""

import pytest

from dist_glue.methods.loading import load_method_class
from dist_glue.models.loading import PretrainedWeights
from dist_glue.planning.stages import resolve_stage

GIB = 2**30


@pytest.fixture(scope="module")
def large_backbone():
    return PretrainedWeights("google-t5/t5-large").backbone  # only its config.json is fetched


@pytest.mark.parametrize(
    ("method", "rank_count", "device_gib", "expected"),
    [
        ("full", 1, 4, 0),
        ("lora", 2, 80, 0),
        ("sherl", 8, 4, 0),
        ("lora", 2, 2, 3),
        ("frozen", 2, 2, 3),
        ("full", 8, 80, 0),
        ("full", 8, 16, 1),
        ("full", 8, 10, 2),
        ("full", 8, 6, 3),
    ],
)
def test_default_stage_is_lowest_that_fits(large_backbone, method, rank_count, device_gib, expected):
    instance = load_method_class(method)()
    choice = resolve_stage(None, instance, large_backbone, instance.backbone_bits[0], rank_count, device_gib * GIB)
    assert choice.stage == expected
    assert ("one rank" if rank_count == 1 else f"half of a device's {device_gib} GiB") in choice.reason
