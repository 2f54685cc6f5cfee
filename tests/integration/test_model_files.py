"""A backbone's files: the layouts that load, what identifies them, and the hub."""

import json
import os
import shutil
import time
from itertools import repeat
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file
from support.launching import SMALL
from support.mock_hub import REPOSITORY, serve_hub
from support.networks import load_reference_t5
from tokenizers import ByteLevelBPETokenizer

from dist_glue import api, export
from dist_glue.errors import UserError
from dist_glue.models.loading import PretrainedWeights

NORM = "encoder.final_layer_norm"
TEXTS = ["the film was good", "not a bit of it"]
JOB = {"tasks": "sample", "max_train_examples": 8, "max_eval_examples": 4, "max_steps": 1, "precision": "fp32"}


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with serve_hub() as server:
        server.commit_directory(tiny_model)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # the client's backoff
        yield server


def edit_json(path, edit):
    contents = json.loads(path.read_text())
    edit(contents)
    path.write_text(json.dumps(contents))


def modify_weights(path, output_path=None):
    save_file({key: tensor + 1 for key, tensor in load_file(path).items()}, output_path or path, {"format": "pt"})


def replace_file(path):
    modify_weights(path, temporary_path := path.with_suffix(".new"))
    temporary_path.replace(path)


def rewrite_in_place_with_same_mtime(path):
    status = path.stat()
    modify_weights(path, temporary_path := path.with_suffix(".new"))
    with path.open("r+b") as stream:
        stream.write(temporary_path.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [replace_file, rewrite_in_place_with_same_mtime, Path.unlink])
def test_weights_that_change_after_fingerprinting_are_rejected(tiny_model, model_directory, change):
    pretrained = PretrainedWeights(str(model_directory))
    assert pretrained.fingerprint == PretrainedWeights(tiny_model).fingerprint
    previously_loaded = pretrained.load_tensor(NORM)
    change(model_directory / "model.safetensors")
    for load in (lambda: pretrained.load_tensor(NORM), lambda: pretrained.load_rows("shared", [1])):
        with pytest.raises(UserError, match=r"model\.safetensors was changed or removed while it was in use"):
            load()
    assert torch.equal(previously_loaded, PretrainedWeights(tiny_model).load_tensor(NORM))


def test_weights_replaced_by_identical_copy_still_load(tiny_model, model_directory):
    pretrained = PretrainedWeights(str(model_directory))
    assert pretrained.fingerprint == PretrainedWeights(tiny_model).fingerprint
    shutil.copy(Path(tiny_model, "model.safetensors"), model_directory / "copy")
    (model_directory / "copy").replace(model_directory / "model.safetensors")
    assert torch.equal(pretrained.load_tensor(NORM), PretrainedWeights(tiny_model).load_tensor(NORM))


def test_sharded_and_pickled_checkpoints_load_equal_tensors(tiny_model, tmp_path):
    pretrained, model = PretrainedWeights(tiny_model), load_reference_t5(tiny_model)
    model.save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    model.config.save_pretrained(tmp_path / "bin")
    torch.save(model.state_dict(), tmp_path / "bin" / "pytorch_model.bin")
    for directory_name in ("shards", "bin"):
        other = PretrainedWeights(str(tmp_path / directory_name))
        assert other.parameter_count == pretrained.parameter_count
        assert all(
            torch.equal(other.load_tensor(name), pretrained.load_tensor(name)) for name in pretrained.tensor_shapes
        )
    next((tmp_path / "shards").glob("model-00002*")).unlink()
    with pytest.raises(UserError, match="has no shard model-00002"):
        PretrainedWeights(str(tmp_path / "shards")).load_tensor("shared")


@pytest.mark.parametrize("is_zip_format", [True, False])
def test_pickled_tensors_load_from_any_storage_layout(tiny_model, tmp_path, is_zip_format):
    model = load_reference_t5(tiny_model)
    model.config.save_pretrained(tmp_path)
    tensors, prefix = model.state_dict(), "encoder.block.0.layer.0.SelfAttention"
    tensors = type(tensors)([("position_ids", torch.arange(5)), *tensors.items()])
    tensors[f"{prefix}.q.weight"] = tensors[f"{prefix}.q.weight"].T.contiguous().T
    fused = torch.stack([tensors[f"{prefix}.k.weight"], tensors[f"{prefix}.v.weight"]]).half()
    tensors[f"{prefix}.k.weight"], tensors[f"{prefix}.v.weight"] = fused
    tensors[f"{prefix}.o.weight"] = torch.nn.Parameter(tensors[f"{prefix}.o.weight"].bfloat16())
    torch.save(tensors, path := tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip_format)
    pretrained = PretrainedWeights(str(tmp_path))
    for name in pretrained.tensor_shapes:
        expected = tensors[f"{name}.weight"].float()
        assert torch.equal(pretrained.load_tensor(name), expected)
        assert torch.equal(pretrained.load_rows(name, [3, 0]), expected[[3, 0]])
        assert torch.equal(torch.cat([chunk.clone() for _, chunk in pretrained.iterate_chunks(name)]), expected)
    assert str(path) not in Path("/proc/self/maps").read_text()
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(UserError, match=r"pytorch_model\.bin is damaged"):
        PretrainedWeights(str(tmp_path)).load_tensor("shared")


def test_pickle_that_calls_a_function_is_rejected_without_running_it(model_directory, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (model_directory / "model.safetensors").unlink()
    torch.save({"shared.weight": DirectoryCreator()}, model_directory / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"it holds a posix\.mkdir, where only tensors are expected"):
        PretrainedWeights(str(model_directory)).load_tensor("shared")
    assert not (tmp_path / "created").exists()


def test_sequence_classification_checkpoint_loads_as_in_transformers(tiny_model, tmp_path):
    transformers.T5ForSequenceClassification.from_pretrained(tiny_model).save_pretrained(tmp_path)
    assert "classification_head.dense.weight" in load_file(tmp_path / "model.safetensors")
    expected = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path).state_dict()
    pretrained = PretrainedWeights(str(tmp_path))
    assert all(
        torch.equal(pretrained.load_tensor(name), expected[f"{name}.weight"]) for name in pretrained.tensor_shapes
    )
    assert torch.equal(pretrained.load_tensor(pretrained.head_name), expected["lm_head.weight"])


@pytest.mark.parametrize("alias", ["encoder.embed_tokens", "decoder.embed_tokens", "lm_head"])
def test_embedding_loads_from_any_of_its_tied_keys(tiny_model, model_directory, alias):
    tensors = load_file(path := model_directory / "model.safetensors")
    tensors[f"{alias}.weight"] = tensors.pop("shared.weight")
    save_file(tensors, path)
    pretrained = PretrainedWeights(str(model_directory))
    assert pretrained.head_name == "shared" and torch.equal(
        pretrained.load_tensor("shared"), PretrainedWeights(tiny_model).load_tensor("shared")
    )


def test_missing_backbone_key_is_named(model_directory):
    tensors = load_file(path := model_directory / "model.safetensors")
    del tensors[f"{NORM}.weight"]
    save_file(tensors, path)
    with pytest.raises(UserError, match=rf"its weights lack {NORM}$"):
        PretrainedWeights(str(model_directory)).load_tensor("shared")


def test_mt5_trains_and_exports_with_logits_of_transformers(tmp_path):
    torch.manual_seed(0)
    config = transformers.MT5Config(vocab_size=32128, d_model=32, d_kv=8, num_heads=4, d_ff=64, num_layers=2)
    model = transformers.MT5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    # The published layout: a pickle, a SentencePiece file, and an untied head.
    config.save_pretrained(directory := tmp_path / "mt5")
    edit_json(directory / "config.json", lambda fields: fields.update(tie_word_embeddings=False))
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    shutil.copy(hf_hub_download(SMALL, "spiece.model"), directory)
    frozen, full = api.train(**JOB, model=directory, method=["frozen", "full"], backbone_bits=32, output=tmp_path / "o")
    export.main([str(full.folder), "--output", str(tmp_path / "export")])
    task = json.loads((tmp_path / "export/task.json").read_text())
    ids = full.pretrained.tokenizer(task["input"].format_map({full.task.columns[0]: TEXTS[0]}), return_tensors="pt")
    for run, reference in (frozen, model), (full, type(model).from_pretrained(tmp_path / "export")):
        logits = reference.eval()(ids.input_ids, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
        expected = logits[[tokens[0] for _, tokens in task["label_tokens"]]].softmax(0).tolist()
        assert run.compute_probabilities((TEXTS[:1],))[0] == pytest.approx(expected, abs=1e-4)


def test_tokenizer_with_more_tokens_than_embedding_rows_is_rejected(model_directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    tokenizer.add_tokens([f"new_token_{index}" for index in range(29)])
    tokenizer.save_pretrained(model_directory)
    with pytest.raises(UserError, match=r"has 32,129 tokens, but config\.json has vocab_size=32128"):
        _ = PretrainedWeights(str(model_directory)).tokenizer


def test_bpe_tokenizer_trains_and_its_merges_are_fingerprinted(model_directory, tmp_path):
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS * 2, special_tokens=["<pad>", "</s>"], show_progress=False)
    bpe.save(str(path := model_directory / "tokenizer.json"))
    pretrained = PretrainedWeights(str(model_directory))
    assert pretrained.tokenizer(TEXTS[0], add_special_tokens=False).input_ids == bpe.encode(TEXTS[0]).ids
    (model_directory / "tokenizer_config.json").unlink()
    (run,) = api.train(**JOB, model=model_directory, method="frozen", output=tmp_path / "runs")
    assert run.pretrained.tokenizer.eos_token_id == 1
    assert {prediction.value for prediction in run.predict([*TEXTS, "好"])} <= set(run.task.objective.classes)
    edit_json(path, lambda sections: sections["model"]["merges"].reverse())
    assert PretrainedWeights(str(model_directory)).tokenizer_fingerprint != run.pretrained.tokenizer_fingerprint


def edit_score(sections):
    sections["model"]["vocab"][8][1] -= 5


@pytest.mark.parametrize(
    ("filename", "edit"),
    [
        ("tokenizer.json", edit_score),
        ("tokenizer.json", lambda sections: sections.update(normalizer=None)),
        ("tokenizer_config.json", lambda fields: fields.update(eos_token="<pad>")),
    ],
    ids=["score", "normalizer", "special id"],
)
def test_tokenizer_fingerprint_covers_more_than_vocabulary(tiny_model, model_directory, filename, edit):
    edit_json(model_directory / filename, edit)
    original, edited = PretrainedWeights(tiny_model), PretrainedWeights(str(model_directory))
    assert edited.fingerprint == original.fingerprint
    assert edited.tokenizer_fingerprint != original.tokenizer_fingerprint


def test_tokenizer_fingerprint_is_independent_of_location_formatting_and_library_version(tiny_model, model_directory):
    PretrainedWeights(tiny_model).tokenizer.save_pretrained(model_directory)
    edit_json(model_directory / "tokenizer.json", lambda sections: sections.update(version="1.0", padding=None))
    assert (
        PretrainedWeights(str(model_directory)).tokenizer_fingerprint
        == PretrainedWeights(tiny_model).tokenizer_fingerprint
    )
    stored_fingerprint = "e2aa3cb8c6f08aa7ea3871b125eb9c17"
    assert PretrainedWeights(SMALL).tokenizer_fingerprint == stored_fingerprint


def test_saved_run_rejects_edited_tokenizer(model_directory, tmp_path):
    (run,) = api.train(**JOB, model=model_directory, method="frozen", output=tmp_path / "runs")
    assert run.record.revision is None
    edit_json(model_directory / "tokenizer.json", edit_score)
    with pytest.raises(UserError, match=r"the tokenizer of .* differs"):
        api.load(run.folder).predict(TEXTS)


def test_every_file_comes_from_initially_resolved_commit(hub, tiny_model, model_directory):
    pretrained, first_commit = PretrainedWeights(REPOSITORY), hub.main_commit
    modify_weights(model_directory / "model.safetensors")
    edit_json(model_directory / "tokenizer.json", edit_score)
    second_commit = hub.commit_directory(model_directory)
    expected = PretrainedWeights(tiny_model, revision=first_commit)
    assert (pretrained.fingerprint, pretrained.tokenizer_fingerprint) == (
        expected.fingerprint,
        expected.tokenizer_fingerprint,
    )
    assert (pretrained.revision, PretrainedWeights(REPOSITORY).revision, expected.revision) == (
        first_commit,
        second_commit,
        None,
    )


def test_saved_run_loads_its_revision_after_main_has_moved(hub, model_directory, tmp_path, monkeypatch):
    (run,) = api.train(**JOB, model=REPOSITORY, method="frozen", output=tmp_path / "runs")
    expected = run.predict(TEXTS)
    modify_weights(model_directory / "model.safetensors")
    assert hub.commit_directory(model_directory) == PretrainedWeights(REPOSITORY).revision != run.record.revision
    shutil.rmtree(Path(constants.HF_HUB_CACHE, "models--owner--model", "snapshots", run.record.revision))
    assert api.load(run.folder).predict(TEXTS) == expected
    hub.requests.clear()
    assert api.load(run.folder).predict(TEXTS) == expected and not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert api.load(run.folder).predict(TEXTS) == expected
    with pytest.raises(UserError, match=r"no weights .* in the hub's cache .* Unset HF_HUB_OFFLINE"):
        PretrainedWeights(REPOSITORY).load_tensor(NORM)


@pytest.mark.parametrize("filename", ["config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize(("method", "status"), [("HEAD", 403), ("GET", 403), ("HEAD", 503), ("GET", 404)])
def test_failed_download_is_reported_and_not_treated_as_missing_file(hub, filename, method, status):
    hub.failures[method, filename] = repeat(status)
    with pytest.raises(UserError) as raised:
        _ = PretrainedWeights(REPOSITORY).fingerprint
    (line,) = str(raised.value).splitlines()
    assert all(part in line for part in (str(status), filename, "Message from the hub"))
    assert ("hf auth login" in line) == (status == 403)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_one_503_is_retried(hub, tiny_model, method):
    hub.failures = {(method, name): iter([503]) for name in ("config.json", "tokenizer.json", "model.safetensors")}
    assert PretrainedWeights(REPOSITORY).fingerprint == PretrainedWeights(tiny_model).fingerprint
    assert not any(list(statuses) for statuses in hub.failures.values())


@pytest.mark.parametrize("sends_error_codes", [True, False], ids=["hub", "mirror"])
def test_sharded_model_needs_every_shard(hub, tiny_v11_model, tmp_path, sends_error_codes):
    model = transformers.T5ForConditionalGeneration.from_pretrained(tiny_v11_model)
    model.save_pretrained(directory := tmp_path / "shards", max_shard_size="1MB")
    hub.commit_directory(directory)
    hub.sends_error_codes = sends_error_codes
    head_shard = json.loads((directory / "model.safetensors.index.json").read_text())["weight_map"]["lm_head.weight"]
    hub.failures["HEAD", head_shard] = repeat(500)
    with pytest.raises(UserError, match=f"can't download {head_shard}: .*500"):
        _ = PretrainedWeights(REPOSITORY).head_name
    hub.failures.clear()
    pretrained = PretrainedWeights(REPOSITORY)
    assert torch.equal(pretrained.load_tensor(pretrained.head_name), model.lm_head.weight)
