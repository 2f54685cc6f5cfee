"""A method's peak memory does not depend on the runs that preceded it in the process."""

import pytest
from support.launching import SMALL, launch
from support.outputs import find_runs

from dist_glue.runs.records import PHASES, RunRecord

METHODS = ("frozen", "sherl", "unipt")


@pytest.fixture(scope="module")
def peaks_by_order(tmp_path_factory):
    """The peaks by method and phase, for each order of METHODS, in a new interpreter with an empty cache."""
    results = []
    for methods in (METHODS, METHODS[::-1]):
        directory = tmp_path_factory.mktemp("order")
        data = {"tasks": "sample", "max_train_examples": 200, "max_eval_examples": 40, "epochs": 1}
        paths = {"output": directory / "runs", "cache_dir": directory / "cache", "cache_gb": 1}
        launch(1, [{"model": SMALL, "method": methods, **data, **paths}], fresh_interpreter=True)
        records = map(RunRecord.load, find_runs(directory / "runs").values())
        results.append({(record.method, peak.phase): peak for record in records for peak in record.memory})
    return results


@pytest.mark.parametrize("method", METHODS)
def test_peak_agrees_within_five_percent_in_either_order(peaks_by_order, method):
    first, second = (max(peaks[method, phase].peak_bytes for phase in PHASES) for peaks in peaks_by_order)
    assert first == pytest.approx(second, rel=0.05)


def test_weight_bytes_include_backbone_with_warm_cache(peaks_by_order):
    warm, cold = (peaks["unipt", "features"] for peaks in peaks_by_order)
    assert warm.weight_bytes == cold.weight_bytes > 100e6
