"""Real DeepSpeed ranks. Three launches, of one, two and three ranks, run the cases of every test."""

from itertools import product

import pytest
from support.driver import SPIKE_BYTES
from support.outputs import find_runs, get_only_run, read_csv, read_probabilities
from support.rank_cases import (
    IDLE_EXPERTS,
    PRETRAINED,
    REFERENCE_SETTINGS,
    SMALL_BATCHES,
    assert_close_losses,
    assert_loaded_run_predicts_identically,
    assert_matches_one_rank,
    assert_method_matches_one_rank,
    assert_requantized_rows_are_loaded,
    assert_resumed_run_matches,
    assert_two_ranks_halve_t5_small,
    create_method_cases,
    create_stage_cases,
    find_run,
    launch_all_rank_counts,
    list_trained_methods,
)

from dist_glue.methods.registry import METHODS
from dist_glue.runs.records import PHASES

# By rank count. tests/cluster/test_rank_matrix.py runs every combination.
STAGE_CACHE_PAIRS = {
    1: (*REFERENCE_SETTINGS, (1, "partial"), (2, "full"), (3, "off")),
    2: ((0, "off"), (1, "full"), (2, "partial"), (3, "partial")),
    3: ((1, "off"), (3, "full")),
}
# Every method runs at one stage. The slow tier runs each at both.
STAGE_3_METHODS = ("sherl", "mp-ismoe-sherl", "lora", "full")
CASE_BY_METHOD = {method: "methods-stage3" if method in STAGE_3_METHODS else "methods-stage2" for method in METHODS}
METHODS_BY_CASE = {
    "methods-stage2": [method for method in METHODS if method not in STAGE_3_METHODS],
    "methods-stage3": STAGE_3_METHODS,
    "offload-stage2": ["full"],
    "offload-stage3": ["sherl"],
    "checkpointing": ["lora"],
    "streamed": ["sherl", "prompt"],
    "streamed-stage3": ["mp-ismoe-sherl", "lora"],
}
RESUMED_METHODS = ("mp-ismoe-sherl", "lora")


def create_cases(rank_count, root):
    cases = create_stage_cases(STAGE_CACHE_PAIRS[rank_count])
    cases["dev"] = {"method": "sherl,lora,frozen", "zero": 3, "max_tokens": 1000}
    cases |= create_method_cases(root, rank_count, METHODS_BY_CASE, RESUMED_METHODS)
    if rank_count != 3:
        sharding = {"zero": 3 if rank_count > 1 else 0}
        cases["pretrained"] = PRETRAINED | sharding
        cases["idle-experts"] = IDLE_EXPERTS | {"zero": 2}
        # Too many parameters to be flattened, so ZeRO-3 reduces each block's gradients.
        cases["high-rank"] = SMALL_BATCHES | sharding | {"method": "lora", "set": "rank=256"}
        cases["high-rank-streamed"] = cases["high-rank"] | {"stream_backbone": True}
        cases["paper"] = SMALL_BATCHES | sharding | {"method": "lst", "recipe": "paper", "warmup_steps": 1}
        cases["seeds"] = SMALL_BATCHES | sharding | {"seeds": "0,1", "cache_gb": 0}
    if rank_count == 2:
        cases["spike"] = SMALL_BATCHES | {"fault": ["spike", 1, 2]}
        cases["after-spike"] = SMALL_BATCHES
    return cases


@pytest.fixture(scope="module")
def output_root(tmp_path_factory, tiny_model, synthetic_glue):
    return launch_all_rank_counts(tmp_path_factory.mktemp("ranks"), create_cases, tiny_model, synthetic_glue)


@pytest.mark.parametrize(
    ("rank_count", "stage", "cache"), [(count, *pair) for count, pairs in STAGE_CACHE_PAIRS.items() for pair in pairs]
)
def test_losses_match_across_rank_counts_stages_and_cache_sizes(output_root, rank_count, stage, cache):
    assert_matches_one_rank(output_root, rank_count, stage, cache)


def test_t5_small_losses_match_on_two_sharded_ranks(output_root):
    assert_close_losses(get_only_run(output_root / "2/pretrained"), get_only_run(output_root / "1/pretrained"))


@pytest.mark.parametrize("case", ["high-rank", "high-rank-streamed"])
def test_sharded_lora_parameters_match_on_two_ranks(output_root, case):
    assert_close_losses(get_only_run(output_root / "2" / case), get_only_run(output_root / "1/high-rank"))


def test_each_of_two_ranks_stores_half_of_backbone(output_root):
    assert_two_ranks_halve_t5_small(output_root, "pretrained", bytes_per_weight=2)


@pytest.mark.parametrize("rank_count", [1, 2, 3])
def test_each_dev_row_is_scored_once(output_root, rank_count):
    output_directory, one_rank_runs = output_root / f"{rank_count}/dev", find_runs(output_root / "1/dev")
    for key, directory in find_runs(output_directory).items():
        assert [int(row["row"]) for row in read_csv(directory / "predictions-dev.csv")] == list(range(277))
        assert read_probabilities(directory) == pytest.approx(read_probabilities(one_rank_runs[key]), abs=1e-3)
    row_counts = {(row["split"], row["examples"]) for row in read_csv(output_directory / "metrics.csv")}
    assert row_counts == {("dev", "277"), ("paper_test", "139")}


@pytest.mark.parametrize(("case", "method"), list_trained_methods(METHODS_BY_CASE))
def test_losses_of_every_method_match_on_two_ranks(output_root, case, method):
    assert_method_matches_one_rank(output_root, case, method)


@pytest.mark.parametrize("case", ["idle-experts", "paper"])
def test_losses_match_with_idle_experts_and_fisher_initialization(output_root, case):
    assert_close_losses(get_only_run(output_root / "2" / case), get_only_run(output_root / "1" / case))


def test_losses_match_for_seeds_grouped_on_sharded_backbone(output_root):
    one_rank_runs, two_rank_runs = find_runs(output_root / "1/seeds"), find_runs(output_root / "2/seeds")
    assert len(one_rank_runs) == 2
    for key, directory in one_rank_runs.items():
        assert_close_losses(two_rank_runs[key], directory)


@pytest.mark.parametrize("method", METHODS)
def test_run_saved_by_sharded_ranks_predicts_identically_in_one_process(output_root, synthetic_glue, method):
    assert_loaded_run_predicts_identically(find_run(output_root / "2" / CASE_BY_METHOD[method], method), synthetic_glue)


@pytest.mark.parametrize("method", ["mp-ismoe-sherl", "mp-ismoe-unipt"])
def test_requantized_rows_are_restored_on_load(output_root, method):
    assert_requantized_rows_are_loaded(find_run(output_root / "2" / CASE_BY_METHOD[method], method))


@pytest.mark.parametrize(("rank_count", "method"), list(product((1, 3), RESUMED_METHODS)))
def test_run_stopped_on_two_sharded_ranks_resumes_on_other_rank_count(output_root, rank_count, method):
    assert_resumed_run_matches(output_root, rank_count, method)


def test_temporary_tensor_raises_only_train_peak_of_its_rank(output_root):
    def read_peaks(case):
        rows = read_csv(output_root / "2" / case / "memory.csv")
        return {(row["rank"], row["phase"]): int(row["peak_bytes"]) for row in rows}

    spike_peaks, later_peaks = read_peaks("spike"), read_peaks("after-spike")
    assert set(spike_peaks) == set(product("01", PHASES))
    assert spike_peaks.pop(("1", "train")) - later_peaks["1", "train"] > 0.9 * SPIKE_BYTES
    other_peaks = [*spike_peaks.values(), *later_peaks.values()]
    assert max(other_peaks) - min(other_peaks) < 0.25 * SPIKE_BYTES


def test_log_starts_with_execution_plan_and_has_no_library_messages(output_root):
    log = (output_root / "2.log").read_text()
    first_line, second_line = log.splitlines()[:2]
    assert first_line.startswith("2 ranks on ") and first_line.endswith("global batch 10, fp32 matmuls")
    assert second_line == "sherl: ZeRO stage 0 (as requested), 60 tokens a micro-batch, eager execution"
    assert not any(marker in log for marker in ("Warning", "WARNING", "INFO", "Gloo", "\r"))
