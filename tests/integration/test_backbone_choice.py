"""The default backbone for --train-file. Tiny models stand in for the three candidates."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.driver import run_case
from support.launching import TESTS_DIRECTORY
from support.outputs import get_only_run
from support.task_files import write_topic_file
from support.tiny_backbones import save_tiny_backbone
from transformers import AutoModel

from dist_glue.config.settings import DEFAULT_MODEL
from dist_glue.runs.records import RunRecord
from dist_glue.runs.stored_runs import StoredRuns
from dist_glue.training import backbone_choice


@pytest.fixture(scope="module")
def constant_model(tmp_path_factory):
    """Its output is the same for all rows of one length."""
    directory = save_tiny_backbone(tmp_path_factory.mktemp("constant"), "bert")
    model = AutoModel.from_pretrained(directory)
    model.get_input_embeddings().weight.data.zero_()
    model.save_pretrained(directory)
    return directory


@pytest.fixture
def train_with_candidates(monkeypatch, tmp_path, tiny_model):
    def train(default_model, sentence_model, multilingual_model=tiny_model, path=None, **settings):
        monkeypatch.setattr(backbone_choice, "DEFAULT_MODEL", default_model)
        monkeypatch.setattr(backbone_choice, "SENTENCE_MODEL", sentence_model)
        monkeypatch.setattr(backbone_choice, "MULTILINGUAL_MODEL", multilingual_model)
        path = path or write_topic_file(tmp_path / "train.jsonl", 300)
        run_case({"train_file": path, "output": tmp_path / "runs", "max_steps": 3, "calibrate": False} | settings)
        return RunRecord.load(get_only_run(tmp_path / "runs"))

    return train


def test_clear_lead_wins_and_a_resumed_run_keeps_it(
    train_with_candidates, constant_model, create_tiny_backbone, monkeypatch, capsys
):
    better_model = create_tiny_backbone("bert")
    record = train_with_candidates(constant_model, better_model, fault=["stop", 0, 2])
    assert (record.model, record.is_finished) == (better_model, False)
    assert (
        f"Backbone: {better_model}, as a cross-validated probe on 160 training rows scores" in capsys.readouterr().out
    )
    monkeypatch.setattr(backbone_choice, "compute_pooled_outputs", lambda *_: pytest.fail("the probe ran again"))
    resumed = train_with_candidates(constant_model, better_model)
    assert (resumed.run_id, resumed.model_choice, resumed.is_finished) == (record.run_id, record.model_choice, True)


def test_tie_keeps_the_default(train_with_candidates, create_tiny_backbone, tmp_path):
    default_model = create_tiny_backbone("bert")
    record = train_with_candidates(default_model, save_tiny_backbone(tmp_path / "copy", "bert"))
    assert record.model == default_model and "probe on 2" in record.model_choice  # the sample grew to every row


def test_unreadable_text_gets_the_multilingual_model(train_with_candidates, create_tiny_backbone, tiny_model, tmp_path):
    rows = [{"text": f"unknown words number{index}", "label": "ab"[index % 2]} for index in range(40)]
    (path := tmp_path / "other.json").write_text(json.dumps(rows))
    record = train_with_candidates(create_tiny_backbone("bert"), create_tiny_backbone("roberta"), path=path)
    assert (record.model, record.model_choice) == (tiny_model, "the English models can't read this text")


def test_method_that_needs_label_words_gets_t5(train_with_candidates, create_tiny_backbone, tiny_model):
    assert train_with_candidates(tiny_model, create_tiny_backbone("bert"), method="frozen").model == tiny_model


def test_unavailable_candidate_is_named_and_skipped(train_with_candidates, create_tiny_backbone, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    assert train_with_candidates(model := create_tiny_backbone("bert"), str(tmp_path / "empty")).model == model
    assert "has no config.json" in "".join(capsys.readouterr())


def test_run_of_an_earlier_format_keeps_t5_large():
    record = RunRecord.load(get_only_run(TESTS_DIRECTORY / "formats/3/stopped"))
    stored_runs = StoredRuns({Path("run"): replace(record, model=DEFAULT_MODEL)})
    assert stored_runs.find_model_choice("another split", record.task) == (DEFAULT_MODEL, None)
    assert stored_runs.find_model_choice(record.data_fingerprint, "another task") is None
