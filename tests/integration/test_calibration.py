"""Calibration, the ensemble, class weights and multi-label tasks, in whole jobs on a custom file."""

import json
import shlex

import numpy as np
import pytest
import sklearn.metrics
from support.driver import run_case
from support.outputs import assert_equal_weights, get_only_run, load_weights, read_csv, read_losses
from support.task_files import load_task_data, write_topic_file

from dist_glue import predict, report, train
from dist_glue.api import load
from dist_glue.data import folds
from dist_glue.errors import UserError
from dist_glue.runs.records import RunRecord
from dist_glue.training.trainer import Trainer


@pytest.fixture
def train_topics(create_tiny_backbone, tmp_path):
    def run_job(name="runs", row_count=600, noise=0.0, is_multi_label=False, eval_seed=1, **settings):
        files = {
            "train_file": write_topic_file(tmp_path / "train.jsonl", row_count, 0, noise, is_multi_label),
            "eval_file": write_topic_file(tmp_path / "eval.jsonl", 1000, eval_seed, noise, is_multi_label),
        }
        defaults = {"model": create_tiny_backbone("llama"), "epochs": 2, "batch_size": 50, "precision": "fp32"}
        run_case(defaults | files | {"output": tmp_path / name, "cache_dir": tmp_path / "cache"} | settings)
        return get_only_run(tmp_path / name)

    return run_job


def read_eval_texts(tmp_path, run_directory):
    texts = [json.loads(line)["text"] for line in (tmp_path / "eval.jsonl").read_text().splitlines()]
    return [texts[int(row["row"])] for row in read_csv(run_directory / "predictions-dev.csv")]


@pytest.mark.parametrize(("method", "row_count"), [("sherl", 4000), ("sherl", 600), ("probe", 600)])
def test_probabilities_match_accuracy_on_noisy_labels(train_topics, tmp_path, method, row_count):
    run = load(train_topics(method=method, row_count=row_count, noise=0.3))
    scores = run.scores["dev"]
    assert scores["accuracy"] > 55 and scores["calibration_error"] < 0.08
    rows, predictions = read_csv(run.folder / "predictions-dev.csv"), run.predict(read_eval_texts(tmp_path, run.folder))
    assert [each.probability for each in predictions] == pytest.approx(
        [float(row["probability"]) for row in rows], abs=2e-3
    )


@pytest.mark.parametrize("row_count", [200, 2500])
def test_calibration_rows_are_neither_trained_on_nor_reported(train_topics, monkeypatch, tmp_path, row_count):
    rows_by_trainer, add_targets = {}, Trainer._add_targets

    def record_rows(self, inputs, micro_batch):
        rows_by_trainer.setdefault(self, set()).update(micro_batch.rows.tolist())
        return add_targets(self, inputs, micro_batch)

    monkeypatch.setattr(Trainer, "_add_targets", record_rows)
    record = RunRecord.load(train_topics(row_count=row_count, epochs=1))
    texts = load_task_data(tmp_path / "train.jsonl", eval_file=tmp_path / "eval.jsonl").train.texts[0]
    held_out_count = 0
    for trainer, trained_rows in rows_by_trainer.items():
        held_out_rows = trainer.experiment.held_out_rows
        assert len(trained_rows) + len(held_out_rows) == row_count
        assert not {texts[row] for row in held_out_rows} & {texts[row] for row in trained_rows}
        held_out_count += len(held_out_rows)
    assert record.calibration_examples == held_out_count >= 200
    assert (len(trained_rows) == row_count) == (row_count <= folds.MAX_CROSS_VALIDATED_ROW_COUNT)
    other_eval_record = RunRecord.load(train_topics("other", row_count=row_count, epochs=1, eval_seed=2))
    assert other_eval_record.calibration == record.calibration


@pytest.mark.parametrize("row_count", [600, 2500])
def test_resumed_ensemble_has_equal_weights_and_calibration(train_topics, capsys, row_count):
    expected = train_topics("uninterrupted", row_count=row_count, epochs=3)
    stop_step = len(read_losses(expected)) - 1  # later than the last step of a calibration fold
    stopped = train_topics(row_count=row_count, epochs=3, fault=["stop", 0, stop_step])
    assert not RunRecord.load(stopped).is_finished
    capsys.readouterr()
    assert_equal_weights(train_topics(row_count=row_count, epochs=3), expected)
    assert "calibration fold" not in capsys.readouterr().out
    assert RunRecord.load(stopped).calibration == RunRecord.load(expected).calibration


def test_flags_turn_off_calibration_and_the_ensemble(train_topics):
    directory = train_topics(row_count=60, calibrate=False, ensemble=False)
    assert not RunRecord.load(directory).calibration
    assert not any(key.startswith("pooled_classifier") for key in load_weights(directory))


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "sherl"), ("llama", "probe"), ("t5", "unipt"), ("bert", "lora")]
)
def test_list_cells_train_several_labels(train_topics, create_tiny_backbone, tiny_model, tmp_path, family, method):
    model = tiny_model if family == "t5" else create_tiny_backbone(family)
    settings = {"epochs": 12, "lr": 5e-3} if method == "lora" else {}
    run = load(train_topics(is_multi_label=True, model=model, method=method, **settings))
    rows = read_csv(run.folder / "predictions-dev.csv")
    labels, predictions = (
        [[name in json.loads(row[column]) for name in ("cat", "dog", "moon")] for row in rows]
        for column in ("label", "prediction")
    )
    scores = run.scores["dev"]
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(
            100 * sklearn.metrics.f1_score(labels, predictions, average=average)
        )
    assert scores["score"] == scores["micro_f1"] > 72  # predicting every label scores 67
    assert {sum(row) for row in predictions} >= {1, 2}
    predict.main([str(run.folder), "--input", str(tmp_path / "eval.jsonl"), "--output", str(tmp_path / "out.jsonl")])
    written = [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert np.mean([written[int(row["row"])] == json.loads(row["prediction"]) for row in rows]) > 0.995


@pytest.mark.parametrize("method", ["sherl", "probe"])
def test_balanced_class_weights_raise_the_recall_of_a_rare_class(create_tiny_backbone, tmp_path, method):
    rows = [json.loads(line) for line in write_topic_file(tmp_path / "all.jsonl", 3000).read_text().splitlines()]
    is_rare = np.random.default_rng(0).random(len(rows)) < [0.2 if row["label"] == "cat" else 0.01 for row in rows]
    lines = [
        json.dumps({"text": row["text"], "label": "rare" if rare else "common"})
        for row, rare in zip(rows, is_rare, strict=True)
    ]
    (tmp_path / "rare.jsonl").write_text("\n".join(lines))
    settings = {
        "model": create_tiny_backbone("llama"),
        "train_file": tmp_path / "rare.jsonl",
        "method": method,
        "epochs": 1,
    }
    recalls = []
    for class_weights in (None, "balanced"):
        (directory,) = run_case(settings | {"class_weights": class_weights, "output": tmp_path / "runs"})
        missed_count, found_count = RunRecord.load(directory).confusion["dev"][1]
        recalls.append(found_count / (missed_count + found_count))
    assert recalls[0] < 0.2 and recalls[1] > 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "frozen"}, "can't predict without training, with --model .*. Use --method probe"),
        ({"labels": "digits"}, "has a linear head"),
        ({"max_length": 161}, "--max-length 161 is too long: .* takes 160 tokens"),
        ({"method": "prompt", "set": "length=158"}, "158 of which the method adds"),
        ({"label_separator": ";", "label_kind": "classes"}, "needs --label-kind multi"),
    ],
)
def test_flags_that_the_backbone_lacks_are_rejected(train_topics, settings, message):
    with pytest.raises(UserError, match=message):
        train_topics(row_count=30, **settings)


def test_report_asks_for_probe_where_frozen_cannot_predict(train_topics, tmp_path, capsys):
    train_topics(row_count=30, calibrate=False)
    report.main([str(tmp_path / "runs"), "--no-html"])
    (command,) = (line for line in capsys.readouterr().out.splitlines() if "dist-glue train --method probe" in line)
    train.main(shlex.split(command)[2:])
    capsys.readouterr()
    report.main([str(tmp_path / "runs"), "--no-html"])
    output = capsys.readouterr().out
    assert output.index("probe") < output.index("sherl") and "dist-glue train" not in output
