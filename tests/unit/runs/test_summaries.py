"""An output directory's three CSV files."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.launching import TESTS_DIRECTORY
from support.outputs import read_csv
from support.synthetic_runs import BF16, build_peaks, build_record, save_runs, select_columns

from dist_glue.runs.summaries import check_summaries_replaceable, read_summaries, write_summaries


def test_summaries_contain_results_of_finished_runs_only(tmp_path):
    finished, running = build_record(), build_record("rte", status="running")
    save_runs(tmp_path, finished, running)
    write_summaries(tmp_path)
    assert select_columns(read_csv(tmp_path / "runs.csv"), "status", "path", "trainable_percent", "format") == [
        ("finished", finished.run_id, "0.85", "1"),
        ("running", running.run_id, "0.85", "1"),
    ]
    assert select_columns(read_csv(tmp_path / "metrics.csv"), "run", "task", "split", "value", "examples") == [
        (finished.run_id, "cola", "dev", "50.0", "500"),
        (finished.run_id, "cola", "paper_test", "60.0", "500"),
    ]
    assert select_columns(read_csv(tmp_path / "memory.csv"), "phase", "peak_bytes")[1:] == [
        ("train", "3145728000"),
        ("eval", "2097152000"),
    ]


def test_summaries_escape_formulas_and_round_trip(tmp_path):
    original = build_record('=1+1,"é"\n', model="@x", overrides={"options": {"rank": 4}}, memory=build_peaks(cpu=True))
    original = replace(original, execution={"cache": "on"}, hardware=BF16, data_files={"train": "/a/train.csv"})
    original.tokenizer_fingerprint = "0a1b"
    save_runs(tmp_path, original)
    write_summaries(tmp_path)
    assert select_columns(read_csv(tmp_path / "runs.csv"), "model", "task") == [("'@x", '\'=1+1,"é"\n')]
    assert read_summaries(tmp_path) == [original]


def test_concurrent_jobs_lose_no_rows(tmp_path):
    def finish_run(record):
        save_runs(tmp_path, record)
        write_summaries(tmp_path)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(finish_run, [build_record(seed=seed) for seed in range(12)]))
    assert sorted(record.seed for record in read_summaries(tmp_path) if len(record.metrics) == 2) == list(range(12))


@pytest.mark.parametrize("damage", ["{", "[]", {"backbone_params": 0}, {"overrides": None}, {"format": 99}])
def test_damaged_record_is_skipped_with_warning(tmp_path, capsys, damage):
    intact, damaged = build_record(), build_record()
    save_runs(tmp_path, intact, damaged)
    path = tmp_path / damaged.run_id / "run.json"
    path.write_text(damage if isinstance(damage, str) else json.dumps(json.loads(path.read_text()) | damage))
    write_summaries(tmp_path)
    assert f"warning: {path}" in capsys.readouterr().err
    assert select_columns(read_csv(tmp_path / "runs.csv"), "run") == [(intact.run_id,)]


def test_summaries_without_optional_columns_are_readable_and_replaceable(tmp_path):
    output = shutil.copytree(TESTS_DIRECTORY / "formats/2/finished", tmp_path / "runs")
    assert [(run.execution, run.hardware) for run in read_summaries(output)] == [({}, {})]
    check_summaries_replaceable(output, set())
    write_summaries(output)
    assert read_summaries(output)[0].hardware["products"] == "torch.float32"
