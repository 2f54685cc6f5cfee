"""The CUDA branches: on the GPU under `make gpu-check`, and otherwise on a simulated one. Nothing is downloaded."""

import itertools

import pytest
import torch
from support.gpu_support import launch_gpu_cases
from support.launching import EXACT, launch
from support.outputs import get_only_run, read_csv, read_losses
from support.tiny_backbones import save_tiny_backbone

from benchmarks.synthetic import create_random_glue, create_random_model
from dist_glue.methods.registry import METHODS
from dist_glue.runs.records import RunRecord

HAS_GPU = torch.cuda.is_available()
TRAINED_METHODS = [name for name in METHODS if name not in ("frozen", "probe")]
STEP_COUNT = 8
EAGER = {"cuda_graphs": False}
# bf16 is emulated on most CPUs, and slowly.
DEFAULT_PRECISION_METHODS = TRAINED_METHODS if HAS_GPU else ["lora", "sherl"]
VARIANTS = {
    "stage1": {"method": "lora", "zero": 1},
    "stage2": {"method": "lora", "zero": 2},
    "stage3": {"method": "lora", "zero": 3},
    "stage3-side": {"method": "sherl", "zero": 3},
    "stage2-full": {"method": "full", "zero": 2},
    "stage3-full": {"method": "full", "zero": 3},
    "offload2": {"method": "lora", "ds_config": "zero2_offload"},
    "offload3": {"method": "sherl", "ds_config": "zero3_offload"},
    "micro-batches": {"method": "lora", "max_tokens": 60},
    "checkpointing": {"method": "lora", "checkpointing": True},
    "no-cache": {"method": "sherl", "cache_gb": 0, "max_tokens": 100},
    "disk-cache": {"method": "sherl", "cache_gb": 1, "defect": "no_device_tier"},
    "partial-tiers": {"method": "sherl", "cache_gb": 1e-4, "max_tokens": 25, "defect": "small_device_tier"},
    "both-tiers": {"method": "sherl", "cache_gb": 1},
    "streamed-lora": {"method": "lora", "stream_backbone": True, "max_tokens": 60},
    "streamed-sherl": {"method": "sherl", "stream_backbone": True, "cache_gb": 0, "max_tokens": 25},
    "streamed-requantized": {"method": "mp-ismoe-sherl", "stream_backbone": True},
    "streamed-stage3": {"method": "adapter", "stream_backbone": True, "zero": 3},
    "limited": {"method": "lora", "device_gb": 1.2},
}
OTHER_BACKBONE_CASES = {
    f"{family}-{method}": (family, method)
    for family, method in (("bert", "sherl"), ("mpnet", "lora"), ("modernbert", "prompt"), ("llama", "full"))
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Three batches an epoch, each with other rows and lengths."""
    root = tmp_path_factory.mktemp("gpu")
    inputs = {
        "model": create_random_model("t5-narrow", root),
        "data": create_random_glue(root / "glue"),
        "tasks": "cola",
    }
    sizes = {"max_train_examples": 21, "max_eval_examples": 8, "batch_size": 7, "max_steps": STEP_COUNT}
    return inputs | sizes | {"lr": 1e-3, "splits": "dev", "precision": "fp32"}


def create_method_settings(method):
    return {"method": method} | ({"set": "length=4"} if method == "prompt" else {})


@pytest.fixture(scope="module")
def cpu_runs(job, tmp_path_factory):
    root = tmp_path_factory.mktemp("cpu")
    cases = [job | EXACT | create_method_settings(name) | {"output": root / name, "cache_gb": 0} for name in METHODS]
    launch(1, cases, CUDA_VISIBLE_DEVICES="")
    return {name: get_only_run(root / name) for name in METHODS}


@pytest.fixture(scope="module")
def outcomes(job, tmp_path_factory):
    cases = {}
    for name in METHODS:
        method = create_method_settings(name)
        cases[f"{name}-exact"] = method | EXACT
        cases[f"{name}-graph"] = method | {"records_gradients": True, "predicts": True}
        cases[f"{name}-eager"] = cases[f"{name}-graph"] | EAGER
    for name in DEFAULT_PRECISION_METHODS:
        cases[f"{name}-bf16"] = create_method_settings(name) | {"dropout": 0, "precision": "auto", "counted_step": 7}
    cases |= {name: EXACT | variant for name, variant in VARIANTS.items()}
    for name, overrides in {
        "buckets": {"method": "unipt", "tasks": "mnli", "max_train_examples": 300, "batch_size": 150, "max_steps": 4},
        "dropout": {"method": "sherl", "backbone_dropout": True, "max_tokens": 30},
        "seeds": {"method": "sherl", "seeds": "0,1", "cache_gb": 0},
        # The simulated graph doesn't replay the generator's state restoration.
        "recomputed": {"method": "lora", "checkpointing": True} | ({} if HAS_GPU else {"dropout": 0}),
        "paper": {"method": "sherl", "recipe": "paper", "warmup_steps": 1},
    }.items():
        cases[f"{name}-graph"] = overrides | {"records_gradients": True}
        cases[f"{name}-eager"] = cases[f"{name}-graph"] | EAGER
    cases["streamed-dropout"] = cases["lora-eager"] | {"stream_backbone": True}
    root = tmp_path_factory.mktemp("backbones")
    for name, (family, method) in OTHER_BACKBONE_CASES.items():
        model = save_tiny_backbone(root / name, family)
        cases[f"{name}-graph"] = create_method_settings(method) | {"model": model, "records_gradients": True}
        cases[f"{name}-graph"] |= {"ensemble": True, "calibrate": name == "bert-sherl", "predicts": True}
        cases[f"{name}-eager"] = cases[f"{name}-graph"] | EAGER
    for defect in ("stale_mask", "device_mismatch", "synchronization", "graph_limit", "invalid_capture"):
        cases[defect] = {"method": "lora", "defect": defect, "records_gradients": True}
    cases["graph_limit"] |= {"max_tokens": 300, "tasks": "mrpc"}
    cases["graph_limit-eager"] = cases["graph_limit"] | EAGER
    cases = {name: job | case for name, case in cases.items()}
    return launch_gpu_cases(tmp_path_factory.mktemp("cases"), cases, launch_count=8 if HAS_GPU else 1)


def have_same_gradients(actual, expected):
    """Compare within the rounding of a GPU's atomic additions, which later steps compound."""
    pairs = list(zip(actual.gradients, expected.gradients, strict=True))
    return (
        all((gradient - reference).norm() <= 1e-3 * reference.norm() for gradient, reference in pairs)
        and pairs[-1][1].norm() > 0
    )


def read_probabilities(run_directory):
    return [float(row["probability"]) for row in read_csv(run_directory / "predictions-dev.csv")]


@pytest.mark.parametrize(
    "name", [*TRAINED_METHODS, "buckets", "dropout", "seeds", "recomputed", "paper", *OTHER_BACKBONE_CASES]
)
def test_replay_on_other_batches_matches_eager_gradients(outcomes, name):
    graph, eager = outcomes[f"{name}-graph"], outcomes[f"{name}-eager"]
    assert "capture failed" not in graph.observations["log"]
    assert any(step["replays"] and not step["captures"] for step in graph.steps) and not eager.totals["replays"]
    assert have_same_gradients(graph, eager)


def test_streamed_blocks_draw_same_masks_and_predict_the_same(outcomes):
    streamed, resident = outcomes["streamed-dropout"], outcomes["lora-eager"]
    assert have_same_gradients(streamed, resident)
    predictions = [outcome.observations["predictions"] for outcome in (streamed, resident)]
    torch.testing.assert_close(*predictions, rtol=0, atol=1e-4)


@pytest.mark.parametrize("method", [*METHODS, *OTHER_BACKBONE_CASES])
def test_replayed_predictions_match_eager_predictions(outcomes, method):
    graph, eager = outcomes[f"{method}-graph"], outcomes[f"{method}-eager"]
    assert graph.totals["replays"] > sum(step["replays"] for step in graph.steps)
    torch.testing.assert_close(graph.observations["predictions"], eager.observations["predictions"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "method"),
    [*((f"{name}-exact", name) for name in METHODS), *((name, case["method"]) for name, case in VARIANTS.items())],
)
def test_gpu_matches_cpu_result(outcomes, cpu_runs, name, method):
    assert outcomes[name].losses == pytest.approx(read_losses(cpu_runs[method]), rel=1e-3)
    expected = read_probabilities(cpu_runs[method])
    assert read_probabilities(outcomes[name].run_directory) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", DEFAULT_PRECISION_METHODS)
def test_default_precision_replays_with_few_host_operations(outcomes, cpu_runs, method):
    outcome = outcomes[f"{method}-bf16"]
    assert outcome.losses == pytest.approx(read_losses(cpu_runs[method]), rel=0.05)
    assert outcome.steps[-1]["replays"] == 1 and 0 < outcome.steps[-1]["operations"] <= 150


@pytest.mark.parametrize(
    ("name", "message", "replays"),
    [
        ("lora-graph", "8,192 tokens a micro-batch, CUDA graphs\n", True),
        ("lora-eager", "eager execution (--no-cuda-graphs)", False),
        ("stage2", "CUDA graphs\n", True),
        ("stage3", "eager execution, as a CUDA graph runs no ZeRO hooks", False),
        ("stage2-full", "eager execution, as a CUDA graph runs no ZeRO hooks", False),
        ("stage3-side", "CUDA graphs, and eager execution of the sharded backbone", True),
        ("streamed-lora", "eager execution, as a CUDA graph reads no files; the backbone is streamed", False),
        ("streamed-sherl", "CUDA graphs, and eager execution of the streamed backbone", True),
    ],
)
def test_first_log_lines_name_executor(outcomes, name, message, replays):
    assert message in "".join(outcomes[name].observations["log"].splitlines(keepends=True)[:2])
    assert bool(outcomes[name].totals["replays"]) == replays


@pytest.mark.parametrize(
    ("name", "on_device", "on_disk"),
    [("sherl-exact", True, False), ("both-tiers", True, True), ("disk-cache", False, True), ("no-cache", False, False)],
)
def test_cache_tiers_follow_flags(outcomes, name, on_device, on_disk):
    record = RunRecord.load(outcomes[name].run_directory)
    assert (int(record.hardware["device_cache_bytes"]) > 0) == on_device
    assert any(outcomes[name].output_directory.glob("cache/*.taps")) == on_disk


def test_run_reads_rows_from_device_disk_and_backbone(outcomes):
    def count_disk_bytes(name):
        return sum(path.stat().st_size for path in outcomes[name].output_directory.glob("cache/*.taps"))

    device_bytes = int(RunRecord.load(outcomes["partial-tiers"].run_directory).hardware["device_cache_bytes"])
    assert 0 < device_bytes < count_disk_bytes("partial-tiers") < count_disk_bytes("both-tiers")


def test_injected_stale_mask_is_detected(outcomes):
    assert outcomes["stale_mask"].totals["replays"]
    assert not have_same_gradients(outcomes["stale_mask"], outcomes["lora-eager"])


def test_injected_device_mismatch_is_detected(outcomes):
    assert ("same device" if HAS_GPU else "DeviceMismatchError") in outcomes["device_mismatch"].raw_observations[
        "error"
    ]


@pytest.mark.parametrize("defect", ["synchronization", "invalid_capture"])
def test_injected_synchronization_fails_capture_and_steps_run_eagerly(outcomes, defect):
    outcome = outcomes[defect]
    assert outcome.observations["log"].count("CUDA graph capture failed") == 1 and not outcome.totals["replays"]
    assert have_same_gradients(outcome, outcomes["lora-eager"])


def test_shapes_over_graph_limit_run_eagerly(outcomes):
    limited = outcomes["graph_limit"]
    assert sum(step["captures"] for step in limited.steps) == 1
    assert 0 < sum(step["replays"] for step in limited.steps) < 2 * STEP_COUNT - 1
    assert have_same_gradients(limited, outcomes["graph_limit-eager"])


@pytest.mark.skipif(not HAS_GPU, reason="needs a real allocator")
def test_reported_peak_includes_graph_pool(outcomes):
    graph, eager = (
        {peak.phase: peak for peak in RunRecord.load(outcomes[name].run_directory).memory}
        for name in ("buckets-graph", "buckets-eager")
    )
    assert all(peak.device == "cuda:0" and 0 < peak.peak_bytes <= peak.reserved_bytes for peak in graph.values())
    # Evaluation allocates little, but the training graphs still hold their pool.
    assert graph["eval"].peak_bytes >= eager["train"].peak_bytes > eager["eval"].peak_bytes


@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_match_cpu_result_with_few_collectives(job, cpu_runs, tmp_path):
    layouts = [*itertools.product(["lora", "sherl", "full"], [None, 2, 3]), ("mp-ismoe-sherl", 3)]
    cases = {f"{method}-{stage}": job | EXACT | {"method": method, "zero": stage} for method, stage in layouts}
    outcomes = launch_gpu_cases(tmp_path, cases, rank_count=2)
    for method, stage in layouts:
        outcome = outcomes[f"{method}-{stage}"]
        assert outcome.losses == pytest.approx(read_losses(cpu_runs[method]), rel=1e-3)
        assert RunRecord.load(outcome.run_directory).zero_stage == (stage or 0)
        if not HAS_GPU:
            assert outcome.steps[-1]["synchronizations in dist_glue"] == 1
    if not HAS_GPU:
        collectives = {name: outcome.steps[-1]["collectives"] for name, outcome in outcomes.items()}
        # The gradient and its norm; from stage 2 on the new weights; at stage 3 each of four blocks in both passes.
        assert [collectives[f"{method}-None"] for method in ("lora", "sherl", "full")] == [2, 2, 2]
        assert [collectives[name] for name in ("lora-2", "sherl-2", "sherl-3")] == [3, 3, 3]
        assert collectives["lora-3"] <= 3 + 2 * 4 + 2
