"""Jobs with --stream-backbone, and the choices that --device-gb and the free memory make."""

import json
import os
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from support.driver import run_case
from support.interruption import assert_equal_outputs, create_resumable_case, kill_job_during_write
from support.launching import SMALL, format_flags
from support.outputs import assert_equal_weights, read_csv, read_losses, read_probabilities
from support.task_files import write_topic_file

from dist_glue import api, evaluate, plan, predict
from dist_glue.errors import UserError
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.methods.registry import METHODS
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.streaming import StreamedWeightProvider
from dist_glue.runs.records import RunRecord
from dist_glue.runtime.device_memory import GIB, measure_device_memory
from dist_glue.training.trainer import Trainer

STREAMED = {"stream_backbone": True}
SMALL_JOB = {"model": SMALL, "tasks": "sample", "max_train_examples": 16, "max_eval_examples": 4, "max_steps": 1}


@pytest.fixture
def create_case(tiny_model, tmp_path):
    return partial(create_resumable_case, tiny_model, tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [
        *({"method": method} for method in METHODS if method != "full"),
        {"cache_gb": 0},
        {"backbone_dropout": True},
        {"method": "lst", "recipe": "paper", "splits": "dev"},
        {"method": "lora", "checkpointing": False, "backbone_bits": 8},
    ],
    ids=str,
)
def test_streamed_run_equals_resident_run_with_dropout(create_case, overrides):
    (resident,) = run_case(create_case("resident", max_steps=4, **overrides))
    (streamed,) = run_case(create_case("streamed", max_steps=4, **overrides, **STREAMED))
    records = [RunRecord.load(directory) for directory in (resident, streamed)]
    assert [record.execution.get("stream_backbone") for record in records] == [None, "true"]
    is_recomputed = overrides in [{"method": method} for method in ("lora", "adapter", "bitfit", "prompt")]
    assert records[1].execution["checkpointing"] == str(is_recomputed).lower()
    assert len({(record.run_id, record.inference_bytes) for record in records}) == 1
    assert read_losses(streamed) == read_losses(resident)
    assert read_probabilities(streamed) == read_probabilities(resident)
    assert_equal_weights(streamed, resident)


@pytest.mark.parametrize("method", ["lora", "mp-ismoe-sherl"])
def test_killed_streamed_run_resumes_to_equal_weights(create_case, tmp_path, method):
    run_case(create_case("uninterrupted", method=method, **STREAMED))
    kill_job_during_write(create_case("killed", method=method, **STREAMED), "checkpoint", 3)
    run_case(create_case("killed", method=method, **STREAMED))
    assert_equal_outputs(tmp_path / "killed", tmp_path / "uninterrupted")


def overwrite_last_bytes(path):
    with path.open("r+b") as stream:
        stream.seek(-4, os.SEEK_END)
        stream.write(b"\1\2\3\4")


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 1000), overwrite_last_bytes, Path.unlink])
def test_weights_file_that_changes_during_run_is_named_and_run_resumes(tiny_model, tmp_path, monkeypatch, change):
    model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    create_case, run_step = (
        partial(create_resumable_case, model, tmp_path, method="lora", **STREAMED),
        Trainer._run_step,
    )
    run_case(create_case("uninterrupted"))

    def change_and_run_step(trainer):
        if trainer.step == 5:
            change(model / "model.safetensors")
        return run_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"model\.safetensors was changed or removed"):
        patch.setattr(Trainer, "_run_step", change_and_run_step)
        run_case(create_case("interrupted"))
    assert max(tmp_path.glob("interrupted/*/checkpoint-*")).name == "checkpoint-000000004.safetensors"
    shutil.copy(Path(tiny_model, "model.safetensors"), model)
    run_case(create_case("interrupted"))
    assert_equal_outputs(tmp_path / "interrupted", tmp_path / "uninterrupted")


def test_file_truncated_within_a_read_raises_user_error(tmp_path):
    pretrained = PretrainedWeights(str(shutil.copytree(PretrainedWeights(SMALL).paths[0].parent, tmp_path / "model")))
    chunks = pretrained.iterate_chunks("shared")
    next(chunks)
    os.truncate(pretrained.paths[0], 1000)
    with pytest.raises(UserError, match="was changed or removed"):
        next(chunks)


def test_full_is_rejected_with_pointer_to_offload(create_case):
    with pytest.raises(UserError, match=r"--stream-backbone: full trains .* --ds-config zero3_offload"):
        run_case(create_case("runs", method="lora,full", **STREAMED))


@pytest.mark.parametrize("method", ["sherl", "lora"])
def test_smallest_limit_is_named_before_weights_are_needed_and_plan_agrees(tmp_path, capsys, method):
    pretrained, job = PretrainedWeights(SMALL), SMALL_JOB | {"method": method, "output": tmp_path / "runs"}
    without_weights = shutil.ignore_patterns("*.safetensors", "*.bin")
    shutil.copytree(pretrained.paths[0].parent, tmp_path / "model", ignore=without_weights)
    with pytest.raises(UserError, match=r"--device-gb 0\.5: \w+ on .* needs --device-gb ([\d.]+) or more") as raised:
        run_case(job | {"model": tmp_path / "model", "device_gb": 0.5})
    smallest_gb = float(re.findall(r"needs --device-gb ([\d.]+)", str(raised.value))[0])
    with pytest.raises(UserError, match=f"needs --device-gb {smallest_gb} or more"):
        run_case(job | {"device_gb": smallest_gb - 0.011})
    assert not job["output"].exists()

    job |= {"device_gb": smallest_gb, "cache_gb": 0}
    plan.main(format_flags(**job, device_type="cpu"))
    _, header, line, *_ = capsys.readouterr().out.splitlines()
    planned = dict(zip(header.split(), line.replace(",", "").split(), strict=True))
    execution = RunRecord.load(run_case(job)[0]).execution
    assert re.search(r"streamed, as the job would need [\d.]+ GiB and --device-gb is", capsys.readouterr().out)
    assert (planned["stream"], planned["fits"], float(planned["needs"])) == ("yes", "yes", smallest_gb)
    assert planned["tokens"] == execution["max_tokens"]
    assert (planned["recompute"] == "yes") == (execution["checkpointing"] == "true") == (method == "lora")
    if method == "sherl":
        assert int(planned["window"]) == int(execution.get("window_tokens", 4 * int(execution["max_tokens"])))


def test_network_that_reads_tensor_values_is_planned_by_formula(create_case, monkeypatch):
    forward = PeftNetwork.forward

    def forward_with_item(network, batch):
        return (output := forward(network, batch)) + 0 * output.sum().item()

    monkeypatch.setattr(PeftNetwork, "forward", forward_with_item)
    (directory,) = run_case(create_case("runs", method="lora", max_steps=1, device_gb=4))
    assert RunRecord.load(directory).is_finished


def test_smallest_limit_of_any_candidate_backbone_is_named(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("dist_glue.training.backbone_choice.DEFAULT_MODEL", SMALL)
    monkeypatch.setattr("dist_glue.training.backbone_choice.SENTENCE_MODEL", tiny_model)
    with pytest.raises(UserError, match=f"sherl on {tiny_model} needs --device-gb"):
        run_case({"train_file": write_topic_file(tmp_path / "rows.jsonl", 60), "output": tmp_path, "device_gb": 0.5})


def test_flags_that_prevent_fitting_are_named(tmp_path):
    with pytest.raises(UserError, match="with --max-tokens 4096 --no-stream-backbone, needs"):
        run_case(SMALL_JOB | {"output": tmp_path, "device_gb": 0.9, "max_tokens": 4096, "stream_backbone": False})


def test_short_free_memory_turns_streaming_on_and_only_warns(tmp_path, monkeypatch, capsys):
    def measure_short_memory(*arguments):
        return replace(measure_device_memory(*arguments), free_bytes=GIB // 2)

    monkeypatch.setattr("dist_glue.training.execution_plan.measure_device_memory", measure_short_memory)
    (directory,) = run_case(SMALL_JOB | {"output": tmp_path, "cache_gb": 0})
    output = capsys.readouterr()
    assert RunRecord.load(directory).execution["stream_backbone"] == "true"
    assert "the backbone is streamed" in output.out.splitlines()[1] and "the free memory is 0.5" in output.out
    assert re.search(r"warning: sherl on \S+ needs [\d.]+ GiB, and 0\.50 GiB is free", output.err)


@pytest.mark.parametrize("method", ["mp-ismoe-sherl", "lora"])
def test_predict_and_evaluate_stream_with_equal_results(tiny_model, tmp_path, monkeypatch, capsys, method):
    path, load_weight, loaded_names = (
        write_topic_file(tmp_path / "rows.jsonl", 60),
        StreamedWeightProvider.load_weight,
        [],
    )
    job = {"model": tiny_model, "train_file": path, "max_steps": 2, "calibrate": False, "cache_gb": 0}
    (run,) = api.train(**job, method=method, output=tmp_path / "runs")

    def record_load(provider, weight, block_index):
        loaded_names.append(weight.name)
        return load_weight(provider, weight, block_index)

    monkeypatch.setattr(StreamedWeightProvider, "load_weight", record_load)
    results = []
    for flag in ("--no-stream-backbone", "--stream-backbone"):
        assert not loaded_names
        arguments = [str(run.folder), "--input", str(path), "--max-tokens", "256", flag]
        predict.main([*arguments, "--output", str(tmp_path / "p.csv")])
        evaluate.main([*arguments, "--output", str(tmp_path / "e.json")])
        results.append((read_csv(tmp_path / "p.csv"), json.loads((tmp_path / "e.json").read_text())))
    assert loaded_names and results[0] == results[1]
    assert capsys.readouterr().out.count(f"{method}: the backbone is streamed, as requested") == 2
    assert api.load(run, stream_backbone=True).predict(["a cat"]) == run.predict(["a cat"])
    with pytest.raises(UserError, match=r"--device-gb 0\.2: .* needs --device-gb"):
        api.load(run, device_gb=0.2).predict(["a cat"])
