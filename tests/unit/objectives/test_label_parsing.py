"""Parsing a custom task's labels as classes or numbers."""

import re
from functools import partial

import pytest
from support.task_files import load_task_data, read_labels, write_label_file

from dist_glue.data.custom_rows import CustomFiles
from dist_glue.data.custom_task import read_custom_task
from dist_glue.errors import UserError


@pytest.fixture
def write_labels(tmp_path):
    return partial(write_label_file, tmp_path)


@pytest.mark.parametrize(
    ("labels", "kind", "expected"),
    [
        (["10", "2", "2.0", "1E+01", "２"], "auto", ["10", "2", "2", "10", "2"]),
        (["+1", "1", "-1", "−1", "+1.0"], "auto", ["1", "1", "-1", "-1", "1"]),
        (["+1", "1", "-1"], "classes", ["1", "1", "-1"]),
        (["+1", "-1"], "auto", ["+1", "-1"]),
        (["01", "1", "02", "-0", "0"], "auto", ["1", "1", "02", "0", "0"]),
        (["01", "1"], "classes", ["01", "1"]),
        (["true", "True", "TRUE", "False"], "auto", ["true", "true", "true", "False"]),
        (["1,0", "0,0"], "auto", ["1", "0"]),
        (["1.1", "1.10", "other"], "classes", ["1.1", "1.10", "other"]),
        (["004.2", "2.1", "2.10", "3"], "classes", ["004.2", "2.1", "2.10", "3"]),
        (["a", "b", "a,b"], "classes", ["a", "b", "a,b"]),
        (["1", "5"], "number", [1, 5]),
        (["3", "1,2", "0", "2,10"], "number", [3, 1.2, 0, 2.1]),
        (["004.2", "016.75"], "number", [4.2, 16.75]),
        (["3.800", "5.000"], "auto", [3.8, 5]),
        (["1,5", "−2", "1.234,5"], "auto", [1.5, -2, 1234.5]),
        (["$1,234.5", "$1,000", "$1e-1"], "auto", [1234.5, 1000, 0.1]),
        (range(1001), "auto", list(range(1001))),
    ],
)
def test_labels_parse_as_classes_or_numbers(write_labels, labels, kind, expected):
    assert read_labels(write_labels(labels), kind=kind) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["C", "C++", "C#", "$", "$$"],
        ["[Bug]", "[Feature]", "(none)", "[18-25]"],
        ["[0, 10]", "(10, 20]"],
        ["Paris, France", "Lyon, France", "Rome, Italy"],
        ["Yes", "Yes, often", "No", "No, never"],
        ["very negative", "negative", "positive", "very positive"],
        ["Sports", "Sports|Tennis", "Sci/Tech"],
    ],
)
def test_names_with_separators_or_brackets_are_classes(write_labels, names):
    assert read_labels(write_labels(names * 5)) == names * 5


@pytest.mark.parametrize(
    "cells",
    [
        "1 1,5 2 4,5 5",
        "3 2,05 1,7",
        "3 2,2 1,7",
        "3,5 4,2 1,8 2,7",
        "12,99 5,49 120,95",
        "1.0 1.5 4.5 5.0",
        "1.2 1.4 1.8 2.0",
        "0.12 0.47 0.5 0.93",
        "1 1.33 1.67 2 3",
        "-1.3 2.6 2.7",
    ],
)
def test_repeated_decimals_are_regressed(write_labels, cells):
    expected = [float(cell.replace(",", ".")) for cell in cells.split()]
    assert read_labels(write_labels(cells.split() * 10)) == expected * 10


def test_numbered_classes_are_sorted_by_value(write_labels):
    task, _ = read_custom_task(CustomFiles(write_labels(range(999, -1, -1)), label_kind="classes"))
    assert task.objective.classes == tuple(map(str, range(1000)))


LIST_OR_NAME = "appears to be a list of labels. For several labels in a row, pass --label-kind multi"
LIST_OR_DECIMAL = "could be a list of labels or a number with a decimal comma. If it is a number, pass --label-kind"
CODES_OR_QUANTITIES = "could be codes or quantities. Pass --label-kind classes or --label-kind number"


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", " ", "b"], "line 3 has no label in 'label'. Add one"),
        (["a", "a "], "line 2 and every row after it have the label 'a'"),
        (["yes", "no", "Yes"], "line 4: the label 'Yes' differs from 'yes'"),
        (["yes", "no", "no."], "line 4: the label 'no.' differs from 'no'"),
        ([0, 1, "n/a"], "line 4: the label 'n/a' is not a number"),
        ([500, "1,250"], "line 3: '1,250' could have a decimal mark or a thousands separator"),
        ([500, "1.250"], "line 3: '1.250' could have a decimal mark or a thousands separator"),
        (["40%", 0.5], "line 3: '0.5' is not in the unit of '40%'"),
        (range(77), "Pass --label-kind classes or --label-kind number"),
        ([f"{index} kg" for index in range(30)], "30 rows have 30 distinct labels"),
        ([f"class {index}" for index in range(1001)], "the limit is 1,000 classes"),
        ([], "has no data rows"),
        (["3", "1,2", "0", "2,10"], f"line 3: '1,2' {LIST_OR_DECIMAL}"),
        (["0,1", "1,0", "1,1", "0,0"], LIST_OR_DECIMAL),
        (["0,1", "1,2", "2,3"], LIST_OR_DECIMAL),
        (["2,1", "1,3", "3,2"], LIST_OR_DECIMAL),
        (["1001", "1001,2003"], LIST_OR_DECIMAL),
        (["3", "1,2", "0,1,2"], f"line 4: '0,1,2' {LIST_OR_NAME}"),
        *((["3", "4", f"1{separator}2"], LIST_OR_NAME) for separator in (" ", ", ", ";", "|")),
        (["0 1 1", "1 0 0"], LIST_OR_NAME),
        *(([f"a{separator}b", f"b{separator}c"], LIST_OR_NAME) for separator in (",", ", ", ";", " | ")),
        *((["a", "b", "c", f"a{separator}b", f"b{separator}c"], LIST_OR_NAME) for separator in " /+"),
        (["004.2", "016.75", "052.1", "310.40"], CODES_OR_QUANTITIES),
        (["2.1", "2.10", "2.2", "3"] * 10, CODES_OR_QUANTITIES),
        (["250.01", "401.9", "428.0", "414.01"] * 10, CODES_OR_QUANTITIES),
        (["1.1", "1.2", "2.1", "2.2", "3.1"] * 8, CODES_OR_QUANTITIES),
        ([f"{index:05}" for index in range(1001)], CODES_OR_QUANTITIES),
    ],
)
def test_invalid_or_ambiguous_labels_are_rejected(write_labels, labels, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_labels(write_labels(labels))


@pytest.mark.parametrize("kind", ["auto", "classes", "number"])
@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("a.jsonl", [["price"], ["price", "quality"], []]),
        ("a.jsonl", ["price", ["quality"]]),
        ("a.jsonl", [{"price": 1}, {"price": 0}]),
        ("a.parquet", [[1], [2]]),
        *(
            ("a.csv", [cell, "x"])
            for cell in ("[1, 0, 1]", "[1 0 1]", "[3]", "[]", "['a']", "[a, b]", "{a,b}", "(1, 2)")
        ),
    ],
)
def test_lists_are_never_read_as_single_labels(write_labels, name, labels, kind):
    if kind == "auto" and all(isinstance(label, list) for label in labels):
        assert read_labels(write_labels(labels, name)) == [list(map(str, label)) for label in labels]
        return
    with pytest.raises(UserError, match=r"(line|row) \d: .* is a list of labels. For several labels in a row"):
        read_labels(write_labels(labels, name), kind=kind)


def test_stored_class_names_keep_their_order(write_labels):
    names = [f"topic {index}" for index in range(25, 0, -1)]
    data = load_task_data(write_labels(list(range(24)) * 4, "a.parquet", names))
    assert data.task.objective.classes == tuple(names)
    assert (data.train.labels == data.train.source_indices % 24).all()
    assert "25 classes, 'topic 25' (4)" in "".join(data.messages)
    assert "1 of them without rows" in "".join(data.messages)


def test_unlabelled_rows_are_excluded_and_logged_and_indices_match_file(write_labels):
    labels = [-1, 1, 0, None, *[0, 1] * 18]
    data = load_task_data(write_labels(labels, "a.parquet", ["bad", "good"]))
    assert data.task.objective.classes == ("bad", "good") and len(data.train) + len(data.eval_examples) == 38
    assert "excluded 2 of 40 rows as unlabelled: row 1 (-1), row 4 (empty)" in "".join(data.messages)
    for examples in (data.train, data.eval_examples):
        assert examples.texts[0] == [f"text {index:04}" for index in examples.source_indices]
        assert examples.labels.tolist() == [labels[index] for index in examples.source_indices]


def test_minus_one_is_class_without_stored_names(write_labels):
    assert read_labels(write_labels([-1, 0, 1], "a.parquet")) == ["-1", "0", "1"]
    assert read_labels(write_labels([-1, 1]), write_labels([-1], "eval.csv")) == ["-1"]


def test_stored_classes_can_be_regressed(write_labels):
    assert read_labels(write_labels([0, -1, 2], "a.parquet", ["low", "mid", "high"]), kind="number") == [0, 2]


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        ([0, 2], ["a", "b"], "row 2: the label '2' is not an index of the 2 stored class names"),
        ([0, 1], ["a", "a"], "stores the class name 'a'"),
        ([-1, -1], ["a", "b"], "has no labels.*dist-glue predict"),
    ],
)
def test_invalid_stored_classes_are_rejected(write_labels, labels, names, message):
    with pytest.raises(UserError, match=message):
        read_labels(write_labels(labels, "a.parquet", names))


@pytest.mark.parametrize(
    ("train", "evaluation", "expected"),
    [
        (([True, False], "a.jsonl"), (["True", "FALSE"], "b.csv"), ["true", "false"]),
        ((["True", "False"], "a.csv"), ([False], "b.parquet"), ["False"]),
        ((["+1", "-1"], "a.csv"), ([1, -1.0], "b.jsonl"), ["+1", "-1"]),
        ((["01", "02"], "a.csv"), ([2], "b.csv"), ["02"]),
        (([0, 1], "a.parquet", ["bad", "good"]), ([0, -1, 1], "b.parquet", ["good", "bad"]), ["good", "bad"]),
        (([0, 1], "a.parquet", ["bad", "good"]), ([1, -1, 0], "b.csv"), ["good", "bad"]),
        (([0, 1], "a.parquet", ["bad", "good"]), (["good"], "b.csv"), ["good"]),
        (([0, 1], "a.parquet", ["1", "2"]), ([1, 2], "b.csv"), ["1", "2"]),
        ((["bad", "good"], "a.csv"), ([1], "b.parquet", ["bad", "good"]), ["good"]),
        (([0, 1], "a.csv"), ([1, -1], "b.parquet", ["bad", "good"]), ["1"]),
    ],
)
def test_eval_labels_map_to_training_classes(write_labels, train, evaluation, expected):
    assert read_labels(write_labels(*train), write_labels(*evaluation)) == expected


def test_unknown_eval_label_is_rejected(write_labels):
    message = r"eval.csv line 3: no training row has the label 'Good' .the nearest is 'good'"
    with pytest.raises(UserError, match=message):
        read_labels(write_labels(["good", "bad"]), write_labels(["good", "Good"], "eval.csv"))


@pytest.mark.parametrize("train", [([0, 1], "a.parquet", ["bad", "good"]), ([0, 1],), ([0.5, 4.5],)])
@pytest.mark.parametrize("evaluation", [([-1, -1], "b.parquet", ["bad", "good"]), ([-1.0], "b.csv"), ([""], "b.csv")])
def test_unlabelled_eval_file_error_suggests_predict(write_labels, train, evaluation):
    with pytest.raises(UserError, match=r"It has no labels.*dist-glue predict"):
        read_labels(write_labels(*train), write_labels(*evaluation))


def test_missing_eval_label_column_error_suggests_predict(write_labels, tmp_path):
    (tmp_path / "test.csv").write_text("id,text\n1,first\n2,second\n")
    with pytest.raises(UserError, match=r"has no column 'label'.*dist-glue predict"):
        read_labels(write_labels([0, 1]), tmp_path / "test.csv")
