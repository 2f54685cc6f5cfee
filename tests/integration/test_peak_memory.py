"""A run's reported memory does not depend on the runs that preceded it."""

import pytest
from support.launching import launch
from support.outputs import get_only_run

from dist_glue.runs.records import RunRecord


def test_memory_with_warm_cache_matches_cold_cache(tiny_model, tmp_path):
    data = {"tasks": "sample", "max_train_examples": 20, "max_eval_examples": 4, "epochs": 1}
    case = {"model": tiny_model, "method": "unipt", "cache_dir": tmp_path / "cache", "cache_gb": 1} | data
    names = ("cold", "warm")
    launch(1, [case | {"output": tmp_path / name} for name in names])
    records = [RunRecord.load(get_only_run(tmp_path / name)) for name in names]
    cold, warm = ({peak.phase: peak for peak in record.memory} for record in records)
    assert warm["features"].weight_bytes == cold["features"].weight_bytes >= 2 * records[0].backbone_params
    cold_bytes, warm_bytes = (max(peak.peak_bytes for peak in peaks.values()) for peaks in (cold, warm))
    assert warm_bytes == pytest.approx(cold_bytes, rel=0.05)
