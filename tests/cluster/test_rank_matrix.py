"""The full matrices of which tests/integration/test_ranks.py runs a subset, and T5-small under ZeRO-3."""

from itertools import product

import pytest
from support.outputs import get_only_run
from support.rank_cases import (
    CACHE_GB,
    IDLE_EXPERTS,
    PRETRAINED,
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
    read_max_weight_bytes,
)

from dist_glue.methods.registry import METHODS
from dist_glue.runs.records import RunRecord

RANK_COUNTS, STAGES = (1, 2, 3), (0, 1, 2, 3)
METHODS_BY_CASE = {
    "methods-stage2": list(METHODS),
    "methods-stage3": list(METHODS),
    "offload-stage2": ["sherl", "full"],
    "offload-stage3": ["sherl", "full"],
    "checkpointing": ["full", "lora"],
}
RESUMED_METHODS = ("sherl", "mp-ismoe-sherl", "lora", "full")


def create_cases(rank_count, root):
    pretrained = PRETRAINED | {"zero": 3 if rank_count > 1 else 0}
    cases = create_stage_cases(product(STAGES, CACHE_GB))
    cases |= create_method_cases(root, rank_count, METHODS_BY_CASE, RESUMED_METHODS)
    if rank_count != 2:
        cases["pretrained"] = pretrained
    if rank_count != 3:
        cases["pretrained-8-bit"] = pretrained | {"backbone_bits": 8, "max_steps": 1}
        cases["pretrained-lora"] = pretrained | {"method": "lora", "max_steps": 3}
        cases["idle-experts"] = IDLE_EXPERTS | {"zero": 3}
    return cases


@pytest.fixture(scope="module")
def output_root(tmp_path_factory, tiny_model, synthetic_glue):
    return launch_all_rank_counts(tmp_path_factory.mktemp("rank-matrix"), create_cases, tiny_model, synthetic_glue)


@pytest.mark.parametrize(("rank_count", "stage", "cache"), list(product(RANK_COUNTS, STAGES, CACHE_GB)))
def test_losses_match_for_every_rank_count_stage_and_cache_size(output_root, rank_count, stage, cache):
    assert_matches_one_rank(output_root, rank_count, stage, cache)


@pytest.mark.parametrize(("case", "method"), list_trained_methods(METHODS_BY_CASE))
def test_losses_of_every_method_match_on_two_ranks(output_root, case, method):
    assert_method_matches_one_rank(output_root, case, method)


def test_losses_match_with_idle_experts_at_stage_3(output_root):
    assert_close_losses(get_only_run(output_root / "2/idle-experts"), get_only_run(output_root / "1/idle-experts"))


@pytest.mark.parametrize("method", METHODS)
def test_run_saved_at_stage_3_predicts_identically_in_one_process(output_root, synthetic_glue, method):
    assert_loaded_run_predicts_identically(find_run(output_root / "2/methods-stage3", method), synthetic_glue)


@pytest.mark.parametrize("method", ["mp-ismoe-sherl", "mp-ismoe-unipt"])
def test_rows_requantized_at_stage_3_are_restored_on_load(output_root, method):
    assert_requantized_rows_are_loaded(find_run(output_root / "2/methods-stage3", method))


@pytest.mark.parametrize(("rank_count", "method"), list(product((1, 3), RESUMED_METHODS)))
def test_run_stopped_on_two_sharded_ranks_resumes_on_other_rank_count(output_root, rank_count, method):
    assert_resumed_run_matches(output_root, rank_count, method)


def test_t5_small_losses_match_on_three_sharded_ranks(output_root):
    assert_close_losses(get_only_run(output_root / "3/pretrained"), get_only_run(output_root / "1/pretrained"))


def test_each_of_two_ranks_stores_half_of_8_bit_backbone(output_root):
    assert_two_ranks_halve_t5_small(output_root, "pretrained-8-bit", bytes_per_weight=1)


def test_sharded_lora_retains_no_prefetched_weights_in_any_phase(output_root):
    one_rank, two_ranks = output_root / "1/pretrained-lora", output_root / "2/pretrained-lora"
    trainable_bytes = 4 * RunRecord.load(get_only_run(one_rank)).trainable_params  # each rank has an unsharded copy
    assert read_max_weight_bytes(two_ranks) <= 0.51 * read_max_weight_bytes(one_rank) + trainable_bytes
