"""--report-to, with a local MLflow store and W&B's offline mode."""

import json
import os
import sqlite3
import subprocess
import sys

import pytest
from support.launching import TRAIN, format_flags
from support.outputs import read_losses

from dist_glue.errors import UserError
from dist_glue.runs import trackers
from dist_glue.runs.records import RunRecord, list_run_directories

SECRET_TEXT, SECRET_CLASS = "zebrafish", "quokka"


@pytest.fixture(scope="module")
def tracked_job(tiny_model, tmp_path_factory):
    """Two runs that train together."""
    pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    directory = tmp_path_factory.mktemp("tracked")
    rows = [{"text": f"{SECRET_TEXT} {index}", "label": [SECRET_CLASS, "other"][index % 2]} for index in range(30)]
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{directory}/store.db", "WANDB_DATA_DIR": str(directory)}
    flags = format_flags(model=tiny_model, train_file="rows.jsonl", lr="0.01,0.02", max_steps=3, cache_gb=0)
    flags += ["--report-to", "wandb,mlflow", "--run-name", "trial", "--no-calibrate", "--no-ensemble"]
    result = subprocess.run([*TRAIN, *flags], cwd=directory, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0 and "failed" not in result.stderr, result.stdout + result.stderr
    assert SECRET_CLASS in result.stdout
    return directory


def test_mlflow_has_each_run_s_curve_and_score(tracked_job):
    with sqlite3.connect(tracked_job / "store.db") as store:
        for directory in list_run_directories(tracked_job / "runs"):
            record = RunRecord.load(directory)
            query = "select run_uuid, name, status from runs natural join params where key = 'run' and value = ?"
            ((run_id, name, status),) = store.execute(query, [record.run_id])
            assert (name, status) == (f"trial (lr={record.settings['lr']}) rows seed 0", "FINISHED")
            query = "select value from metrics where run_uuid = ? and key = ? order by step"
            losses, scores = (
                [value for (value,) in store.execute(query, [run_id, key])] for key in ("train/loss", "final/dev/score")
            )
            assert losses == read_losses(directory)
            assert scores == [metric.value for metric in record.metrics if metric.metric == "score"]


def test_wandb_has_each_run_s_curve(tracked_job):
    for directory in list_run_directories(tracked_job / "runs"):
        (log,) = directory.glob("wandb/offline-run-*/*.wandb")
        expected = [RunRecord.load(directory).run_id, "final/dev/score", *map(repr, read_losses(directory))]
        assert [text for text in expected if text.encode() not in log.read_bytes()] == []


def test_no_text_or_path_is_sent(tracked_job, tiny_model):
    paths = [
        *tracked_job.glob("runs/*/wandb/offline-run-*/*.wandb"),
        *tracked_job.glob("runs/*/wandb/offline-run-*/files/*"),
    ]
    contents = b"".join(path.read_bytes() for path in [*paths, tracked_job / "store.db"])
    assert [text for text in (SECRET_TEXT, SECRET_CLASS, "rows.jsonl", tiny_model) if text.encode() in contents] == []


def test_failing_tracker_does_not_end_the_run(run_job, monkeypatch, capsys):
    pytest.importorskip("wandb")
    monkeypatch.setattr(trackers, "WandbSession", lambda *_: 1 / 0)
    assert len(run_job(report_to="wandb")) == 1
    assert "--report-to wandb failed, and training continues" in "".join(capsys.readouterr())


def test_missing_tracker_is_rejected_with_its_install_command(run_job, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match=r"pip install '\.\[mlflow\]'"):
        run_job(report_to="mlflow")
