"""`export`, checked by loading its output with transformers and peft."""

import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.networks import load_reference_t5
from support.task_files import write_topic_file

from dist_glue import api, export


@pytest.mark.filterwarnings("ignore:.*(lora_bias|tie_word_embeddings)")
@pytest.mark.parametrize("model", ["tiny_model", "tiny_v11_model"])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("full", []),
        ("bitfit", []),
        ("lora", []),
        ("lora", ["target_modules=all-linear", "rank=4"]),
        ("lora", ["bias=all"]),
        ("lora", ["bias=lora_only", "target_modules=k,SelfAttention.o,wo"]),
    ],
)
def test_exported_model_reproduces_probabilities_of_run(request, synthetic_glue, tmp_path, method, options, model):
    model = request.getfixturevalue(model)
    job = {"model": model, "data": synthetic_glue, "tasks": "mnli", "precision": "fp32", "output": tmp_path / "runs"}
    trained, frozen = api.train(**job, method=[method, "frozen"], max_steps=3, lr=0.02, set=options)
    export.main([str(trained.folder), "--output", str(export_directory := tmp_path / "export")])
    reference_model = (
        load_reference_t5(export_directory)
        if method == "full"
        else peft.PeftModel.from_pretrained(load_reference_t5(model), export_directory).eval()
    )
    if method == "lora" and "bias" not in str(options):
        reference_model = reference_model.merge_and_unload()
    card = (export_directory / "README.md").read_text()
    assert trained.record.run_id in card and f"| dev | score | {trained.scores['dev']['score']:.4g} | 10 of" in card
    assert trained.record.data_fingerprint in card and str(tmp_path.parent) not in card
    task = json.loads((export_directory / "task.json").read_text())
    texts = {"hypothesis": "a cat sleeps", "premise": "the moon is green"}
    input_ids = trained.pretrained.tokenizer(task["input"].format(**texts), return_tensors="pt").input_ids
    logits = reference_model(input_ids=input_ids, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
    actual = logits[[tokens[0] for _, tokens in task["label_tokens"]]].softmax(0).tolist()
    columns = tuple([text] for text in texts.values())
    assert actual == pytest.approx(trained.compute_probabilities(columns)[0], abs=1e-5)
    assert actual != pytest.approx(frozen.compute_probabilities(columns)[0], abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("family", ["bert", "mpnet", "llama", "gpt2"])
@pytest.mark.parametrize("method", ["full", "lora", "bitfit"])
def test_exported_backbone_and_linear_head_reproduce_probabilities(create_tiny_backbone, tmp_path, method, family):
    model, train_file = create_tiny_backbone(family), write_topic_file(tmp_path / "train.jsonl", 20)
    job = {"model": model, "train_file": train_file, "precision": "fp32", "output": tmp_path / "runs"}
    (run,) = api.train(**job, method=method, max_steps=4, lr=0.02, calibrate=family == "bert")
    export.main([str(run.folder), "--output", str(directory := tmp_path / "export")])
    task, head = json.loads((directory / "task.json").read_text()), load_file(directory / "head.safetensors")
    inputs = transformers.AutoTokenizer.from_pretrained(directory)("the cat sleeps", return_tensors="pt")

    def compute_probabilities(backbone):
        states = backbone.eval()(**inputs).last_hidden_state[0]
        pooled = torch.nn.functional.layer_norm(
            {"mean": states.mean(0), "lasttoken": states[-1]}[task["pooling"]], (32,)
        )
        probabilities = ((head["weight"] @ pooled + head["bias"]) / task.get("temperature", 1)).softmax(0)
        return probabilities.lerp(torch.tensor(1 / 3), task.get("uniform_weight", 0)).tolist()

    expected = run.compute_probabilities((["the cat sleeps"],))[0]
    pretrained = transformers.AutoModel.from_pretrained(model)
    assert compute_probabilities(pretrained) != pytest.approx(expected, abs=1e-4)
    is_model = method == "full"
    exported = (
        transformers.AutoModel.from_pretrained(directory)
        if is_model
        else peft.PeftModel.from_pretrained(pretrained, directory)
    )
    exported = exported.merge_and_unload() if method == "lora" else exported
    assert compute_probabilities(exported) == pytest.approx(expected, abs=1e-5)
    assert task["labels"] == ["cat", "dog", "moon"]


def test_missing_onnx_package_gets_its_install_command(tiny_model, tmp_path, monkeypatch, capsys):
    (run,) = api.train(model=tiny_model, tasks="sample", method="frozen", max_eval_examples=2, output=tmp_path / "runs")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SystemExit):
        export.main([str(run.folder), "--format", "onnx", "--output", str(tmp_path / "export")])
    assert "-m pip install onnx onnxscript onnxruntime" in capsys.readouterr().err
