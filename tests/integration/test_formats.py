"""Runs in each stored format. `formats/<version>/` has a finished run of `JOBS[version]`, and one stopped at step 1."""

import json
import shutil
from itertools import zip_longest
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.driver import run_case
from support.launching import EXACT, SMALL, TESTS_DIRECTORY
from support.outputs import get_only_run, read_csv, read_losses

from dist_glue.api import load
from dist_glue.data.splits import load_task
from dist_glue.methods.registry import METHODS
from dist_glue.runs.records import FORMAT, RunRecord
from dist_glue.runs.summaries import read_summaries

FORMATS_DIRECTORY = TESTS_DIRECTORY / "formats"
DATA_SETTINGS = {"tasks": "sample", "splits": "dev", "max_train_examples": 8, "max_eval_examples": 4}
JOB = {
    "model": SMALL,
    "set": ["width=2", "taps=5"],
    "max_steps": 3,
    "lr": 0.01,
    "cache_gb": 0,
    **DATA_SETTINGS,
    **EXACT,
}
JOBS = {version: JOB | {"average_weights": version != "1"} for version in ("1", "2", "3")}
METHOD_DIRECTORIES = sorted(FORMATS_DIRECTORY.glob("*/methods"))
FIXTURES = {directory: json.loads((directory / "cases.json").read_text()) for directory in METHOD_DIRECTORIES}
CASES = {
    name: fixtures | case | {"directory": directory}
    for directory, fixtures in FIXTURES.items()
    for name, case in fixtures["cases"].items()
}
CACHE_KEYS = {"1c1de3ca6143abc9fbafa87e6c0006c7", "e8ff3f4dfcc19b082ce3d5645e54a33c"}


def test_every_format_has_fixtures():
    stored_formats = {RunRecord.load(path.parent).format for path in FORMATS_DIRECTORY.glob("**/run.json")}
    assert stored_formats == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("version", JOBS)
def test_finished_run_reproduces_predictions_and_summaries(version):
    output = FORMATS_DIRECTORY / version / "finished"
    run_directory = get_only_run(output)
    texts = load_task("sample", "", ("dev",), 8, 4).eval_examples.texts[0]
    expected = [float(row["probability"]) for row in read_csv(run_directory / "predictions-dev.csv")]
    assert [prediction.probability for prediction in load(run_directory).predict(texts)] == pytest.approx(
        expected, abs=1e-3
    )
    assert [record.metrics for record in read_summaries(output)] == [load(run_directory).record.metrics]


@pytest.mark.parametrize("version", JOBS)
def test_checkpoint_resumes_under_same_run_id(version, tmp_path, capsys):
    output = shutil.copytree(FORMATS_DIRECTORY / version / "stopped", tmp_path / "runs")
    (run_directory,) = run_case(JOBS[version] | {"output": output})
    assert "Resuming at step 1" in capsys.readouterr().out
    finished = get_only_run(FORMATS_DIRECTORY / version / "finished")
    assert read_losses(run_directory) == pytest.approx(read_losses(finished), rel=1e-3)
    # Adam scales a gradient that is only rounding error to a full step, which then depends on the CPU and on torch.
    (checkpoint,) = (FORMATS_DIRECTORY / version / "stopped").glob("*/checkpoint-*")
    has_gradient = load_file(checkpoint)["moments/exp_avg/decoder_norm.weight"].abs() > 1e-8
    assert (~has_gradient).sum() <= 2
    norms = (load_file(run / "weights.safetensors")["decoder_norm.weight"] for run in (run_directory, finished))
    torch.testing.assert_close(*(norm[has_gradient] for norm in norms), rtol=0, atol=1e-4)


@pytest.fixture
def stored_methods(name, tmp_path, monkeypatch):
    """A writable copy of the case's directory as the working directory, which the cases' relative paths assume."""
    monkeypatch.chdir(shutil.copytree(CASES[name]["directory"], tmp_path / "methods"))


def test_every_method_has_stored_run():
    assert set(METHODS) <= set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_stored_method_reproduces_predictions(stored_methods, name):
    run = load(Path("finished", CASES[name]["run"]), model="backbone")
    dataset = run.encode_rows([(text,) for text in CASES[name]["texts"]])
    dataset.unreadable_rows[:] = False  # the fixture's small vocabulary lacks most characters of the first text
    columns = run.predict_dataset(dataset)
    actual = [list(row) for row in zip_longest(columns["prediction"], columns.get("probability", []))]
    for (value, probability), (expected_value, expected_probability) in zip(
        actual, CASES[name]["predictions"], strict=True
    ):
        assert value == pytest.approx(expected_value, abs=1e-4)
        assert probability == pytest.approx(expected_probability, abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_stored_method_is_skipped_as_finished(stored_methods, name, capsys):
    expected = Path("finished", CASES[name]["run"])
    contents = {path: path.read_bytes() for path in expected.iterdir()}
    assert run_case(CASES[name]["settings"] | {"output": "finished"}) == [expected]
    assert "Already finished" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in expected.iterdir()} == contents
    for summary in ("runs.csv", "metrics.csv", "memory.csv"):
        actual, stored = (read_csv(root / "finished" / summary) for root in (Path(), CASES[name]["directory"]))
        assert [{column: row[column] for column in stored[0]} for row in actual] == stored


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("frozen", "probe")])
def test_stored_checkpoint_resumes_to_stored_result(stored_methods, name, capsys):
    (resumed,) = run_case(CASES[name]["settings"] | {"output": "stopped", "cache_gb": 0})
    assert f"Resuming at step {CASES[name]['stop_step']}" in capsys.readouterr().out
    finished = Path("finished", CASES[name]["run"])
    assert resumed.name == finished.name and read_losses(resumed) == pytest.approx(read_losses(finished), rel=1e-3)
    actual, expected = (load_file(run / "weights.safetensors") for run in (resumed, finished))
    assert actual.keys() == expected.keys()
    # These biases cancel in a softmax, so their gradient is rounding error, which Adam scales to full steps.
    for key in (key for key in expected if not key.endswith((".k.bias", "coder.b", ".key.linear.bias"))):
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=1e-3)
    actual, expected = (json.loads((run / "run.json").read_text()) for run in (resumed, finished))
    assert actual.keys() >= expected.keys()
    assert all(actual[key] == expected[key] for key in ("settings", "overrides", "task_definition", "best_epoch"))


@pytest.mark.parametrize("name", ["sherl"])
def test_feature_cache_keys_are_stable(stored_methods):
    run_case(CASES["sherl"]["settings"] | {"output": "new", "cache_dir": "cache", "cache_gb": 1})
    assert {path.stem for path in Path("cache").glob("*.taps")} == CACHE_KEYS
