"""`plan`'s estimates for the methods that are slowest to profile."""

import pytest
from support.plan_accuracy import estimate_and_measure


@pytest.mark.parametrize(
    ("method", "streams"),
    [*((name, False) for name in ("lora", "mp-ismoe-unipt", "full")), ("lora", True), ("sherl", True)],
)
def test_plan_is_within_15_percent_of_tensor_peak(tmp_path, method, streams):
    estimate, peak, record = estimate_and_measure(method, tmp_path, stream_backbone=streams)
    assert estimate.peak_bytes == pytest.approx(peak, rel=0.15)
    assert estimate.trainable_params == record.trainable_params
