"""Writes custom task files, and reads the labels and splits of loaded tasks."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_glue.config.settings import Settings
from dist_glue.config.task_loading import load_tasks
from dist_glue.data.custom_rows import CustomFiles
from dist_glue.data.custom_task import read_custom_task

ALL_SPLITS = ("dev", "selection", "paper_test")


def write_label_file(directory, labels, name="train.csv", names=None):
    """Write one row per label, in the format of the suffix of `name`. `names` defines a ClassLabel column."""
    path, rows = directory / name, [(f"text {index:04}", label) for index, label in enumerate(labels)]
    records = [{"text": text, "label": label} for text, label in rows]
    if path.suffix == ".parquet":
        features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.Table.from_pylist(records, metadata=metadata), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        with path.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([("text", "label"), *rows])
    return path


def write_topic_file(path, row_count, seed=0, noise=0.0, is_multi_label=False, animals=("cat", "dog", "moon")):
    """Rows in the tiny backbones' words, whose labels are the animals that they mention. `noise` are mislabelled."""
    rng = np.random.default_rng(seed)
    fillers = ["the", "a", "river", "runs", "sleeps", "never", "green", "loud", "under", "is", "was", "film"]
    with path.open("w") as stream:
        for _ in range(row_count):
            names = sorted(rng.choice(animals, rng.integers(1, 3) if is_multi_label else 1, replace=False).tolist())
            text = " ".join(rng.permutation([*names, *rng.choice(fillers, rng.integers(3, 7))]))
            label = names if is_multi_label else rng.choice(animals) if rng.random() < noise else names[0]
            stream.write(json.dumps({"text": text, "label": label}) + "\n")
    return path


def read_labels(train_file, eval_file=None, kind="auto"):
    """Return the class names or numbers of the eval file if there is one, else of the training file."""
    task, parts = read_custom_task(CustomFiles(train_file, eval_file, label_kind=kind))
    return task.objective.format_labels(parts["dev" if eval_file else "train"].labels)


def load_task_data(train_file, **settings):
    (data,) = load_tasks(Settings(train_file=train_file, **settings))
    return data


def get_split_texts(data, split):
    return data.eval_examples.select_rows(data.splits[split]).texts[0]
