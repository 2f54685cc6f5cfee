import pytest
from support.driver import run_case

from dist_glue.features.extractor import FeatureExtractor


@pytest.fixture
def run_job(tiny_model, synthetic_glue, tmp_path):
    """Runs a job on RTE's 21 training rows and 10 held-out rows, in this process. Returns its runs' directories."""

    def run(output_name="runs", **overrides):
        data = {"data": synthetic_glue, "tasks": "rte", "max_eval_examples": 10, "batch_size": 8}
        paths = {"output": tmp_path / output_name, "cache_dir": tmp_path / "cache", "cache_gb": 1}
        return run_case({"model": tiny_model, "max_steps": 4, "precision": "fp32"} | data | paths | overrides)

    return run


@pytest.fixture
def extracted_row_counts(monkeypatch):
    """The row count of each forward pass of a side method's backbone."""
    row_counts, extract_features = [], FeatureExtractor.extract_features

    def count_and_extract(self, dataset, batches, *args, **kwargs):
        row_counts.append(sum(map(len, batches)))
        return extract_features(self, dataset, batches, *args, **kwargs)

    monkeypatch.setattr(FeatureExtractor, "extract_features", count_and_extract)
    return row_counts
