"""The benchmark commands, on a tiny model with random weights."""

import os
from importlib.util import find_spec

from support.fork_server import ForkedProcess
from support.outputs import read_csv


def run_module(tmp_path, *arguments):
    """Return the output. The benchmarks set the CPU affinity and warning filters, so they need a separate process."""
    log_path = tmp_path / "output.log"
    exit_code = ForkedProcess(["-m", *arguments], dict(os.environ), log_path).wait()
    assert exit_code == 0, log_path.read_text()
    return log_path.read_text()


def test_benchmark_runs_on_random_weights_and_rows(tmp_path):
    sections = ["steps", "peaks", "features", "seeds"] + ["prediction"] * bool(find_spec("ctranslate2"))
    output = run_module(
        tmp_path, "benchmarks", *sections, "--synthetic", "--model", "t5-tiny", "--methods", "sherl,lora"
    )
    assert output.count("###") == len(sections) and "| sherl |" in output and "nan" not in output


def test_gpu_comparison_runs_on_cpu(tmp_path):
    run_module(tmp_path, "benchmarks.gpu_comparison", tmp_path, "--methods", "bitfit,sherl")
    rows = [row for row in read_csv(tmp_path / "steps.csv") if row["step_ms"]]
    assert len(rows) == 7 and all(float(row["speedup"]) > 0 and int(row["host_operations"]) > 0 for row in rows)
    assert "aten::" in (tmp_path / "profile.txt").read_text()


def test_classifier_benchmark_runs_both_sides(tmp_path):
    rows = [
        f"{text} {index},{label}\n"
        for index in range(4)
        for text, label in (("my card", "card"), ("a refund", "refund"))
    ]
    (path := tmp_path / "rows.csv").write_text("text,label\n" + "".join(rows))
    output = run_module(
        tmp_path, "benchmarks.classifier", path, path, "--model", "sentence-transformers/all-MiniLM-L6-v2"
    )
    assert [line.split("|")[-2].strip() for line in output.splitlines()[-2:]] == ["100.0", "100.0"]
