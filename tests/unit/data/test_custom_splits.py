"""The hash-based splits of a custom task, and split version 1."""

import csv
import os
import random
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.task_files import ALL_SPLITS, get_split_texts

from dist_glue.config.settings import Settings
from dist_glue.config.task_loading import load_tasks
from dist_glue.data import eval_split
from dist_glue.data.custom_rows import CustomFiles
from dist_glue.data.fingerprint import compute_data_fingerprint
from dist_glue.data.splits import load_custom_task
from dist_glue.data.tasks import GLUE
from dist_glue.errors import UserError
from dist_glue.objectives.regression import SCALE_WORDS, Regression


def write_rows(path, rows):
    header = ("text", "label") if len(rows[0]) == 2 else ("sentence1", "sentence2", "label")
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path


def load_custom_rows(directory, rows, splits=("dev",), max_train=None, max_eval=None):
    return load_custom_task(CustomFiles(write_rows(directory / "custom.csv", rows)), splits, max_train, max_eval)


IMBALANCED_ROWS = [(f"text {row}", "common" if row < 300 else "rare" if row < 350 else "single") for row in range(351)]
REGRESSION_ROWS = [(f"text {row}", row**2 + 0.5) for row in range(200)]


def test_eval_split_is_about_one_tenth_in_any_row_order(tmp_path):
    data = load_custom_rows(tmp_path, IMBALANCED_ROWS, ("dev", "paper_test"))
    assert np.bincount(data.eval_examples.labels).tolist() == [31, 6]
    assert np.bincount(data.train.labels).tolist() == [269, 44, 1]
    assert data.full_sizes == {"train": len(data.train), "dev": len(data.eval_examples)}
    assert data.messages[1:] == (
        "Labels: 3 classes, 'common' (300), 'rare' (50), 'single' (1)",
        f"Rows: {len(data.train)} train, {len(data.eval_examples)} dev",
    )
    shuffled_rows = random.Random(0).sample(IMBALANCED_ROWS, len(IMBALANCED_ROWS))
    shuffled = load_custom_rows(tmp_path, shuffled_rows)
    assert compute_data_fingerprint(shuffled) == compute_data_fingerprint(data)
    assert shuffled.eval_examples.texts[0] == [shuffled_rows[row][0] for row in shuffled.eval_examples.source_indices]


@pytest.mark.parametrize("rows", [IMBALANCED_ROWS, REGRESSION_ROWS], ids=["classes", "numbers"])
def test_rows_keep_their_split_when_rows_are_appended(tmp_path, rows):
    before = load_custom_rows(tmp_path, rows, ALL_SPLITS)
    for count in (1, 2, 10, 1000):
        appended = [(f"new {index}", rows[index % 150][1]) for index in range(count)]
        after = load_custom_rows(tmp_path, rows + appended, ALL_SPLITS)
        assert set(before.train.texts[0]) <= set(after.train.texts[0])
        assert all(
            set(get_split_texts(before, split)) <= set(get_split_texts(after, split)) for split in ("dev", "selection")
        )


def test_appended_row_changes_sample_by_at_most_one_row(tmp_path):
    before = load_custom_rows(tmp_path, IMBALANCED_ROWS, max_train=50, max_eval=10)
    after = load_custom_rows(tmp_path, [*IMBALANCED_ROWS, ("a new row", "rare")], max_train=50, max_eval=10)
    assert (
        len(
            set(before.train.texts[0] + get_split_texts(before, "dev"))
            - set(after.train.texts[0] + get_split_texts(after, "dev"))
        )
        <= 1
    )


def test_repeated_text_dominates_neither_dev_nor_sample(tmp_path):
    repeated = get_split_texts(load_custom_rows(tmp_path, IMBALANCED_ROWS), "dev")[0]
    data = load_custom_rows(tmp_path, IMBALANCED_ROWS + [(repeated, "common")] * 300, max_train=100)
    assert repeated not in get_split_texts(data, "dev") and 30 < data.train.texts[0].count(repeated) < 70


TEXT_TRANSFORMS = [str.upper, lambda text: text.replace(" ", "  "), lambda text: text.replace(" ", "\u00a0\u200b")]
TEXT_TRANSFORMS += [lambda text: text.replace(" ,", ","), lambda text: unicodedata.normalize("NFD", text)]


def test_case_and_whitespace_variants_are_in_same_split(tmp_path):
    rows = [
        (transform(f"café , number {index}"), index % 2)
        for index in range(200)
        for transform in (str, *TEXT_TRANSFORMS)
    ]
    data = load_custom_rows(tmp_path, rows, ALL_SPLITS)
    for examples in (data.train, *map(data.eval_examples.select_rows, data.splits.values())):
        assert set(np.bincount(examples.source_indices // 6)) == {0, 6}


def test_swapped_pairs_are_in_same_split(tmp_path):
    pairs = [(f"left {index}", f"right {index}") for index in range(200)]
    rows = [(*pair, len(left) % 2) for left, right in pairs for pair in ((left, right), (right.upper(), left))]
    assert set(np.bincount(load_custom_rows(tmp_path, rows).eval_examples.source_indices // 2)) == {0, 2}


def test_selection_is_drawn_from_training_rows_and_preserves_dev(tmp_path):
    dev_only, data = (
        load_custom_rows(tmp_path, IMBALANCED_ROWS),
        load_custom_rows(tmp_path, IMBALANCED_ROWS, ("selection", "paper_test")),
    )
    assert get_split_texts(data, "dev") == get_split_texts(dev_only, "dev")
    assert sorted(get_split_texts(data, "selection") + data.train.texts[0]) == dev_only.train.texts[0]
    sampled = load_custom_rows(tmp_path, IMBALANCED_ROWS, ALL_SPLITS, max_train=9, max_eval=3)
    assert (len(sampled.train), len(sampled.eval_examples)) == (9, 6)
    assert sampled.full_sizes == data.full_sizes and sum(data.full_sizes.values()) == len(IMBALANCED_ROWS)


def test_selection_only_run_excludes_dev_from_scoring_and_training(tmp_path):
    both, data = (
        load_custom_rows(tmp_path, IMBALANCED_ROWS, ALL_SPLITS),
        load_custom_rows(tmp_path, IMBALANCED_ROWS, ("selection",)),
    )
    assert list(data.splits) == ["selection"] and data.eval_examples.texts[0] == get_split_texts(both, "selection")
    assert data.train.texts == both.train.texts


def test_eval_rows_that_are_also_training_rows_are_counted(tmp_path):
    train_file = write_rows(tmp_path / "train.csv", IMBALANCED_ROWS)
    eval_file = write_rows(tmp_path / "eval.csv", [("text 1", "common"), ("TEXT  2", "rare"), ("new", "rare")])
    data = load_custom_task(CustomFiles(train_file, eval_file), ("dev",), None, None)
    assert "Overlap: 2 of 3 rows" in "".join(data.messages) and (len(data.train), len(data.eval_examples)) == (351, 3)
    write_rows(eval_file, [("new", "rare")])
    assert "Overlap" not in "".join(load_custom_task(CustomFiles(train_file, eval_file), ("dev",), None, None).messages)


def test_eval_fraction_is_halved_to_fit_row_limit(tmp_path, monkeypatch):
    rows = [(f"text {row}", row % 2) for row in range(4000)]
    uncapped = load_custom_rows(tmp_path, rows)
    monkeypatch.setattr(eval_split, "MAX_EVAL_ROW_COUNT", 150)
    capped = load_custom_rows(tmp_path, rows)
    assert 80 < len(capped.eval_examples) < 120 and set(get_split_texts(capped, "dev")) < set(
        get_split_texts(uncapped, "dev")
    )


def test_too_few_distinct_texts_error_suggests_eval_file(tmp_path):
    with pytest.raises(UserError, match="--eval-file"):
        load_custom_rows(tmp_path, [("good", "yes"), ("good", "yes"), ("bad", "no")])


def test_regression_anchors_are_training_label_quantiles(tmp_path):
    data = load_custom_rows(tmp_path, REGRESSION_ROWS)
    assert isinstance(objective := data.task.objective, Regression)
    assert (objective.label_words, objective.score_metric_names) == (SCALE_WORDS, ("pearson", "spearman"))
    assert objective.anchors == pytest.approx(np.percentile(data.train.labels, range(0, 101, 4)))
    assert (objective.anchors[0], objective.anchors[-1]) == (0.5, 199**2 + 0.5)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.text("abc", max_size=3), st.integers(0, 4)), min_size=1), st.booleans())
def test_splits_have_disjoint_texts_and_every_class_has_training_rows(rows, is_regression):
    hashes = np.array([eval_split.hash_texts([text]) for text, _ in rows], dtype=np.uint64)
    labels = np.array([label for _, label in rows])
    is_eval = eval_split.select_eval_rows(GLUE["stsb" if is_regression else "mnli"].objective, labels, hashes)
    assert set(hashes[is_eval]).isdisjoint(hashes[~is_eval])
    assert set(labels[~is_eval]) >= ({labels.min(), labels.max()} if is_regression else set(labels))


def test_every_class_with_two_texts_is_in_both_splits(tmp_path):
    data = load_custom_rows(tmp_path, [(f"text {row}", f"class {row % 200}") for row in range(400)])
    assert sorted(data.train.labels) == sorted(data.eval_examples.labels) == list(range(200))


VERSION_1_CASES = {
    "classes": (IMBALANCED_ROWS, {}),
    "sampled selection": (IMBALANCED_ROWS, {"splits": ("selection",), "max_train_examples": 9, "max_eval_examples": 3}),
    "outlier": ([*REGRESSION_ROWS, ("far", 1e12)], {"recipe": "paper"}),
    "signed labels and case variants": (
        [(f"{'tT'[row % 2]}ext {row // 2}", ("+1", "1", "-1")[row % 3]) for row in range(90)],
        {},
    ),
    "codes in pairs": ([(f"a {row % 7}", f"b {row % 11}", ("004.2", "2.10")[row % 2]) for row in range(90)], {}),
    "eval file": (IMBALANCED_ROWS, {"eval_file": "custom.csv", "max_eval_examples": 20}),
}
VERSION_1_FINGERPRINTS = {
    "classes": "278e01ed3b78178e8f8682ee5cf6a04a",
    "sampled selection": "94d0126430c26a34981c5c78417e1c0b",
    "outlier": "0846ecc408dd4805427ee00c397b6c8a",
    "signed labels and case variants": "38a2d5cb674b0af3eb3d18d79c9ddad4",
    "codes in pairs": "4db863a20dfe6cf774e271e7c70a0939",
    "eval file": "38a59c8d280d262517589ad689317f9a",
}


@pytest.mark.parametrize("name", VERSION_1_CASES)
def test_split_version_1_keeps_its_fingerprints(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rows, flags = VERSION_1_CASES[name]
    job_settings = Settings.from_values({"train_file": write_rows(tmp_path / "custom.csv", rows), **flags})
    (data,) = load_tasks(job_settings, split_version=1)
    assert (data.split_version, compute_data_fingerprint(data)) == (1, VERSION_1_FINGERPRINTS[name])


def test_only_custom_tasks_have_split_version_2(tmp_path):
    assert load_tasks(Settings(train_file=write_rows(tmp_path / "custom.csv", IMBALANCED_ROWS)))[0].split_version == 2
    assert load_tasks(Settings(tasks=("sample",)))[0].split_version == 1


@pytest.mark.skipif("DIST_GLUE_TEST_DATA" not in os.environ, reason="needs BANKING77 under DIST_GLUE_TEST_DATA")
def test_banking77_loads_completely_without_flags():
    directory = Path(os.environ["DIST_GLUE_TEST_DATA"], "banking77")
    data = load_custom_task(CustomFiles(directory / "train.csv", directory / "test.csv"), ("dev",), None, None)
    assert (len(data.train), len(data.task.objective.classes)) == (10_003, 77)
    assert np.bincount(data.eval_examples.labels).tolist() == [40] * 77
