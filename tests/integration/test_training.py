"""Complete jobs in this process, on one rank."""

import copy

import numpy as np
import pytest
import torch
from support.launching import SMALL
from support.outputs import (
    assert_equal_weights,
    find_runs,
    get_only_run,
    load_weights,
    read_csv,
    read_losses,
    read_probabilities,
    read_scalars,
)

from dist_glue.api import load
from dist_glue.data.splits import load_task
from dist_glue.data.tasks import GLUE
from dist_glue.methods.registry import METHODS
from dist_glue.models.label_probe import compute_label_probability
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runs.records import RunRecord
from dist_glue.training.run import Run


@pytest.mark.parametrize(("recipe", "precision"), [("default", "fp32"), ("paper", "bf16")])
def test_every_method_runs_on_t5_v11_for_stsb_and_mnli(run_job, tiny_v11_model, tmp_path, recipe, precision):
    tasks = ("stsb", "mnli")
    run_job(model=tiny_v11_model, method=list(METHODS), tasks=tasks, recipe=recipe, max_steps=2, precision=precision)
    splits = {"selection", "paper_test"} if recipe == "paper" else {"dev", "paper_test"}
    expected = {(method, task, split) for method in METHODS for task in tasks for split in splits}
    expected |= {(method, "mnli", "dev_mismatched") for method in METHODS if recipe == "default"}
    rows = read_csv(tmp_path / "runs/metrics.csv")
    assert {(row["method"], row["task"], row["split"]) for row in rows if row["metric"] == "score"} == expected
    for (method, task, _), directory in find_runs(tmp_path / "runs").items():
        losses = read_losses(directory)
        assert len(losses) == (0 if method in ("frozen", "probe") else 2) and np.isfinite(losses).all()
        predictions = [row["prediction"] for row in read_csv(directory / "predictions-paper_test.csv")]
        if task == "stsb":
            assert all(0 <= float(prediction) <= 5 for prediction in predictions)
        else:
            assert set(predictions) <= set(GLUE["mnli"].objective.classes)


def test_sherl_learns_new_label_words_on_t5_small(run_job):
    data = {"tasks": "sample", "labels": "digits", "max_eval_examples": 100}
    frozen, sherl = run_job(model=SMALL, method="frozen,sherl", max_steps=30, batch_size=20, **data)
    assert load(frozen).scores["dev"]["score"] < 65 and load(sherl).scores["dev"]["score"] > 75


@pytest.mark.parametrize("method", ["sherl", "lst", "unipt"])
def test_grouped_seeds_match_separately_trained_seeds(run_job, extracted_row_counts, method):
    grouped_runs = run_job("grouped", method=method, seeds="0,1,2", cache_gb=0, lr=0.05)
    grouped_row_count = sum(extracted_row_counts)
    separate_runs = run_job("separate", method=method, seeds="2,1,0", cache_gb=0, lr=0.05, seeds_together=1)[::-1]
    assert sum(extracted_row_counts) - grouped_row_count == 3 * grouped_row_count
    for grouped, separate in zip(grouped_runs, separate_runs, strict=True):
        assert_equal_weights(grouped, separate)
    assert read_losses(grouped_runs[0]) != read_losses(grouped_runs[1])


def test_run_is_independent_of_earlier_runs_in_sweep(run_job):
    last_in_sweep = run_job("sweep", method="full,lora,mp-ismoe-sherl", tasks="stsb,rte", seeds="1,0")[-1]
    (single,) = run_job("single", method="mp-ismoe-sherl")
    assert_equal_weights(last_in_sweep, single)


def test_finished_run_is_skipped_and_not_modified(run_job, capsys):
    (directory,) = run_job()

    def read_files():
        return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.iterdir()}

    original_files = read_files()
    assert run_job(zero=2, cache_gb=0, max_tokens=50) == [directory]
    assert "Already finished" in capsys.readouterr().out
    assert read_files() == original_files
    assert not list(directory.glob("checkpoint*"))


def test_paper_recipe_reports_and_saves_best_epoch(run_job):
    (directory,) = run_job(recipe="paper", epochs=6, max_steps=None, warmup_steps=1, lr=0.05, max_eval_examples=60)
    epoch_scores = [value for _, value in read_scalars(directory)["rte/selection/score"]]
    assert len(epoch_scores) == 6 and RunRecord.load(directory).best_epoch == 1 + np.argmax(epoch_scores)
    assert max(epoch_scores) > epoch_scores[-1], "the test requires a best epoch before the last"
    assert load(directory).scores["selection"]["score"] == pytest.approx(max(epoch_scores))


@pytest.mark.parametrize("method", ["sherl", "mp-ismoe-sherl", "lora"])
def test_averaged_run_saves_and_scores_mean_weights(run_job, synthetic_glue, monkeypatch, method):
    step_weights = []
    with monkeypatch.context() as patches:
        patches.setattr(Run, "save_checkpoint", lambda run: step_weights.append(copy.deepcopy(run.state.weights)))
        (unaveraged,) = run_job(method=method, lr=0.05, save_every=1, average_weights=False)
    (averaged,) = run_job(method=method, lr=0.05, average_weights=True)
    assert read_losses(averaged) == read_losses(unaveraged) and len(step_weights) == 4
    run = load(averaged)
    mean_weights = {
        key: torch.stack([weights[key] for weights in step_weights]).mean(0)
        for key in run.predictor.network.get_trainable_parameters()
    }
    torch.testing.assert_close(load_weights(averaged), load_weights(unaveraged) | mean_weights)

    texts = load_task("rte", synthetic_glue, ("dev",), None, 10).eval_examples.texts
    assert run.compute_probabilities(texts).max(1) == pytest.approx(read_probabilities(averaged), abs=1e-4)
    assert read_probabilities(averaged) != pytest.approx(read_probabilities(unaveraged), abs=1e-4)


@pytest.mark.parametrize(
    "overrides", [{"method": "lora"}, {"method": "sherl"}, {"cache_gb": 0, "backbone_dropout": True}], ids=str
)
def test_held_out_curve_ends_at_final_score_and_does_not_change_weights(run_job, monkeypatch, overrides):
    case = {"tasks": "sample", "splits": "dev", "batch_size": 2, "max_steps": 120, "max_eval_examples": 4} | overrides
    (with_curve,) = run_job("with_curve", **case)
    monkeypatch.setattr("dist_glue.training.eval_schedule.EVAL_ROW_FRACTION", 0)
    (without_curve,) = run_job("without_curve", **case)
    assert_equal_weights(with_curve, without_curve)
    curve, predictions = (read_csv(with_curve / name) for name in ("evaluations.csv", "predictions-dev.csv"))
    assert len(curve) >= 2 and int(curve[-1]["step"]) == 120 and not read_csv(without_curve / "evaluations.csv")
    assert float(curve[-1]["score"]) == pytest.approx(load(with_curve).scores["dev"]["score"])
    label_probabilities = [
        float(row["probability"]) if row["label"] == row["prediction"] else 1 - float(row["probability"])
        for row in predictions
    ]
    assert float(curve[-1]["loss"]) == pytest.approx(-np.log(label_probabilities).mean(), abs=1e-3)


def test_default_recipe_depends_on_whether_frozen_model_predicts_label_words(run_job, tiny_v11_model):
    runs = (run_job(model=model, tasks="sample", method="lst", max_steps=1)[0] for model in (SMALL, tiny_v11_model))
    recipes = [RunRecord.load(run).settings for run in runs]
    assert [(recipe["lr"], "average_weights" in recipe) for recipe in recipes] == [(1e-3, True), (3e-3, False)]
    assert compute_label_probability(PretrainedWeights(SMALL), load_task("sample", "", ("dev",), 8, 4)) > 0.99


def test_execution_settings_are_recorded_and_logged_when_finished_run_is_skipped(run_job, capsys):
    (directory,) = run_job(max_tokens=60)
    expected = {"max_tokens": "60", "checkpointing": "false", "offload": "none", "cuda_graphs": "false", "cache": "on"}
    assert RunRecord.load(directory).execution == expected
    run_job(max_tokens=50, zero=3)
    assert "memory was measured with zero_stage=0, max_tokens=60." in capsys.readouterr().out


def test_run_is_recorded_in_csv_files_and_tensorboard(run_job, tmp_path):
    (directory,) = run_job(set="width=6")
    (row,) = read_csv(tmp_path / "runs/runs.csv")
    expected = {"status": "finished", "path": directory.name, "train_examples": "21", "zero_stage": "0"}
    assert {column: row[column] for column in expected} == expected
    assert RunRecord.load(directory).settings["options"]["width"] == 6
    assert int(row["trainable_params"]) == sum(tensor.numel() for tensor in load_weights(directory).values())
    scalars = read_scalars(directory)
    assert [value for _, value in scalars["rte/train/loss"]] == pytest.approx(read_losses(directory))
    assert scalars["rte_final/dev/score"][0][1] == pytest.approx(load(directory).scores["dev"]["score"])
    assert {"rte/train/lr", "rte/train/tokens_per_second", "memory/peak_MiB_by_rank"} < scalars.keys()
    assert b"zero_stage" in next(directory.glob("events.*")).read_bytes()
    assert get_only_run(tmp_path / "runs") == directory


def test_job_warns_about_unreadable_text_and_single_predicted_class(run_job, tmp_path, capsys):
    rows = "".join(f"{chr(0x4E00 + index) * 5},{'ab'[index % 2]}\n" for index in range(40))
    (tmp_path / "custom.csv").write_text(f"text,label\n{rows}", "utf-8")
    run_job(train_file=tmp_path / "custom.csv", tasks=None)
    warnings = capsys.readouterr().err
    assert "40 of" in warnings and "for every row" in warnings
