"""`predict`, the Python API and GLUE submissions."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pandas
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.outputs import read_csv

from dist_glue import api, export, predict
from dist_glue.runs.checkpoints import load_tensors, save_tensors

LABELS = ("card_arrival", "card_linking", "=SUM(A1)")
TOPICS = ("my card has not come", "link the card to my app", "add these numbers up")


@pytest.fixture(scope="module")
def train_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "tickets.csv"
    path.write_text(
        "ID;Text;Label\n" + "".join(f"{index};{TOPICS[index % 3]} {index};{LABELS[index % 3]}\n" for index in range(60))
    )
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, train_file):
    """A run that was trained and evaluated on `train_file`."""
    files = {"train_file": train_file, "eval_file": train_file, "output": tmp_path_factory.mktemp("runs")}
    (saved_run,) = api.train(model=tiny_model, **files, batch_size=10, lr=0.02)
    return saved_run


def capture_error(main, capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    assert exit_info.value.code == 2
    return capsys.readouterr().err


def read_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return list(map(json.loads, path.read_bytes().splitlines())) if path.suffix == ".jsonl" else read_csv(path)


def predict_rows(run, input_path, output_path, *flags):
    predict.main([str(run.folder), "--input", str(input_path), "--output", str(output_path), *flags])
    return read_rows(output_path)


def test_class_vectors_learn_labels_with_equal_first_tokens(run):
    assert run.scores["dev"]["accuracy"] > 90 and run.scores["dev"]["macro_f1"] > 90
    assert [prediction.value for prediction in api.load(run.folder).predict(TOPICS)] == list(LABELS)


def test_predict_in_new_process_keeps_rows_and_reproduces_score(run, train_file, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "dist_glue.predict", run.folder.parent, "--input", train_file]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    rows = read_csv(tmp_path / "predictions.csv")
    assert list(rows[0]) == ["ID", "Text", "Label", "prediction", "probability"]
    assert "deepspeed" not in process.stderr.split()
    assert [row["ID"] for row in rows] == [str(index) for index in range(60)]
    accuracy = 100 * sum(row["Label"] == row["prediction"] for row in rows) / 60
    assert accuracy == pytest.approx(run.scores["dev"]["score"])
    assert rows[2]["Label"] == "'=SUM(A1)"


def test_predict_handles_chunks_empty_texts_formulas_and_earlier_output(run, tmp_path, monkeypatch):
    monkeypatch.setattr("dist_glue.inference.prediction.CHUNK_ROWS", 2)
    texts = [*TOPICS, "", '=HYPERLINK("x")', "-5", "two\nlines"]
    input_path, first, second = (tmp_path / name for name in ("new.jsonl", "first.csv", "second.csv"))
    input_path.write_text("".join(json.dumps({"n": index, "text": text}) + "\n" for index, text in enumerate(texts)))
    predict.main([str(run.folder), "--input", str(input_path), "--output", str(first)])
    assert [row["text"] for row in read_csv(first)] == [*TOPICS, "", '\'=HYPERLINK("x")', "-5", "two\nlines"]
    assert [float(row["probability"]) if row["probability"] else None for row in read_csv(first)] == pytest.approx(
        [prediction.probability for prediction in run.predict(texts)], abs=0.01
    )
    predict.main([str(run.folder), "--input", str(first), "--output", str(second)])
    assert list(read_csv(second)[0])[2:] == ["prediction", "probability", "new_prediction", "new_probability"]


def test_pair_regression_predicts_in_label_units(tiny_model, tmp_path):
    path = tmp_path / "prices.tsv"
    rows = [f"{TOPICS[index % 3]}\tnumber {index}\t{1000.5 * (1 + index % 3) + index}\n" for index in range(60)]
    path.write_text("text1\ttext2\tscore\n" + "".join(rows))
    (run,) = api.train(model=tiny_model, train_file=path, output=tmp_path, method="full", batch_size=10, lr=0.01)
    predictions = run.predict([(topic, "number 30") for topic in TOPICS])
    assert [prediction.value for prediction in predictions] == pytest.approx([1030, 2031, 3031], rel=0.25)
    assert predictions[0].probability is None
    with pytest.raises(api.UserError, match="pairs"):
        run.predict(["one text"])


def test_predict_rejects_modified_backbone_and_accepts_moved_backbone(run, train_file, tiny_model, tmp_path, capsys):
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert api.load(run.folder, model=str(moved)).predict(TOPICS) == run.predict(TOPICS)
    tensors = load_file(moved / "model.safetensors")
    tensors["shared.weight"][7, 7] += 1
    save_file(tensors, moved / "model.safetensors")
    output_path = tmp_path / "out.csv"
    error = capture_error(
        predict.main, capsys, run.folder, "--input", train_file, "--output", output_path, "--model", moved
    )
    assert "differs from the backbone" in error and not output_path.exists()


def test_predict_and_export_reject_invalid_arguments(run, train_file, tmp_path, capsys):
    error = capture_error(predict.main, capsys, run.folder, "--input", train_file, "--output", train_file)
    assert "is the input file" in error
    assert "contains no run" in capture_error(predict.main, capsys, tmp_path, "--input", train_file)
    damaged = shutil.copytree(run.folder, tmp_path / "run")
    (damaged / "weights.safetensors").write_bytes((damaged / "weights.safetensors").read_bytes()[:-4] + b"oops")
    error = capture_error(predict.main, capsys, damaged, "--input", train_file, "--output", tmp_path / "out.csv")
    assert "is damaged" in error
    error = capture_error(export.main, capsys, run.folder, "--output", tmp_path / "new")
    assert "Exportable methods: full, lora, bitfit" in error


def test_submission_lists_missing_files(tiny_model, synthetic_glue, tmp_path, capsys):
    api.train(
        model=tiny_model, data=synthetic_glue, tasks=["rte", "stsb", "mnli"], method="frozen", output=tmp_path / "runs"
    )
    capsys.readouterr()
    predict.main([str(tmp_path / "runs"), "--submission", str(tmp_path / "out"), "--data", synthetic_glue])
    files = {
        path.name: [line.split("\t") for line in path.read_text().splitlines()]
        for path in (tmp_path / "out").glob("*.tsv")
    }
    assert files.keys() == {"RTE.tsv", "STS-B.tsv", "MNLI-m.tsv"}
    assert all([row[0] for row in rows] == ["index", *"01234"] for rows in files.values())
    assert {row[1] for row in files["RTE.tsv"][1:]} <= {"entailment", "not_entailment"}
    missing_files = {
        line.split(": ")[1] for line in capsys.readouterr().out.splitlines() if line.startswith("Not written")
    }
    assert missing_files == {
        f"{name}.tsv" for name in ("CoLA", "SST-2", "MRPC", "QQP", "QNLI", "MNLI-mm", "AX", "WNLI")
    }


def test_concurrent_predictions_equal_sequential_predictions(run):
    run = api.load(run.folder)  # its weights are not loaded yet
    requests = [[f"{TOPICS[index % 3]} {row}" for row in range(1 + index)] for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run.predict, requests)) == [run.predict(texts) for texts in requests]


def test_predict_rejects_dict_and_accepts_dataframe_and_column(run):
    with pytest.raises(api.UserError, match="a list of texts"):
        run.predict({"text": list(TOPICS)})
    frame = pandas.DataFrame({"text": TOPICS})
    for inputs in (frame, frame["text"]):
        assert [prediction.value for prediction in run.predict(inputs)] == list(LABELS)


def test_unreadable_rows_get_no_prediction_and_are_counted_with_truncated_rows(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dist_glue.inference.prediction.CHUNK_ROWS", 2)
    texts = [TOPICS[0], "", "我的卡还没到", "😀😀", "  ", TOPICS[1], f"{TOPICS[2]} " * 300]
    (input_path := tmp_path / "new.csv").write_text(
        "id,text\n" + "".join(f"{index},{text}\n" for index, text in enumerate(texts))
    )
    rows = predict_rows(run, input_path, tmp_path / "out.csv")
    assert [row["id"] for row in rows] == list("0123456")
    assert [row["prediction"] for row in rows[:6]] == [LABELS[0], "", "", "", "", LABELS[1]]
    assert [bool(row["probability"]) for row in rows] == [True, False, False, False, False, True, True]
    output = capsys.readouterr()
    assert "7 rows with 3 predictions" in output.out and "Truncated 1 of 7 rows" in output.out
    assert "no prediction for 4 of 7 rows" in output.err
    assert run.predict(texts)[1:5] == run.predict(texts[1:5]) == [api.Prediction(None, None)] * 4


def test_empty_row_of_single_column_file_keeps_index(run, tmp_path):
    (input_path := tmp_path / "new.csv").write_text(f"text\n{TOPICS[0]}\n\n{TOPICS[1]}\n")
    rows = predict_rows(run, input_path, tmp_path / "out.csv")
    assert [row["prediction"] for row in rows] == [LABELS[0], "", LABELS[1]]


def test_predict_applies_read_options(run, tmp_path, capsys):
    (input_path := tmp_path / "new.csv").write_bytes(f"café, a|{TOPICS[0]}\nthé, b|{TOPICS[1]}\n".encode("cp1252"))
    flags = ["--encoding", "cp1252", "--delimiter", "|", "--no-header", "--text-columns", "2"]
    rows = predict_rows(run, input_path, tmp_path / "out.csv", *flags)
    assert [(row["1"], row["prediction"]) for row in rows] == [("café, a", LABELS[0]), ("thé, b", LABELS[1])]
    for flag in ("--encoding", "--delimiter"):
        assert f"error: {flag}: " in capture_error(predict.main, capsys, run.folder, "--input", input_path, flag, "bad")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_json_lines_and_parquet_outputs_are_exact_while_csv_counts_escapes(run, tmp_path, capsys, monkeypatch, suffix):
    monkeypatch.setattr("dist_glue.inference.prediction.CHUNK_ROWS", 2)
    notes = ["-lrb- a", "=1+1", 'two\nlines "é"', "'-"]
    records = [{"note": note, "text": text} for note, text in zip(notes, [*TOPICS, "好"], strict=True)]
    (input_path := tmp_path / "new.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    rows = predict_rows(run, input_path, tmp_path / f"out{suffix}")
    probabilities = [row.pop("probability") for row in rows]
    assert rows == [record | {"prediction": label} for record, label in zip(records, [*LABELS, None], strict=True)]
    assert probabilities == pytest.approx(
        [prediction.probability for prediction in run.predict([*TOPICS, "好"])], abs=0.01
    )
    assert "Escaped" not in capsys.readouterr().out
    predict_rows(run, input_path, tmp_path / "out.csv")
    assert "Escaped 3 cells" in capsys.readouterr().out  # two notes and one predicted label


def test_error_for_multiple_runs_lists_newest_first(run, train_file, tmp_path, capsys):
    for name, day in ("a", 1), ("b", 2):
        timestamp = datetime(2026, 3, day, 9, 30).timestamp()
        os.utime(shutil.copytree(run.folder, tmp_path / name) / "run.json", (timestamp, timestamp))
    score = f"dev score {run.scores['dev']['score']:.1f}"
    assert capture_error(predict.main, capsys, tmp_path, "--input", train_file).splitlines()[1:] == [
        f"  2026-03-02 09:30  {score}  {tmp_path / 'b'}",
        f"  2026-03-01 09:30  {score}  {tmp_path / 'a'}",
    ]


@pytest.mark.parametrize("key", ["readout.shift", "requantised/shared/rows"])
def test_error_names_missing_weights_key(run, train_file, tmp_path, capsys, key):
    weights_path = shutil.copytree(run.folder, tmp_path / "run") / "weights.safetensors"
    tensors, _ = load_tensors(weights_path)
    tensors |= {f"requantised/shared/{field}": torch.zeros(0) for field in ("rows", "codes", "scale", "zero")}
    del tensors[key]
    save_tensors(weights_path, tensors, {})
    arguments = (tmp_path / "run", "--input", train_file, "--output", tmp_path / "out.csv")
    (line,) = capture_error(predict.main, capsys, *arguments).splitlines()
    assert f"lacks the key {key!r}" in line
