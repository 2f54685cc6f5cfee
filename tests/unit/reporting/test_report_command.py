"""The inputs, outputs and errors of the `report` command."""

import csv
import io
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.reports import parse_advice, parse_page
from support.synthetic_runs import build_custom_record, build_peaks, build_record, save_runs

from dist_glue.config.settings import Settings
from dist_glue.report import main
from dist_glue.runs.summaries import write_summaries


def test_csv_files_reproduce_table_and_duplicate_run_counts_once(tmp_path, run_report):
    runs, csv_only = tmp_path / "runs", tmp_path / "csv-only"
    save_runs(
        runs,
        build_record(),
        build_record(score=61.23456, seed=1),
        build_record("rte", scored_count=9, overrides={"lr": 1e-3}),
        step_count=5,
    )
    save_runs(
        runs,
        build_record("qqp", status="running"),
        build_record(method="lst", world_size=2, memory=build_peaks(cpu=True)),
    )
    write_summaries(runs)
    shutil.copytree(runs, csv_only, ignore=shutil.ignore_patterns("run0*", ".*"))
    assert sorted(path.name for path in csv_only.iterdir()) == ["memory.csv", "metrics.csv", "runs.csv"]
    expected = run_report("--format", "markdown", directories=[runs])
    assert run_report("--format", "markdown", directories=[csv_only]) == expected
    assert parse_advice(run_report(directories=[csv_only]))[0].output == Path("frozen-runs")
    assert "Learning curves" not in (csv_only / "report.html").read_text(encoding="utf-8")
    assert run_report("--format", "markdown", directories=[csv_only, runs, csv_only]) == expected
    assert len(parse_page(csv_only / "report.html").findall(".//polyline/title")) == 3


def test_user_text_is_escaped_in_every_format(tmp_path, run_report):
    name = r"=<script>a|b_c&%\x"
    peaks = [replace(peak, host=name) for peak in build_peaks()]
    save_runs(tmp_path, build_record(name, splits=["dev"], model=name, memory=peaks), step_count=3)
    save_runs(tmp_path, build_record(name, splits=["dev"], model=name, overrides={"labels": name}), step_count=3)
    assert r"| =\<script\>a\|b_c\&%\\x |" in run_report("--format", "markdown")
    assert r"=\textless{}script\textgreater{}a\textbar{}b\_c\&\%\textbackslash{}x &" in run_report("--format", "latex")
    assert not any(
        cell.startswith("=") for row in csv.reader(io.StringIO(run_report("--format", "csv"))) for cell in row
    )
    html = parse_page(tmp_path / "report.html")
    assert html.find(".//script") is None
    assert name in [heading.text for heading in html.iter("th")]


def test_frozen_advice_repeats_flags_in_terminal_format_only(tmp_path, run_report):
    common_overrides = {"labels": "digits", "splits": ["dev"], "max_eval_examples": 100, "average_weights": False}
    output = tmp_path / "my runs"
    save_runs(
        output,
        build_record(overrides=common_overrides | {"options": {"width": 2}}),
        build_record("rte", overrides=common_overrides | {"lr": 0.1}),
    )
    save_runs(output, build_custom_record("/a b/train.csv", "one", 60))
    expected = {"method": "frozen", "model": "google-t5/t5-base", "output": output}
    assert parse_advice(run_report(directories=[output])) == [
        Settings.from_values(expected | common_overrides | {"tasks": "cola,rte"}),
        Settings.from_values(expected | {"train_file": "/a b/train.csv"}),
    ]
    run_report("--output", output / "table.txt", directories=[output])
    texts = [run_report("--format", name, directories=[output]) for name in ("markdown", "latex", "csv")]
    texts += [(output / name).read_text(encoding="utf-8") for name in ("table.txt", "report.html")]
    assert [text for text in texts if "No frozen row" in text] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nowhere", "nowhere is not a directory"),
        (".", "has neither run directories nor runs.csv"),
        ("running", "no run in running has finished"),
        ("runs --tasks colla", "Did you mean 'cola'?"),
        ("runs --split selection", "Available: cola on dev, cola on paper_test"),
        ("runs --output runs/metrics.csv", "reads or writes already"),
        ("runs --html runs", "can't write runs"),
        ("partial", "metrics.csv is missing"),
        ("newer", "from a newer dist_glue"),
    ],
)
def test_invalid_input_prints_one_error_line(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    save_runs(tmp_path / "runs", build_record())
    save_runs(tmp_path / "running", build_record(status="running"))
    write_summaries(tmp_path / "runs")
    runs_csv = (tmp_path / "runs" / "runs.csv").read_text()
    for name, text in (("partial", runs_csv), ("newer", runs_csv.replace(",1,{},{},{}", ",2,{},{},{}"))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "runs.csv").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_command_does_not_import_torch(tmp_path):
    save_runs(tmp_path, build_record(), step_count=3)
    command = [sys.executable, "-X", "importtime", "-m", "dist_glue.report", tmp_path]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert process.stdout.startswith("GLUE: google-t5/t5-base, default recipe, paper_test")
    assert not re.search(r"\| +torch\b", process.stderr)
