import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.task_files import read_labels, write_label_file

from dist_glue.data.custom_rows import CustomFiles
from dist_glue.data.custom_task import read_custom_task
from dist_glue.errors import UserError
from dist_glue.objectives.multi_label import MultiLabel
from dist_glue.objectives.serialization import deserialize_objective, serialize_objective

NAMES = [["a b", "c"], ["c"], [], ["a b"]]
INDICES = [["0", "2"], ["2"], [], ["0"]]
OBJECTIVE = MultiLabel(("a", "b", "c"), ("micro_f1", "macro_f1"), ("micro_f1",))


@pytest.mark.parametrize(
    ("name", "cells", "kind", "expected"),
    [
        ("train.jsonl", NAMES, "auto", NAMES),
        ("train.parquet", NAMES, "auto", NAMES),
        ("train.jsonl", [[2, 0], [2], [], [0]], "auto", INDICES),
        ("train.jsonl", [[1, 0, 1], [0, 0, 1], [0, 0, 0], [1.0, 0.0, 0.0]], "auto", INDICES),
        ("train.csv", list(map(str, NAMES)), "auto", NAMES),
        ("train.csv", ["['a b' 'c']", "['c']", "[]", "['a b']"], "auto", NAMES),
        ("train.csv", ["{a b,c}", "{c}", "{}", '{"a b"}'], "multi", NAMES),
        ("train.csv", ["[0 2]", "[2]", "[]", "[0]"], "multi", INDICES),
        ("train.csv", ["0,2", "2", "", "0"], "multi", INDICES),
        *(("train.csv", [f"c{mark} a b{mark}c", "c", "", f"a b{mark}"], "multi", NAMES) for mark in ",;|"),
    ],
)
def test_each_way_to_write_a_list_gives_the_same_labels(tmp_path, name, cells, kind, expected):
    assert read_labels(write_label_file(tmp_path, cells, name), kind=kind) == expected


def test_class_label_lists_get_their_stored_names(tmp_path):
    features = {"labels": {"feature": {"names": ["joy", "fear", "rage"], "_type": "ClassLabel"}, "_type": "List"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"text": ["a", "b"], "labels": [[0, 1], [2]]}, metadata=metadata), tmp_path / "a.parquet")
    assert read_labels(tmp_path / "a.parquet") == [["joy", "fear"], ["rage"]]


def test_separator_must_be_named_if_several_occur(tmp_path):
    path = write_label_file(tmp_path, ["Paris, France;Rome", "Rome"])
    with pytest.raises(UserError, match=r"contain ',' and ';'\. Name the one between labels with --label-separator"):
        read_labels(path, kind="multi")
    task, parts = read_custom_task(CustomFiles(path, label_separator=";"))
    assert task.objective.format_labels(parts["train"].labels) == [["Paris, France", "Rome"], ["Rome"]]
    assert deserialize_objective(json.loads(json.dumps(serialize_objective(task.objective)))) == task.objective


@pytest.mark.parametrize(
    ("cells", "eval_cells", "message"),
    [
        ([[], []], None, "every list in 'label' is empty"),
        ([[["a"]], ["b"]], None, "line 1: .* is not a flat list"),
        ([["Bug"], ["bug", "c"]], None, "only in letter case"),
        (NAMES, [["c", "d"]], "no training row has the label 'd'"),
    ],
)
def test_bad_lists_are_rejected(tmp_path, cells, eval_cells, message):
    eval_file = eval_cells and write_label_file(tmp_path, eval_cells, "eval.jsonl")
    with pytest.raises(UserError, match=message):
        read_labels(write_label_file(tmp_path, cells, "train.jsonl"), eval_file)


def test_loss_and_gradient_equal_binary_cross_entropy():
    logits = torch.tensor([[-40.0, 0.3, 40.0], [25.0, -2.0, -25.0]], requires_grad=True)
    labels = np.array([[1, 0, 0], [1, 1, 0]], np.uint8)
    loss = OBJECTIVE.compute_loss(
        OBJECTIVE.normalize_logits(logits), torch.from_numpy(OBJECTIVE.compute_targets(labels))
    )
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, torch.tensor(labels).float(), reduction="sum"
    )
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))


def test_calibration_recovers_a_known_distortion_and_lowers_the_threshold_for_rare_labels():
    rng = np.random.default_rng(0)
    logits = rng.normal(-3, 1.5, (5000, 3))
    labels = (rng.random(logits.shape) < 1 / (1 + np.exp(-logits))).astype(np.uint8)
    distorted = 1 / (1 + np.exp(-(2 * logits + 3)))
    fitted = OBJECTIVE.fit_calibration(distorted, labels, is_balanced=False)
    assert np.abs(fitted.calibrate(distorted) - 1 / (1 + np.exp(-logits))).mean() < 0.01
    score = fitted.compute_metrics(labels, fitted.decode_predictions(fitted.calibrate(distorted)))["score"]
    assert fitted.threshold == pytest.approx(score / 200, abs=0.06)  # the optimum is half of the best F1
