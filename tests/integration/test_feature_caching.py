"""When jobs read, write and evict the feature cache."""

import itertools
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support.outputs import read_losses

ROW_COUNT = 21 + 10  # training and held-out


def test_features_are_reused_across_epochs_seeds_and_methods_with_same_taps(run_job, extracted_row_counts):
    run_job(method="sherl,lst,unipt", seeds="0,1", max_steps=9)
    assert sum(extracted_row_counts) == ROW_COUNT


@pytest.mark.parametrize(
    "overrides", [{"backbone_bits": 8}, {"precision": "bf16"}, {"max_length": 20}, {"set": "taps=2"}], ids=str
)
def test_changed_feature_setting_misses_cache_and_creates_new_run(run_job, extracted_row_counts, overrides):
    assert run_job() != run_job(**overrides)
    assert sum(extracted_row_counts) == 2 * ROW_COUNT


def test_changed_model_or_data_file_misses_cache_and_creates_new_run(
    run_job, tiny_model, tmp_path, extracted_row_counts
):
    model, data_path = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "custom.csv"
    data_path.write_text("text,label\n" + "".join(f"row number {index},{'ab'[index % 2]}\n" for index in range(30)))
    case = {"model": model, "train_file": data_path, "eval_file": data_path, "tasks": None, "max_eval_examples": None}
    directories = run_job(**case)

    tensors = load_file(model / "model.safetensors")
    tensors["encoder.block.1.layer.1.DenseReluDense.wo.weight"][3, 3] += 1
    save_file(tensors, model / "model.safetensors")
    extracted_row_counts.clear()
    directories += run_job(**case)
    assert sum(extracted_row_counts) >= 30

    data_path.write_text(data_path.read_text().replace("number 7", "number 9"))
    extracted_row_counts.clear()
    directories += run_job(**case)
    assert sum(extracted_row_counts) >= 30 and len(set(directories)) == 3


def test_cache_evicts_oldest_entries_to_stay_within_budget(run_job, tmp_path):
    def read_shard_sizes():
        return {path: path.stat().st_size for path in (tmp_path / "cache").glob("*.taps")}

    run_job()
    older_paths = set(read_shard_sizes())
    run_job(tasks="stsb")
    newer_paths, budget_bytes = read_shard_sizes().keys() - older_paths, sum(read_shard_sizes().values())
    (tmp_path / "cache/notes.txt").write_text("a user's file")
    run_job(tasks="mnli", max_train_examples=8, max_eval_examples=2, cache_gb=budget_bytes / 1e9)
    sizes = read_shard_sizes()
    assert sum(sizes.values()) <= budget_bytes and newer_paths <= sizes.keys() and older_paths - sizes.keys()
    assert (tmp_path / "cache/notes.txt").exists()


def test_caching_stops_when_write_time_exceeds_compute_time(run_job, monkeypatch):
    clock, write_times = itertools.count(), []

    def write_shard(*_):
        write_times.append(next(clock))
        return True

    monkeypatch.setattr("dist_glue.features.cache_writer.perf_counter", lambda: next(clock))
    monkeypatch.setattr("dist_glue.features.cache.FeatureCache.write_shard", write_shard)
    run_job(cache_gb=None, max_tokens=12)
    assert len(write_times) == 3


def test_backbone_dropout_disables_cache(run_job, tmp_path):
    (with_dropout,) = run_job(method="sherl", backbone_dropout=True)
    assert not (tmp_path / "cache").exists()
    assert read_losses(with_dropout) != read_losses(run_job(method="sherl")[0])
