"""ONNX exports, served from an environment that has only onnxruntime and tokenizers."""

import json
import re
import subprocess
import sys
import venv

import numpy as np
import pandas as pd
import pytest
from support.launching import ROOT, TESTS_DIRECTORY
from support.markdown import find_code_blocks, run_shell
from support.task_files import write_topic_file

from dist_glue import api, export
from dist_glue.inference import onnx_export
from dist_glue.methods.registry import METHODS

onnxruntime = pytest.importorskip("onnxruntime")

TEXTS = ["cat", " the dog runs under the green moon , never loud ", "a film was good . " * 9, "the river is bad"]
# Every method on T5 and on another family. `topics` and `lists` are custom tasks, calibrated and with an ensemble.
T5_TASKS = {"sherl": "topics", "unipt": "stsb", "lst": "lists", "full": "stsb", "probe": "topics"}
OTHER_CASES = {
    "sherl": ("mpnet", "topics"),
    "lst": ("roberta", "stsb"),
    "unipt": ("llama", "lists"),
    "mp-ismoe-sherl": ("modernbert", "rte"),
    "mp-ismoe-unipt": ("bert", "rte"),
    "full": ("gpt2", "rte"),
    "adapter": ("distilbert", "topics"),
    "lora": ("bert", "rte"),
    "bitfit": ("qwen3", "rte"),
    "prompt": ("roberta", "lists"),
    "probe": ("llama", "topics"),
}
CASES = [("t5", method, T5_TASKS.get(method, "rte")) for method in METHODS]
CASES += [(family, method, task) for method, (family, task) in OTHER_CASES.items()]


@pytest.fixture(scope="module")
def serving_python(tmp_path_factory):
    """Without transformers, a server gets a newer tokenizers than the one that wrote the export."""
    directory = tmp_path_factory.mktemp("serving")
    venv.create(directory)
    python = directory / "bin/python"
    packages = (f"onnxruntime=={onnxruntime.__version__}", "tokenizers==1.0.1")
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *packages], check=True)
    return python


@pytest.fixture
def train_run(create_tiny_backbone, tiny_v11_model, synthetic_glue, tmp_path):
    def train(family, method, task):
        data = {"data": synthetic_glue, "tasks": task, "max_eval_examples": 4}
        if task in ("topics", "lists"):
            data = {
                "train_file": write_topic_file(
                    tmp_path / "train.jsonl", 1400, noise=0.2, is_multi_label=task == "lists"
                )
            }
        model = tiny_v11_model if family == "t5" else create_tiny_backbone(family)
        settings = {"max_steps": 3, "lr": 0.01, "precision": "fp32", "set": "length=3" if method == "prompt" else []}
        return api.train(model=model, method=method, output=tmp_path / "runs", **data, **settings)[0]

    return train


@pytest.mark.parametrize(("family", "method", "task"), CASES)
def test_served_model_gives_the_probabilities_of_the_run(train_run, serving_python, tmp_path, family, method, task):
    run = train_run(family, method, task)
    export.main([str(run.folder), "--format", "onnx", "--output", str(directory := tmp_path / "export")])
    rows = [[text, TEXTS[index - 1]][: len(run.task.prompts)] for index, text in enumerate(TEXTS)]
    batches = [("right", rows[:1]), ("right", rows + rows[:1]), ("left", rows[1:3])]
    command = [serving_python, TESTS_DIRECTORY / "support/onnx_server.py", directory, json.dumps(batches)]
    outputs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for (_, batch), output in zip(batches, outputs, strict=True):
        expected = run.compute_probabilities(
            tuple([text.strip() for text in column] for column in zip(*batch, strict=True))
        )
        assert np.array(output) == pytest.approx(expected, abs=1e-3)
    assert np.ptp(outputs[1], axis=0).max() > 1e-5
    description = json.loads((directory / "task.json").read_text())
    assert description["labels"] == list(run.task.objective.output_values)
    assert description["kind"] == {"stsb": "number", "lists": "multi"}.get(task, "classes")
    assert str(ROOT).encode() not in (directory / "model.onnx").read_bytes()


def test_export_that_fails_its_check_leaves_no_files(train_run, tmp_path, monkeypatch, capsys):
    run = train_run("bert", "probe", "rte")
    monkeypatch.setattr(onnx_export.ServingModel, "_add_token_types", lambda _, input_ids: input_ids)
    with pytest.raises(SystemExit):
        export.main([str(run.folder), "--format", "onnx", "--output", str(tmp_path / "export")])
    assert "differ from the run's" in capsys.readouterr().err and not (tmp_path / "export").exists()


def test_tutorial_goes_from_a_csv_file_to_a_served_model(create_tiny_backbone, serving_python, tmp_path):
    """As written, but with a tiny backbone in place of the choice."""
    for name, animals in (("tickets", ("cat", "dog")), ("next-month", ("cat", "dog", "moon"))):
        rows = pd.read_json(write_topic_file(tmp_path / "rows.jsonl", 2400, animals=animals), lines=True)
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    script = "".join(find_code_blocks(tutorial, "sh"))
    script = script.replace("tickets.csv", f"tickets.csv --model {create_tiny_backbone('bert')}")
    output = run_shell(script, tmp_path)
    assert "never saw these labels: 'moon'" in output and "2 of its 2 classes are kept, and 1 are new" in output
    assert 50 < json.loads((tmp_path / "metrics.json").read_text())["score"] < 75
    (tmp_path / "serve.py").write_text(find_code_blocks(tutorial, "python")[0])
    output = run_shell(f"{serving_python} serve.py", tmp_path)
    assert re.fullmatch(r"((cat|dog|moon) [\d.]+\n){2}", output)
    assert run_shell("sed 's/.compile()//' serve.py | python", tmp_path) == output
