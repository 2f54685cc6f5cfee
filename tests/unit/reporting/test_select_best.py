"""`--select-best`, the labels of swept rows, filters, and LaTeX that compiles."""

import shutil
import subprocess

import pytest
from support.synthetic_runs import build_custom_record, build_record, save_runs, select_columns

from dist_glue.runs.records import Metric


def build_swept_record(task, learning_rate, selection_score, test_score, width=96, **changes):
    """0.003 and 96 are the defaults."""
    scores = {"selection": selection_score, "paper_test": test_score, "dev": 0.0}
    overrides = {"lr": learning_rate} if learning_rate != 0.003 else {}
    return build_record(
        task,
        settings={"lr": learning_rate, "steps": 5, "options": {"width": width}},
        overrides=overrides | ({"options": {"width": str(width)}} if width != 96 else {}),
        metrics=[Metric(split, "score", score, 500, 500) for split, score in scores.items() if score is not None],
        **changes,
    )


@pytest.fixture
def swept_runs(tmp_path):
    """On CoLA the best seed and the best test score are at 0.003, and the best mean on selection is at 0.001."""
    scores = {("cola", 0.001): (60, 60, 40), ("cola", 0.003): (65, 50, 90), ("sst2", 0.001): (70, 70, 99)}
    scores["sst2", 0.003] = (80, 80, 80)
    records = [
        build_swept_record(task, rate, values[seed], values[2] + width / 96, width, seed=seed)
        for (task, rate), values in scores.items()
        for seed in (0, 1)
        for width in (192, 96, 48)
    ]
    frozen = [
        build_record(task, 50, method="frozen", settings={"steps": 0}, overrides={"lr": 0.001})
        for task in ("cola", "sst2")
    ]
    save_runs(tmp_path, *records, *frozen)


def test_each_task_gets_the_value_with_the_best_mean_on_selection(swept_runs, read_table, run_report):
    rows = read_table("--select-best", "lr", "--tasks", "cola,sst2")
    assert select_columns(rows, "settings", "cola_score", "sst2_score", "average", "cola_pick", "sst2_pick") == [
        ("", "50.0", "50.0", "50.0", "", ""),
        ("options.width=48", "40.5", "80.5", "60.5", "lr=0.001", "lr=0.003"),
        ("options.width=96", "41.0", "81.0", "61.0", "lr=0.001", "lr=0.003"),
        ("options.width=192", "42.0", "82.0", "62.0", "lr=0.001", "lr=0.003"),
    ]
    text = " ".join(run_report("--select-best", "lr,set.width", "--method", "sherl", "--no-html").split())
    assert "Picked for sherl, by the mean on selection: lr=0.001, options.width=48 for CoLA; lr=0.003" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--select-best lr --split dev", "sherl on CoLA on rows of dev, which the table reports"),
        ("--select-best lr --split selection", "on rows of selection"),
        ("--select-best widht", "Did you mean 'width'"),
        ("--select-best steps", "nothing to select"),
        ("--where lr=5", "The runs have: 0.001; 0.003"),
        ("--where lr", "NAME=VALUE"),
        ("--method lora", "unknown method 'lora'"),
    ],
)
def test_invalid_selection_or_filter_is_rejected(swept_runs, run_report, capsys, flags, message):
    with pytest.raises(SystemExit):
        run_report(*flags.split())
    assert message in capsys.readouterr().err


def test_selection_scores_are_required_only_for_a_choice(tmp_path, read_table, capsys):
    save_runs(tmp_path, build_swept_record("sst2", 0.001, None, 90), build_swept_record("cola", 0.01, None, 50))
    assert select_columns(read_table("--select-best", "lr", "--tasks", "cola,sst2"), "average") == [("70.0",)]
    save_runs(tmp_path, build_swept_record("sst2", 0.01, None, 91))
    with pytest.raises(SystemExit):
        read_table("--select-best", "lr")
    assert "SST-2 has no score on selection" in capsys.readouterr().err


def test_filters_keep_rows_without_the_setting(swept_runs, read_table):
    rows = read_table("--where", "lr=1e-3", "--where", "width=48", "--where", "width=96")
    assert select_columns(rows, "method", "settings") == [
        ("frozen", "lr=0.001"),
        *(("sherl", f"lr=0.001, options.width={width}") for width in (48, 96)),
    ]


def test_run_name_labels_and_filters_rows(tmp_path, run_report, read_table):
    names = {0.001: "ours", 0.003: "=wide", 0.01: "=wide"}
    save_runs(tmp_path, *(build_swept_record("cola", rate, 1, 2, run_name=name) for rate, name in names.items()))
    labels = ["ours", "'=wide (sherl, lr=0.003)", "'=wide (sherl, lr=0.01)"]
    assert [row["run_name"] for row in read_table()] == labels
    assert "\nours " in (text := run_report("--run-name", "ours", "--no-html")) and "wide" not in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_alone_and_within_a_document(tmp_path, run_report):
    model, name = "/home/me/my models/t5-base", "50% & $x_1^2$ \\end{document} {é þ 猫 🙂} ~#"
    records = [build_custom_record(f"/home/me/my data/{part}/train.csv", part, 1, model=model) for part in "ab"]
    save_runs(tmp_path, *records, build_record(model=model, run_name=name), build_record(backbone_fingerprint="other"))
    run_report("--format", "latex", "--no-html", "--output", tmp_path / "table.tex")
    run_report("--format", "latex", "--no-html", "--output", tmp_path / "table.tex")  # it recognizes its own output
    text = (tmp_path / "table.tex").read_text()
    labels = [line for line in text.splitlines() if line.startswith(r"\label{tab:")]
    assert len(set(labels)) == len(labels) == 3 and "home" not in text and "my " not in text
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\typeout{after-table}\end{document}"
    )
    for file_name in ("table.tex", "paper.tex"):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", file_name]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
        assert result.returncode == 0 and "Output written" in result.stdout, result.stdout
    assert "after-table" in result.stdout
