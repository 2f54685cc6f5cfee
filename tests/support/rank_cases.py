"""Jobs whose results must not depend on the rank count, the ZeRO stage or the cache size."""

import json
import shutil

import pytest

from dist_glue.api import load
from dist_glue.data.splits import load_task
from dist_glue.methods.registry import METHODS
from dist_glue.models.linear import Linear
from dist_glue.models.weight_formats import WEIGHT_FORMATS
from dist_glue.models.weight_patches import PATCH_PREFIX
from dist_glue.runs.records import RunRecord
from support.launching import EXACT, SMALL, launch
from support.networks import TRAINED_METHODS
from support.outputs import find_runs, get_only_run, load_weights, read_csv, read_losses, read_probabilities

STEP_COUNT = 5
CACHE_GB = {"off": 0, "partial": 1e-4, "full": 1}
# Several micro-batches for each step, and a short evaluation.
SMALL_BATCHES = {"max_tokens": 60, "max_eval_examples": 6}
PRETRAINED = {"model": SMALL, "tasks": "sample", "max_train_examples": 21, "max_eval_examples": 6, "lr": 1e-3}
# With one row on each rank, the decoder's single position selects two of sixteen experts.
IDLE_EXPERTS = SMALL_BATCHES | {"method": "mp-ismoe-unipt", "set": "experts=16", "batch_size": 2}
# The stage and cache size of the one-rank jobs that `assert_matches_one_rank` compares with.
REFERENCE_SETTINGS = ((0, "off"), (0, "full"))


def launch_all_rank_counts(root, create_cases, model, data):
    """Run `create_cases(rank_count, root)` for each rank count. One and three ranks resume what two stopped."""
    for rank_count in (2, 1, 3):
        if rank_count != 2:
            shutil.copytree(root / "2/stopped", root / f"{rank_count}/stopped")
        _launch_named_cases(root, rank_count, create_cases(rank_count, root), model, data)
    return root


def _launch_named_cases(root, rank_count, cases, model, data):
    """Run `cases` in one launch. Case `name` or `name/suffix` writes to `root/rank_count/name`."""
    # RTE's 21 rows in batches of 10 end in a batch of one row, fewer than the ranks.
    defaults = {"model": model, "data": data, "tasks": "rte", "batch_size": 10, "max_steps": STEP_COUNT, "lr": 3e-3}
    defaults |= EXACT | {"cache_gb": 1, "timeout": 120}
    jobs = []
    for name, case in cases.items():
        directory = root / str(rank_count) / name.split("/")[0]
        jobs.append(defaults | {"output": directory, "cache_dir": directory / "cache"} | case)
    (root / f"{rank_count}.log").write_text(launch(rank_count, jobs))


def create_stage_cases(stage_cache_pairs):
    return {
        f"stage{stage}-{cache}": SMALL_BATCHES | {"zero": stage, "cache_gb": CACHE_GB[cache]}
        for stage, cache in stage_cache_pairs
    }


def create_method_cases(root, rank_count, methods_by_case, resumed_methods):
    """Two ranks run `methods_by_case` and stop `resumed_methods`. One rank runs every method, as the reference."""
    # The tiny model's matrices are below the default persistence threshold, and would stay gathered.
    zero_config = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    fully_sharded = {"ds_config": root / "fully_sharded.json"}
    fully_sharded["ds_config"].write_text(json.dumps({"zero_optimization": zero_config}))
    if rank_count == 1:
        cases = {"methods": {"method": list(METHODS)}, "stopped": {"method": resumed_methods}}
    elif rank_count == 3:
        cases = {"stopped": {"method": resumed_methods, "zero": 2}}
    else:
        settings_by_case = {
            "methods-stage2": {"zero": 2},
            "methods-stage3": fully_sharded,
            "offload-stage2": {"ds_config": "zero2_offload"},
            "offload-stage3": {"ds_config": "zero3_offload"},
            "checkpointing": fully_sharded | {"checkpointing": True},
            "streamed": {"stream_backbone": True, "cache_gb": 0},
            "streamed-stage3": fully_sharded | {"stream_backbone": True},
        }
        cases = {name: settings_by_case[name] | {"method": methods} for name, methods in methods_by_case.items()}
        for method in resumed_methods:
            cases[f"stopped/{method}"] = fully_sharded | {"method": method, "fault": ["stop", 1, 4]}
    return {name: SMALL_BATCHES | case for name, case in cases.items()}


def list_trained_methods(methods_by_case):
    return [
        (case, method) for case, methods in methods_by_case.items() for method in methods if method in TRAINED_METHODS
    ]


def find_run(output_directory, method):
    return find_runs(output_directory)[method, "rte", 0]


def assert_close_losses(actual_directory, expected_directory):
    assert len(read_losses(expected_directory)) == STEP_COUNT
    assert read_losses(actual_directory) == pytest.approx(read_losses(expected_directory), rel=1e-3)


def assert_matches_one_rank(root, rank_count, stage, cache):
    output_directory = root / f"{rank_count}/stage{stage}-{cache}"
    actual, expected = get_only_run(output_directory), get_only_run(root / "1/stage0-off")
    record = RunRecord.load(actual)
    assert (record.world_size, record.zero_stage, record.run_id) == (rank_count, stage, RunRecord.load(expected).run_id)
    assert_close_losses(actual, expected)
    cached_bytes, total_bytes = _count_cached_bytes(output_directory), _count_cached_bytes(root / "1/stage0-full")
    if cache == "partial":
        assert 0 < cached_bytes <= CACHE_GB["partial"] * 1e9 < total_bytes
    else:
        assert cached_bytes == {"off": 0, "full": total_bytes}[cache]


def assert_method_matches_one_rank(root, case, method):
    assert_close_losses(find_run(root / "2" / case, method), find_run(root / "1/methods", method))


def assert_loaded_run_predicts_identically(directory, glue_directory):
    run, data = load(directory), load_task("rte", glue_directory, ("dev", "paper_test"), None, 6)
    predictions = run.predict(list(zip(*data.eval_examples.select_rows(data.splits["dev"]).texts, strict=True)))
    expected_labels = [row["prediction"] for row in read_csv(directory / "predictions-dev.csv")]
    assert [prediction.value for prediction in predictions] == expected_labels
    probabilities = [prediction.probability for prediction in predictions]
    assert probabilities == pytest.approx(read_probabilities(directory), abs=1e-4)
    saved_shapes = {key: tensor.shape for key, tensor in load_weights(directory).items()}
    assert all(shape.numel() for shape in saved_shapes.values())
    network = run.predictor.network
    tensors = network.get_trainable_parameters() | network.get_fitted_tensors()
    expected_shapes = {key: tensor.shape for key, tensor in tensors.items()}
    assert {key: shape for key, shape in saved_shapes.items() if not key.startswith(PATCH_PREFIX)} == expected_shapes


def assert_requantized_rows_are_loaded(directory):
    run, uint8_format = load(directory), WEIGHT_FORMATS[8]
    models = (run.predictor.loader.extractor.load_model(), run.predictor.network)
    layers = [layer for model in models for layer in model.modules() if isinstance(layer, Linear)]
    for layer in layers:
        original = uint8_format.encode(run.pretrained.load_tensor(layer.tensor_name))
        assert (layer.scale != original.scale).sum() == round(0.1 * layer.row_count)
        difference = uint8_format.dequantize(layer.stored_weight) - uint8_format.dequantize(original)
        assert difference.abs().max() < 4 * original.scale.max()
    assert len(layers) >= 48


def assert_resumed_run_matches(root, rank_count, method):
    stopped = find_run(root / "2/stopped", method)
    resumed = find_run(root / f"{rank_count}/stopped", method)
    assert not RunRecord.load(stopped).is_finished and len(read_losses(stopped)) == 4
    assert f"Resuming at step 4: {resumed}" in (root / f"{rank_count}.log").read_text()
    assert read_losses(resumed)[:4] == read_losses(stopped)
    uninterrupted = find_run(root / "1/methods", method)
    assert_close_losses(resumed, uninterrupted)
    # These depend on the last step, which used the restored optimizer state.
    assert read_probabilities(resumed) == pytest.approx(read_probabilities(uninterrupted), abs=2e-4)


def read_max_weight_bytes(output_directory):
    return max(int(row["weight_bytes"]) for row in read_csv(output_directory / "memory.csv"))


def assert_two_ranks_halve_t5_small(root, name, bytes_per_weight):
    one_rank_bytes, two_rank_bytes = (read_max_weight_bytes(root / str(count) / name) for count in (1, 2))
    backbone_bytes, last_block_bytes = 60_506_624 * bytes_per_weight, 4_194_304 * bytes_per_weight
    unsharded_bytes = one_rank_bytes - backbone_bytes
    # The margin is for SHERL's 2.4 MB and the scales of 8-bit rows.
    assert last_block_bytes < unsharded_bytes < last_block_bytes + 3.5e6
    assert two_rank_bytes - unsharded_bytes == pytest.approx(backbone_bytes / 2, rel=0.05)


def _count_cached_bytes(output_directory):
    return sum(path.stat().st_size for path in output_directory.glob("cache/*.taps"))
