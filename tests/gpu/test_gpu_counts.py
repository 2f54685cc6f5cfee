"""What the host issues in a step at a GPU's default settings, counted on the simulated device with GLUE's lengths."""

import itertools

import numpy as np
import pytest
from support.gpu_support import launch_gpu_cases
from support.networks import SIDE_METHODS, TRAINED_METHODS

from benchmarks.synthetic import create_random_glue, create_random_model, get_row_lengths
from dist_glue.data.sampler import TokenBatchSampler, create_epoch_batches
from dist_glue.models.device_profiles import GPU_PROFILE

TASKS = ("cola", "mrpc")
MAX_HOST_OPERATIONS, MAX_GRAPHS = 150, 12
STEP_CASES = list(itertools.product(TRAINED_METHODS, TASKS))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """`t5-deep` has T5-large's 24 layers. Complete epochs use `t5-tiny`, as batch shapes don't depend on layers."""
    root = tmp_path_factory.mktemp("counts")
    job = {"data": create_random_glue(root / "glue"), "max_eval_examples": 4, "splits": "dev", "computes_values": False}
    deep = job | {"model": create_random_model("t5-deep", root), "max_train_examples": 100, "max_steps": 3}
    cases = {f"{method}-{task}": deep | {"method": method, "tasks": task} for method, task in STEP_CASES}
    for task in TASKS:
        for method in ("mp-ismoe-sherl", "mp-ismoe-unipt"):
            cases[f"{method}-{task}"] |= {"set": "requantise_percent=0"}  # it runs between steps, once in a run
        # The published form, which has the most tokens, and like the others one batch of the 100 rows.
        cases[f"prompt-{task}"] |= {"set": ["length=100", "head_lr=0"]}
        epoch = job | {"model": create_random_model("t5-tiny", root), "method": "sherl", "tasks": task, "epochs": 1}
        cases |= {f"cached-{task}": epoch, f"uncached-{task}": epoch | {"cache_gb": 0}}
    cases["peer"] = {"model": deep["model"], "method": "lora", "counts_peer": True, "computes_values": False}
    cases["synchronization"] = deep | {"model": epoch["model"], "tasks": "cola", "defect": "synchronization"}
    return launch_gpu_cases(root, cases)


def is_within_limits(step):
    return step["operations"] <= MAX_HOST_OPERATIONS and step["synchronizations in dist_glue"] == 1


@pytest.mark.parametrize(("method", "task"), STEP_CASES)
def test_step_issues_few_operations_and_one_synchronization(outcomes, method, task):
    step = outcomes[f"{method}-{task}"].steps[-1]
    assert is_within_limits(step) and step["replays"] and not step["captures"]
    assert step["collectives"] == 1  # DeepSpeed's, of the gradient's norm
    assert method not in SIDE_METHODS or step["replays"] == 1


@pytest.mark.parametrize(
    "name", [f"{cache}-{task}" for cache, task in itertools.product(("cached", "uncached"), TASKS)]
)
def test_epoch_with_features_needs_few_graphs(outcomes, name):
    outcome = outcomes[name]
    assert 0 < outcome.totals["captures"] <= MAX_GRAPHS
    # A window of features whose shape is new, and so rare, is computed eagerly.
    assert sum(map(is_within_limits, outcome.steps)) >= 0.85 * len(outcome.steps)


@pytest.mark.parametrize(("task", "added_length"), list(itertools.product(TASKS, (0, 100))))
def test_every_epoch_has_few_training_shapes(task, added_length):
    lengths, sampler = get_row_lengths(task), TokenBatchSampler(0, (0,), GPU_PROFILE.max_tokens)
    for seed, epoch in itertools.product(range(3), range(8)):
        batches = create_epoch_batches(np.arange(len(lengths)), 100, seed, epoch)
        micro_batches = [
            micro_batch for batch in batches for micro_batch in sampler.split_batch(batch, lengths + added_length)
        ]
        shapes = [GPU_PROFILE.compute_shape(lengths[micro_batch.rows], added_length) for micro_batch in micro_batches]
        assert len(set(shapes)) <= MAX_GRAPHS
        assert added_length or np.sum([shape.token_count for shape in shapes]) < 1.15 * lengths.sum()


@pytest.mark.parametrize("task", TASKS)
def test_lora_graph_has_fewer_operations_than_padded_peer(outcomes, task):
    peer_count = outcomes["peer"].totals["peer operations"]
    assert 1000 < outcomes[f"lora-{task}"].steps[-1]["operations in graphs"] <= 0.7 * peer_count


def test_injected_synchronization_is_counted(outcomes):
    assert outcomes["synchronization"].steps[-1]["synchronizations in dist_glue"] == 2
