"""`evaluate`, in-memory tables and all probabilities, on saved runs."""

import contextlib
import errno
import io
import json

import datasets
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from sklearn.calibration import calibration_curve
from support.outputs import read_csv
from support.task_files import write_topic_file

from dist_glue import api, evaluate, predict
from dist_glue.errors import UserError

CLASSES = ["cat", "dog", "moon"]


@pytest.fixture(scope="module")
def runs(create_tiny_backbone, tmp_path_factory):
    """By kind of label: a run, and its eval file as a DataFrame."""
    root, results = tmp_path_factory.mktemp("evaluate"), {}
    for kind in ("classes", "multi", "number"):
        paths = [write_topic_file(root / f"{kind}{seed}.jsonl", 300, seed, 0.3, kind == "multi") for seed in (0, 1)]
        for path in paths if kind == "number" else ():
            frame = pd.read_json(path, lines=True)
            frame["label"] = frame["label"].map(CLASSES.index) + frame["text"].str.len() / 50
            frame.loc[0, "label"] = 1e6  # an outlier
            frame.to_json(path, orient="records", lines=True)
        files = {"train_file": paths[0], "eval_file": paths[1], "output": root / kind}
        (run,) = api.train(model=create_tiny_backbone("llama"), method="probe", precision="fp32", **files)
        results[kind] = run, pd.read_json(paths[1], lines=True)
    return results


@pytest.mark.parametrize("kind", ["classes", "multi", "number"])
def test_own_eval_file_repeats_the_scores_of_the_run(runs, tmp_path, capsys, kind):
    (run, frame), output = runs[kind], tmp_path / "new/metrics.json"
    for _ in range(2):  # an earlier output is replaced
        evaluate.main([str(run.folder), "--input", run.record.data_files["eval"], "--output", str(output)])
    evaluation = json.loads(output.read_text())
    assert {name: evaluation[name] for name in run.scores["dev"]} == pytest.approx(run.scores["dev"], abs=2e-3)
    assert f"score {evaluation['score']:.4g}" in capsys.readouterr().out
    for table in (frame, datasets.Dataset.from_pandas(frame)):
        assert run.evaluate(table)["score"] == pytest.approx(evaluation["score"])
    mistake = evaluation["mistakes"][0]
    assert [mistake["texts"][0], mistake["label"]] == frame.loc[mistake["row"], ["text", "label"]].tolist()


def test_output_is_written_when_stdout_is_a_closed_pipe(runs, tmp_path):
    (run, _), output = runs["classes"], tmp_path / "metrics.json"

    class ClosingPipe(io.StringIO):
        def write(self, text):
            if "Classes by F1" in text:
                raise BrokenPipeError(errno.EPIPE, "Broken pipe")
            return super().write(text)

    with contextlib.redirect_stdout(ClosingPipe()), pytest.raises(SystemExit):
        evaluate.main([str(run.folder), "--input", run.record.data_files["eval"], "--output", str(output)])
    assert json.loads(output.read_text())["score"] == pytest.approx(run.scores["dev"]["score"])


def test_glue_run_repeats_its_score_from_class_indices(tiny_model, synthetic_glue, tmp_path):
    (run,) = api.train(model=tiny_model, data=synthetic_glue, tasks="rte", method="frozen", output=tmp_path)
    evaluation = run.evaluate(f"{synthetic_glue}/rte/validation-00000-of-00001.parquet")
    assert (evaluation["score"], evaluation["rows"]) == (pytest.approx(run.scores["dev"]["score"]), 277)


@pytest.mark.parametrize("kind", ["classes", "multi"])
def test_figures_agree_with_scikit_learn_and_count_an_unseen_label_as_wrong(runs, kind):
    run, frame = runs[kind]
    frame = frame.assign(label=[*[["fish"] if kind == "multi" else "fish"] * 7, *frame["label"][7:]])
    evaluation, predictions, names = run.evaluate(frame), run.predict(frame), [*CLASSES, "fish"]
    labels, values = frame["label"].tolist(), [prediction.value for prediction in predictions]
    if kind == "multi":
        labels, values = ([[name in row for name in names] for row in rows] for rows in (labels, values))
    options = {"labels": None if kind == "multi" else names, "zero_division": 0}
    *ratios, row_counts = sklearn.metrics.precision_recall_fscore_support(labels, values, **options)
    actual = [[scores[key] for scores in evaluation["classes"]] for key in ("precision", "recall", "f1", "rows")]
    assert np.array(actual) == pytest.approx(np.array([*(100 * np.array(ratios)), row_counts]))
    for key, average in (("score", "micro"), ("macro_f1", "macro")):
        assert evaluation[key] == pytest.approx(
            100 * sklearn.metrics.f1_score(labels, values, average=average, **options)
        )
    assert evaluation["unseen_labels"] == {"fish": 7}
    if kind == "classes":
        counts, pair = sklearn.metrics.confusion_matrix(labels, values, labels=names), evaluation["confused_pairs"][0]
        assert counts[names.index(pair["label"]), names.index(pair["prediction"])] == pair["rows"]
        assert pair["rows"] == (counts - np.diag(counts.diagonal())).max()
        is_correct, confidences = np.equal(labels, values), np.array([each.probability for each in predictions])
        expected_bins = calibration_curve(is_correct, confidences, n_bins=15)
        bins = [[each[key] for each in evaluation["calibration"]] for key in ("accuracy", "mean_probability")]
        assert np.array(bins) == pytest.approx(np.array(expected_bins))
        assert evaluation["mistakes"][0]["probability"] == pytest.approx(confidences[~is_correct].max())


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a cat"]}, "can't identify the label column in the DataFrame"),
        ({"text": ["a cat", "a dog"], "label": ["cat", None]}, "the DataFrame row 2 has no label"),
        ({"text": ["a cat", None], "label": ["cat", "dog"]}, "the DataFrame row 2 has no text"),
        ({"text": ["a cat", "a dog"], "label": [0, 1]}, "the run knows none of the labels, like '0'"),
        ({"text": ["a cat", "a dog"], "label": ["cat", "Dog"]}, "differs from the run's 'dog' only in letter case"),
        ({"text": ["a cat", "a dog"], "label": ["CAT", "DOG"]}, "differs from the run's 'cat' only in letter case"),
        ({"text": [], "label": []}, "has no data rows"),
    ],
)
def test_bad_table_is_rejected_before_weights_load(runs, columns, message):
    run = api.load(runs["classes"][0].folder)
    with pytest.raises(UserError, match=message):
        run.evaluate(pd.DataFrame(columns))
    assert "pretrained" not in vars(run)


def test_evaluate_keeps_a_foreign_file(runs, tmp_path, capsys):
    run, _ = runs["classes"]
    (output := tmp_path / "notes.json").write_text('{"score": 1}')
    with pytest.raises(SystemExit):
        evaluate.main([str(run.folder), "--input", run.record.data_files["eval"], "--output", str(output)])
    assert "--overwrite" in capsys.readouterr().err and output.read_text() == '{"score": 1}'


def test_tables_in_memory_train_the_run_that_their_file_does(runs, create_tiny_backbone, tmp_path):
    expected, eval_frame = runs["classes"]
    frame = pd.read_json(expected.record.data_files["train"], lines=True)
    dataset = datasets.Dataset.from_pandas(frame).class_encode_column("label").shuffle(0)
    settings = {"model": create_tiny_backbone("llama"), "method": "probe", "precision": "fp32", "output": tmp_path}
    indexed_frame = eval_frame.assign(label=eval_frame["label"].map(CLASSES.index))
    for table, eval_table in ((frame.astype({"label": "category"}), eval_frame), (dataset, indexed_frame)):
        (run,) = api.train(train_file=table, eval_file=eval_table, **settings)
        assert (run.record.data_fingerprint, run.scores) == (expected.record.data_fingerprint, expected.scores)
        assert run.evaluate(eval_table)["score"] == run.scores["dev"]["score"]
    with pytest.raises(UserError, match="Pass one split"):
        api.train(train_file=datasets.DatasetDict(train=dataset), **settings)


def test_mixed_and_missing_cells_of_a_frame_are_predicted_in_order(runs):
    run, _ = runs["classes"]
    frame = pd.DataFrame({"note": ["the cat runs", None, 7, "a dog sleeps"], "other": list("abcd")}, index=[9, 3, 1, 0])
    predictions = run.predict(frame, text_columns="note")
    assert predictions == run.predict(["the cat runs", "", "7", "a dog sleeps"]) and predictions[1].value is None


@pytest.mark.parametrize("kind", ["classes", "multi"])
def test_all_probabilities_give_every_class(runs, tmp_path, kind):
    run, frame = runs[kind]
    arguments = [str(run.folder), "--input", run.record.data_files["eval"], "--output", str(tmp_path / "out.csv")]
    for _ in range(2):
        predict.main([*arguments, "--all-probabilities"])
    written = [[float(row[f"probability_{name}"]) for name in CLASSES] for row in read_csv(tmp_path / "out.csv")]
    returned = [list(each.probabilities.values()) for each in run.predict(frame, all_probabilities=True)]
    expected = run.compute_probabilities((frame["text"].tolist(),))
    assert np.array([written, returned]) == pytest.approx(np.array([expected, expected]), abs=1e-6)
    with pytest.raises(UserError, match="needs classes"):
        runs["number"][0].predict(["a cat"], all_probabilities=True)
