"""Sample tables, and functions that serialize and read them."""

import csv
import io
import json
import os
from dataclasses import replace

import pyarrow as pa
import pytest

from dist_glue.data.tables.columns import find_text_column_indices, select_training_columns
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.tables.table import open_table
from dist_glue.data.tasks import GLUE

ROWS = [("Fine, I guess; it works", "so so"), ('"Great" café', "good"), ("two\nlines", "NA"), ("null", "good")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
REVIEWS = [(f"The kettle number {index} works well", ("quality", "delivery")[index % 2]) for index in range(40)]
SINGLE_TEXT_TASK = replace(GLUE["cola"], name="custom", prefix="", columns=("Ticket",))
NO_HEADER = ReadOptions(has_header=False)
requires_real_data = pytest.mark.skipif("DIST_GLUE_TEST_DATA" not in os.environ, reason="needs DIST_GLUE_TEST_DATA")


def format_csv(rows=ROWS, header=("text", "label"), **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return stream.getvalue()


def format_json_lines(rows=ROWS):
    return "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)


def build_class_label_table(labels, names=("bad", "good")):
    features = {"text": {"dtype": "string", "_type": "Value"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"text": ["a text"] * len(labels), "label": labels}, metadata=metadata)


def read_training_rows(path, text_columns=None, label_column=None, options=None):
    expected_columns = (*(text_columns or ()), *([label_column] if label_column else ()))
    with open_table(path, expected_columns, options) as table:
        text_names, label_name = select_training_columns(table, text_columns, label_column)
        indices = [table.find_column(name) for name in (*text_names, label_name)]
        return [tuple(cells[index] for index in indices) for _, cells in table]


def read_texts(path, task=SINGLE_TEXT_TASK, text_columns=None, options=None):
    with open_table(path, text_columns or task.columns, options) as table:
        indices = find_text_column_indices(table, task, text_columns)
        return [tuple(cells[index] for index in indices) for _, cells in table]


def read_table(path, expected_columns=(), options=None):
    with open_table(path, expected_columns, options) as table:
        return table, list(table)
