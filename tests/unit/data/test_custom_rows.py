"""Reading a custom task's rows: validation, read options and truncation."""

import gzip
import json
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.task_files import load_task_data, read_labels

from dist_glue.config.settings import Settings
from dist_glue.config.task_loading import load_tasks
from dist_glue.data.custom_rows import CHARACTERS_PER_TOKEN, CustomFiles
from dist_glue.data.custom_task import read_custom_task
from dist_glue.errors import UserError


@pytest.mark.parametrize(
    ("content", "message"),
    [("a,x\n,y\n", "line 3 has no text in 'text'"), ("a,1.5\nb,2\nTotal,3.5\n", "line 4 appears to be a totals row")],
)
def test_textless_and_totals_rows_are_rejected(tmp_path, content, message):
    (tmp_path / "train.csv").write_text("text,label\n" + content)
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path / "train.csv")


def test_blank_rows_are_logged_and_counted_in_indices(tmp_path):
    pq.write_table(pa.table({"text": ["a", None, "b", " "], "label": [0, None, 1, None]}), tmp_path / "a.parquet")
    task, parts = read_custom_task(CustomFiles(tmp_path / "a.parquet"))
    assert (task.objective.classes, parts["train"].source_indices.tolist()) == (("0", "1"), [0, 2])
    assert "excluded 2 of 4 rows as blank: row 2 (empty), row 4 (empty)" in parts["train"].messages[-1]


@pytest.mark.parametrize(("name", "expected"), [("tickets.csv.gz", "tickets"), ("rte.csv.gz", "own-rte")])
def test_task_name_omits_compression_suffix(tmp_path, name, expected):
    (tmp_path / name).write_bytes(gzip.compress(b"text,label\na,x\nb,y\n"))
    assert read_custom_task(CustomFiles(tmp_path / name))[0].name == expected


def test_read_options_apply_to_both_files(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("café~sûr\nthé~non\n", encoding="cp1252")
    options = {"encoding": "cp1252", "delimiter": "~", "header": False, "text_columns": ("1",), "label_column": "2"}
    data = load_task_data(path, eval_file=path, **options)
    assert data.train.texts == data.eval_examples.texts == (["café", "thé"],)


def test_long_texts_are_truncated_on_loading_and_keep_their_split(tmp_path):
    path, word = tmp_path / "long.jsonl", "w" * 64
    records = [{"text": f"{word} " * 1600 + str(index), "label": index % 2} for index in range(200)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = Settings(train_file=path, max_length=32)
    tracemalloc.start()
    try:
        (data,) = load_tasks(settings)
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_bytes < path.stat().st_size / 20
    assert set(data.train.texts[0]) == {" ".join([word] * (32 * CHARACTERS_PER_TOKEN // len(word)))}
    (longer_data,) = load_tasks(replace(settings, max_length=4096))
    assert (
        sorted(data.eval_examples.source_indices) == sorted(longer_data.eval_examples.source_indices)
        and 10 < len(data.eval_examples) < 30
    )
    (version_1,) = load_tasks(settings, split_version=1)
    assert min(map(len, version_1.train.texts[0])) > 100_000


def test_whitespace_does_not_count_towards_truncation(tmp_path):
    path, padded = tmp_path / "a.jsonl", "start" + " " * 5000 + "end"
    path.write_text(json.dumps({"text": padded, "label": 0}) + "\n" + json.dumps({"text": "z", "label": 1}))
    assert read_custom_task(CustomFiles(path), max_length=8)[1]["train"].texts[0] == [padded, "z"]
