"""Every method on each main family of backbones: on one rank, on two ZeRO-3 ranks, and reloaded."""

import json
from itertools import product

import pytest
import torch
from support.launching import EXACT, launch
from support.outputs import find_runs, load_weights, read_losses, read_probabilities
from support.rank_cases import SMALL_BATCHES, assert_loaded_run_predicts_identically
from support.task_files import write_topic_file
from support.tiny_backbones import MAIN_FAMILIES

from dist_glue.api import load
from dist_glue.methods.registry import METHODS
from dist_glue.models.layers import MatrixLayer
from dist_glue.runs.records import RunRecord

METHOD_NAMES = [name for name in METHODS if name != "frozen"]
CASES = list(product(MAIN_FAMILIES, METHOD_NAMES))
# Families whose modules ZeRO treats differently: a block that is called three times, and trained relative positions.
OTHER_CASES = [("albert", 3), ("deberta-v2", 3), ("bert", 1), ("mpnet", 2)]
LEARNING_RATE = 3e-3
OTHER_METHODS = "sherl,lora,full"


@pytest.fixture(scope="module")
def output_root(tmp_path_factory, create_tiny_backbone, synthetic_glue):
    root = tmp_path_factory.mktemp("backbones")
    # The tiny models' matrices are below the default persistence threshold, and would stay gathered.
    zero_config = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    (root / "zero3.json").write_text(json.dumps({"zero_optimization": zero_config}))
    common = {
        "data": synthetic_glue,
        "tasks": "rte",
        "batch_size": 10,
        "max_steps": 4,
        "lr": LEARNING_RATE,
        "timeout": 120,
    }

    def create_case(family, stage, methods):
        sharding = {"ds_config": root / "zero3.json"} if stage == 3 else {"zero": stage}
        paths = {
            "model": create_tiny_backbone(family),
            "output": root / f"{family}-{stage}",
            "cache_dir": root / f"cache{stage}",
        }
        return common | EXACT | SMALL_BATCHES | sharding | paths | {"method": methods}

    for rank_count, stage in ((1, 0), (2, 3)):
        cases = [create_case(family, stage, METHOD_NAMES) | {"set": "length=5"} for family in MAIN_FAMILIES]
        launch(
            rank_count, cases + [create_case(family, min(stage, other), OTHER_METHODS) for family, other in OTHER_CASES]
        )
    return root


def assert_matches_one_rank(root, family, stage, method):
    expected, actual = (find_runs(root / f"{family}-{each}")[method, "rte", 0] for each in (0, stage))
    assert len(read_losses(expected)) == (0 if method == "probe" else 4)
    assert read_losses(actual) == pytest.approx(read_losses(expected), rel=1e-3)
    assert read_probabilities(actual) == pytest.approx(read_probabilities(expected), abs=1e-3)
    # Adam moves a weight by about the learning rate in each step, so a missing gradient shows in the mean.
    actual_weights, expected_weights = load_weights(actual), load_weights(expected)
    differences = [(actual_weights[key] - weight).abs().flatten().float() for key, weight in expected_weights.items()]
    assert torch.cat(differences).mean() < 0.03 * LEARNING_RATE or method == "probe"


@pytest.mark.parametrize(("family", "method"), CASES)
def test_two_zero3_ranks_match_one_rank(output_root, family, method):
    assert_matches_one_rank(output_root, family, 3, method)


@pytest.mark.parametrize(("family", "stage"), OTHER_CASES)
def test_other_families_and_stages_match_one_rank(output_root, family, stage):
    for method in OTHER_METHODS.split(","):
        assert_matches_one_rank(output_root, family, stage, method)


@pytest.mark.parametrize(("family", "method"), CASES)
def test_reloaded_run_predicts_the_same_on_an_unchanged_backbone(output_root, synthetic_glue, family, method):
    directory = find_runs(output_root / f"{family}-3")[method, "rte", 0]
    assert_loaded_run_predicts_identically(directory, synthetic_glue)
    if method in ("lora", "adapter", "bitfit", "prompt", "sherl"):
        run = load(directory)
        layers = [layer for layer in run.predictor.network.modules() if isinstance(layer, MatrixLayer)]
        assert layers and not any(layer.weight.requires_grad for layer in layers)
        assert all(torch.equal(layer.weight.float(), run.pretrained.load_tensor(layer.tensor_name)) for layer in layers)


def test_calibrated_runs_on_two_zero3_ranks_match_one_rank(create_tiny_backbone, tiny_model, tmp_path):
    """The first two hold rows out, and the third trains calibration folds."""
    files = {
        row_count: write_topic_file(tmp_path / f"{row_count}.jsonl", row_count, noise=0.2) for row_count in (2300, 700)
    }
    cases = [
        {"model": create_tiny_backbone("bert"), "train_file": files[2300], "method": "sherl,lora,probe"},
        {"model": tiny_model, "train_file": files[2300], "method": "unipt"},
        {"model": create_tiny_backbone("llama"), "train_file": files[700], "method": "mp-ismoe-sherl"},
    ]
    for rank_count, stage in ((1, 0), (2, 3)):
        common = EXACT | {"max_steps": 4, "zero": stage, "output": tmp_path / str(stage), "timeout": 60}
        launch(rank_count, [common | case for case in cases])
    expected_runs, actual_runs = find_runs(tmp_path / "0"), find_runs(tmp_path / "3")
    assert len(actual_runs) == 5
    for key, directory in actual_runs.items():
        actual, expected = RunRecord.load(directory), RunRecord.load(expected_runs[key])
        assert actual.calibration_examples == expected.calibration_examples > 200
        assert read_probabilities(directory) == pytest.approx(read_probabilities(expected_runs[key]), abs=0.03)
