"""Jobs apply Accelerate's and DeepSpeed's files, and leave the caller's process state unchanged."""

import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from support.accelerate_launching import (
    AUTO_DS_CONFIG,
    create_case,
    run_accelerate_driver,
    write_accelerate_config,
    write_ds_config,
)
from support.driver import run_case
from support.launching import EXACT
from support.outputs import find_runs, get_only_run, read_losses
from transformers.integrations import is_deepspeed_zero3_enabled

from dist_glue import api
from dist_glue.training.trainer import Trainer


@pytest.fixture
def case(tiny_model, tmp_path):
    return create_case(tiny_model, tmp_path / "runs")


def test_job_leaves_generator_accelerator_and_transformers_unchanged(case, monkeypatch):
    for state_class in (PartialState, AcceleratorState, GradientState):
        monkeypatch.setattr(state_class, "_shared_state", {})
    with monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
        accelerator = Accelerator()
    accelerator_state, generator_state = dict(vars(accelerator.state)), torch.get_rng_state()
    run_case(case | {"zero": 3, "method": "lora"})
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert vars(AcceleratorState()) == accelerator_state
    assert not is_deepspeed_zero3_enabled()
    assert not [name for name in os.environ if name.startswith("ACCELERATE_")]


def test_concurrent_calls_match_sequential_weights(case, tmp_path):
    cases = [case | {"output": tmp_path / name} for name in ("sequential", "first", "second")]
    run_case(cases[0])
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_case, cases[1:]))
    expected, *actual = (load_file(get_only_run(case["output"]) / "weights.safetensors") for case in cases)
    torch.testing.assert_close(actual, [expected] * 2, rtol=0, atol=0)


def test_first_prediction_waits_for_job_in_another_thread(case, tmp_path, monkeypatch):
    """Building a network draws from the generator that the job's dropout uses."""
    run = api.load(*run_case(case))
    run_step, futures = Trainer._run_step, []

    def run_step_during_prediction(trainer):
        if not futures:
            futures.append(pool.submit(run.predict, ["good"]))
            assert not wait(futures, timeout=2).done
        return run_step(trainer)

    monkeypatch.setattr(Trainer, "_run_step", run_step_during_prediction)
    with ThreadPoolExecutor() as pool:
        run_case(case | {"output": tmp_path / "concurrent"})
    assert futures[0].result() == run.predict(["good"])


def test_deepspeed_file_with_auto_values_matches_recipe_losses(case, tmp_path):
    run_case(case | {"zero": 2})
    run_case(case | {"ds_config": write_ds_config(tmp_path, AUTO_DS_CONFIG), "output": tmp_path / "auto"})
    assert read_losses(get_only_run(tmp_path / "auto")) == read_losses(get_only_run(case["output"]))


def test_two_ranks_apply_config_file_and_exchange_no_pickles(case, tmp_path):
    case |= EXACT | {"method": "sherl,full", "max_tokens": 40}
    config_file = write_accelerate_config(
        tmp_path, {"zero_stage": 1, "offload_optimizer_device": "cpu", "zero3_init_flag": True}
    )
    cases = [case | {"output": tmp_path / "stage1"}, case | {"output": tmp_path / "stage3", "zero": 3}]
    states = run_accelerate_driver(tmp_path, ["--config_file", config_file, "--num_cpu_threads_per_process", 1], cases)
    assert len(states) == 2
    for state in states:
        assert set(map(tuple, state["engines"])) == {(1, True, False), (3, True, False)}
        assert (state["store_mode"], state["thread_count"]) == (0o600, 1)
        assert state["master_port"] not in state["remote_ports"]
        assert (state["gathered"], state["broadcast"]) == ([[], [0, 1, 2]], [0.5, 0.5])
    run_case(case)
    for key, expected_directory in find_runs(case["output"]).items():
        for name in ("stage1", "stage3"):
            assert read_losses(find_runs(tmp_path / name)[key]) == pytest.approx(
                read_losses(expected_directory), rel=1e-3
            )
