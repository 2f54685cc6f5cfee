"""Bootstrap intervals, the best method, and a run's errors on the page."""

import numpy as np
import pytest
from support.reports import get_texts, parse_page
from support.synthetic_runs import build_record, save_runs

from dist_glue.data.tasks import GLUE, Task
from dist_glue.objectives.classification import Classification
from dist_glue.objectives.multi_label import MultiLabel
from dist_glue.reporting.bootstrap import resample_scores
from dist_glue.reporting.stored_predictions import StoredPredictions
from dist_glue.runs.prediction_files import write_predictions
from dist_glue.runs.records import Metric

LABELS = np.arange(400) % 2


def test_paired_interval_covers_a_known_difference_in_95_percent_of_trials():
    rng, objective, covered = np.random.default_rng(0), GLUE["sst2"].objective, []
    for _ in range(1000):
        labels = rng.integers(2, size=400)
        # Right on 85% and on 80% of the rows, and mostly on the same ones.
        outcomes = rng.choice([(1, 1), (1, 0), (0, 1), (0, 0)], 400, p=[0.75, 0.10, 0.05, 0.10]).T
        runs = {
            name: StoredPredictions(objective, [], labels, labels ^ (1 - row), None)
            for name, row in zip("ab", outcomes, strict=True)
        }
        first, second = resample_scores(runs, "sst2").values()
        interval = first.compare_with(second)
        covered.append(interval.low <= 5 <= interval.high)
    assert 0.93 <= np.mean(covered) <= 0.97


@pytest.mark.parametrize("name", ["cola", "mrpc", "mnli", "stsb", "multi"])
def test_weighted_scores_equal_the_scores_of_repeated_rows(name):
    rng = np.random.default_rng(0)
    objective = MultiLabel(tuple("abc"), ("micro_f1",), ("micro_f1",)) if name == "multi" else GLUE[name].objective
    shape, dtype = {"multi": ((2, 60, 3), np.uint8), "stsb": ((2, 60), float)}.get(name, ((2, 60), int))
    labels, predictions = rng.integers({"stsb": 9, "mnli": 3}.get(name, 2), size=shape).astype(dtype)
    weights = rng.integers(4, size=(3, 60))
    expected = [
        objective.compute_metrics(labels.repeat(row, 0), predictions.repeat(row, 0))["score"] for row in weights
    ]
    assert objective.compute_weighted_scores(labels, predictions, weights.astype(float)) == pytest.approx(expected)


def save_predictions(directory, method, wrong_rows, task=GLUE["sst2"], labels=LABELS, **changes):
    objective, predictions = task.objective, labels.copy()
    predictions[wrong_rows] = (predictions[wrong_rows] + 1) % len(objective.classes)
    metrics = [
        Metric("dev", "score", objective.compute_metrics(labels, predictions)["score"], len(labels), len(labels))
    ]
    save_runs(
        directory,
        record := build_record(task.name, method=method, task_definition=task.serialize(), metrics=metrics, **changes),
    )
    columns = {
        "row": range(len(labels)),
        "label": objective.format_labels(labels),
        "prediction": objective.format_labels(predictions),
    }
    write_predictions(
        directory / record.run_id, "dev", columns | {"probability": np.linspace(0.5, 1, len(labels)).tolist()}
    )
    return directory / record.run_id


@pytest.mark.parametrize(
    ("lora_errors", "heading", "marked_cells"),
    [(slice(0, 52), "Best score", ["90.0"]), (slice(348, 400), "No clear best score", [])],
    ids=["the same errors and twelve more", "other errors"],
)
def test_equal_lead_is_best_only_if_the_paired_rows_support_it(
    tmp_path, run_report, lora_errors, heading, marked_cells
):
    for method, wrong_rows in (("sherl", slice(0, 40)), ("lora", lora_errors), ("frozen", slice(0, 120))):
        save_predictions(tmp_path, method, wrong_rows)
    run_report()
    html = parse_page(tmp_path / "report.html")
    assert get_texts(html, ".//h4")[0] == heading
    assert get_texts(html, ".//td[@class='best'][@data-title='SST-2']") == marked_cells


def test_every_format_has_intervals_against_the_baseline(tmp_path, run_report, read_table):
    for task in (GLUE["sst2"], GLUE["rte"]):
        save_predictions(tmp_path, "frozen", slice(0, 80), task)
        for seed, wrong_count in enumerate((36, 44)):
            save_predictions(tmp_path, "sherl", slice(0, wrong_count), task, seed=seed)
    frozen, sherl = read_table("--tasks", "sst2,rte")
    assert (frozen["sst2_difference"], sherl["baseline"], sherl["sst2_difference"]) == ("", "frozen", "10.0")
    standard_error = 100 * np.sqrt(0.8 * 0.2 / 400)
    assert [float(frozen["sst2_low"]), float(frozen["sst2_high"])] == pytest.approx(
        80 + 1.96 * standard_error * np.array([-1, 1]), abs=0.5
    )
    assert float(frozen["average_high"]) - 80 == pytest.approx(1.96 * standard_error / np.sqrt(2), abs=0.4)
    expected = f"+10.0 ({float(sherl['sst2_difference_low']):+.1f} to {float(sherl['sst2_difference_high']):+.1f})"
    for name in ("terminal", "markdown", "latex"):
        assert expected in run_report("--format", name)
    assert expected in get_texts(parse_page(tmp_path / "report.html"), ".//td")


def test_edited_predictions_get_no_interval(tmp_path, read_table):
    path = save_predictions(tmp_path, "sherl", slice(0, 40)) / "predictions-dev.csv"
    path.write_text(path.read_text().replace("positive,negative", "positive,positive"))
    assert read_table()[0]["sst2_low"] == ""


def test_page_shows_errors_of_77_classes_with_names_as_text(tmp_path, run_report):
    names = ('<script>alert("x")</script>', "=1+1", *(f"class {index}" for index in range(75)))
    task, labels = (
        Task("intents", "", ("sentence",), ("text",), Classification.from_classes(names)),
        np.arange(770) % 77,
    )
    save_predictions(tmp_path, "sherl", [0, 77, 154, 5], task, labels)
    run_report()
    html = parse_page(tmp_path / "report.html")
    classes, pairs, _, mistakes = (get_texts(table, ".//td") for table in html.findall(".//table[@class='compact']"))
    assert classes[:5] == [names[0], "100.0", "70.0", "82.4", "10"] and pairs[:3] == [names[0], "=1+1", "3"]
    assert mistakes[:3] == ["154", names[0], "=1+1"]
    assert len(html.findall(".//div[@class='matrix-row']")) == 77 and not html.findall(".//script")
    assert get_texts(html, ".//i[@class='error']") == ["3", "1"]
