"""Commands replace or delete only files that they wrote, and leave no partial or world-readable copy of user data."""

import errno
import io
import os
import shutil
import signal
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas
import pytest
from safetensors.torch import load_file
from support.driver import run_case
from support.launching import ROOT
from support.outputs import read_csv

from dist_glue import cache, export, predict, report
from dist_glue.errors import UserError
from dist_glue.inference.saved_run import SavedRun
from dist_glue.reporting.formats import FORMATS
from dist_glue.runs.records import FORMAT

LABELED_ROWS = "text,label\nthe card,a\nthe link,b\n"


@pytest.fixture(scope="module")
def base_settings(tiny_model):
    return {"model": tiny_model, "tasks": "sample", "max_train_examples": 8, "max_eval_examples": 4, "max_steps": 1}


@pytest.fixture(scope="module")
def lora_run(base_settings, tmp_path_factory):
    return run_case(base_settings | {"method": "lora", "output": tmp_path_factory.mktemp("runs")})[0]


@pytest.fixture
def labeled_file(tmp_path):
    (tmp_path / "labeled.csv").write_text(LABELED_ROWS)
    return tmp_path / "labeled.csv"


def run_command(module, *arguments):
    """Return the exit status."""
    try:
        module.main([str(argument) for argument in arguments])
    except SystemExit as exit_request:
        return exit_request.code
    return 0


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", ["metrics.csv", "runs.csv", "memory.csv"])
def test_training_rejects_output_directory_with_foreign_csv_file(base_settings, tmp_path, name):
    (tmp_path / name).write_text(LABELED_ROWS)
    with pytest.raises(UserError, match=f"would replace .*{name}"):
        run_case(base_settings | {"output": tmp_path})
    assert [path.read_text() for path in tmp_path.iterdir()] == [LABELED_ROWS]


def test_training_keeps_results_that_exist_only_as_csv_files(base_settings, tmp_path):
    output = shutil.copytree(ROOT / "benchmarks/results/sst2-digits", tmp_path / "copy")
    with pytest.raises(UserError, match="lists 11 finished run"):
        run_case(base_settings | {"output": output})
    assert len(read_csv(output / "runs.csv")) == 11


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda directory: (directory / "weights.safetensors").unlink(),
        lambda directory: os.truncate(directory / "weights.safetensors", 100),
        lambda directory: (directory / "run.json").write_text(""),
    ],
    ids=["deleted run", "missing weights", "truncated weights", "empty record"],
)
def test_damaged_finished_run_trains_again(base_settings, lora_run, tmp_path, damage):
    output = shutil.copytree(lora_run.parent, tmp_path / "runs")
    damage(output / lora_run.name)
    (retrained,) = run_case(base_settings | {"method": "lora", "output": output})
    assert SavedRun(retrained).scores == SavedRun(lora_run).scores
    assert load_file(retrained / "weights.safetensors").keys() == load_file(lora_run / "weights.safetensors").keys()


def test_run_of_newer_format_is_not_retrained(base_settings, lora_run, tmp_path):
    record = shutil.copytree(lora_run.parent, tmp_path / "runs") / lora_run.name / "run.json"
    record.write_text(newer := record.read_text().replace(f'"format": {FORMAT}', '"format": 99'))
    with pytest.raises(UserError, match="newer dist_glue"):
        run_case(base_settings | {"method": "lora", "output": tmp_path / "runs"})
    assert record.read_text() == newer


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet"])
def test_predict_replaces_only_earlier_predict_output(lora_run, labeled_file, tmp_path, capsys, suffix):
    (output_path := tmp_path / f"output{suffix}").write_text(LABELED_ROWS)
    arguments = (predict, lora_run, "--input", labeled_file, "--output")
    for path in (output_path, lora_run / "weights.safetensors"):
        contents = path.read_bytes()
        assert run_command(*arguments, path) == 2 and "--overwrite" in capsys.readouterr().err
        assert path.read_bytes() == contents
    assert run_command(*arguments, output_path, "--overwrite") == run_command(*arguments, output_path) == 0
    assert b"prediction" in output_path.read_bytes()


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_predict_keeps_foreign_predictions(lora_run, labeled_file, tmp_path, suffix):
    table, output_path = pandas.DataFrame({"text": ["a"], "prediction": ["b"]}), tmp_path / f"foreign{suffix}"
    if suffix == ".jsonl":
        table.to_json(output_path, orient="records", lines=True)
    else:
        (table.to_csv if suffix == ".csv" else table.to_parquet)(output_path, index=False)
    contents = output_path.read_bytes()
    assert run_command(predict, lora_run, "--input", labeled_file, "--output", output_path) == 2
    assert output_path.read_bytes() == contents


def test_parquet_output_is_written_through_pipe(lora_run, labeled_file, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.parquet")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        assert run_command(predict, lora_run, "--input", labeled_file, "--output", pipe) == 0
        assert list(pandas.read_parquet(io.BytesIO(received.result(10)))["text"]) == ["the card", "the link"]


@pytest.mark.parametrize("format_name", FORMATS)
def test_report_replaces_only_earlier_reports(lora_run, labeled_file, tmp_path, format_name):
    page = tmp_path / "page.html"
    arguments = (report, lora_run, "--format", format_name, "--output", labeled_file, "--html", page)
    assert run_command(*arguments) == 2 and labeled_file.read_text() == LABELED_ROWS
    assert run_command(*arguments, "--overwrite") == run_command(*arguments) == 0
    page.write_text("<!doctype html>\n<title>Mine</title>")
    assert run_command(*arguments) == 2


def test_submission_is_zipped_and_keeps_foreign_files(base_settings, synthetic_glue, tmp_path):
    (run,) = run_case(
        base_settings | {"tasks": "rte", "data": synthetic_glue, "method": "frozen", "output": tmp_path / "runs"}
    )
    arguments = (predict, run, "--submission", tmp_path / "out", "--data", synthetic_glue)
    assert run_command(*arguments) == run_command(*arguments) == 0
    with zipfile.ZipFile(tmp_path / "out/submission.zip") as archive:
        assert archive.namelist() == ["RTE.tsv"] and archive.read("RTE.tsv") == (tmp_path / "out/RTE.tsv").read_bytes()
    (tmp_path / "out/RTE.tsv").write_text(LABELED_ROWS)
    assert run_command(*arguments) == 2 and (tmp_path / "out/RTE.tsv").read_text() == LABELED_ROWS


def test_outputs_follow_umask_and_export_records_model_flag(tiny_model, lora_run, tmp_path):
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert run_command(export, lora_run, "--output", tmp_path / "out", "--model", moved) == 0
    assert str(moved) in (tmp_path / "out/adapter_config.json").read_text()
    (tmp_path / "reference").touch()
    files = [lora_run / "weights.safetensors", *(tmp_path / "out").iterdir()]
    assert {get_mode(path) for path in files} == {get_mode(tmp_path / "reference")}


def test_export_on_full_disk_leaves_no_files(lora_run, tmp_path, monkeypatch, capsys):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full_disk:
        full_disk.setattr(Path, "write_text", fail_write)  # after the weights are written
        assert run_command(export, lora_run, "--output", tmp_path / "out") == 2
    assert str(tmp_path / "out") in capsys.readouterr().err and not list(tmp_path.iterdir())
    assert run_command(export, lora_run, "--output", tmp_path / "out") == 0


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_terminated_predict_leaves_no_file(lora_run, labeled_file, tmp_path, monkeypatch, name):
    monkeypatch.setattr(SavedRun, "predict_dataset", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run_command(predict, lora_run, "--input", labeled_file, "--output", tmp_path / name) == 143
    assert list(tmp_path.iterdir()) == [labeled_file] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_cache_is_owner_only_and_keeps_foreign_files(base_settings, tmp_path, capsys):
    (directory := tmp_path / "cache").mkdir()
    foreign_files = {directory / "fir.taps", directory / "thesis.taps.draft"}
    for path in foreign_files:
        path.write_bytes(bytes(2_000_000))
        os.utime(path, (0, 0))
    run_case(base_settings | {"output": tmp_path / "runs", "cache_dir": directory, "cache_gb": 0.001})
    assert f"dist-glue cache --clear --cache-dir {directory}" in capsys.readouterr().out
    shards = set(directory.glob("*.taps")) - foreign_files
    assert [get_mode(path) for path in shards] == [0o600, 0o600]
    assert [get_mode(path) for path in directory.glob("*.peaks")] == [0o600]
    assert run_command(cache, "--cache-dir", directory) == 0 and "in 3 files" in capsys.readouterr().out
    assert run_command(cache, "--cache-dir", directory, "--clear") == 0 and "in 0 files" in capsys.readouterr().out
    assert set(directory.glob("*.taps*")) == foreign_files


def test_read_only_cache_directory_logs_warning(base_settings, tmp_path, monkeypatch, capsys):
    create_directory = Path.mkdir

    def reject_cache_directory(path, *args, **kwargs):
        if path.name == "cache":
            raise OSError(errno.EROFS, "Read-only file system")
        create_directory(path, *args, **kwargs)

    monkeypatch.setattr(Path, "mkdir", reject_cache_directory)
    assert run_case(base_settings | {"output": tmp_path / "runs", "cache_dir": tmp_path / "cache"})
    assert "no features are cached on disk" in capsys.readouterr().err
