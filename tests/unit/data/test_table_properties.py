"""Random tables in random dialects are read completely, or rejected with the cause."""

import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dist_glue.data.tables.columns import select_training_columns
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.tables.table import open_table
from dist_glue.errors import UserError

SEEDED_SETTINGS = settings(
    derandomize=True,
    deadline=None,
    max_examples=150,
    database=None,
    phases=["generate"],
)
FRAGMENTS = ["good", "Feedback", "café", "it's", " ", ",", ", ", ";", "|", "\t", '"', "\n", "#", "\\", "1", "null"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6).map(lambda parts: "".join(parts).strip() or "a")
ROWS = st.lists(st.tuples(TEXTS, st.sampled_from(["quality", "topic", "so so", "1", "2.5"])), min_size=1, max_size=40)
ERROR_CAUSES = re.compile(
    r"line \d+(: a quoted cell is not terminated| has \d+ cells| ends before the column| is not UTF-8 text.*--encoding)"
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.csv"


def format_csv(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return stream.getvalue()


def read_rows(path, options=None):
    with open_table(path, (), options) as table:
        text_names, label_name = select_training_columns(table, None, None)
        indices = [table.find_column(name) for name in (*text_names, label_name)]
        rows = [tuple(cells[index] for index in indices) for _, cells in table]
    assert f": {len(rows)} row" in table.messages[0]
    return rows


@SEEDED_SETTINGS
@given(st.lists(st.tuples(*[st.text('ab,;" \né', min_size=1).map(lambda text: text.strip() or "a")] * 2)), st.data())
def test_standard_csv_is_never_rejected(path, rows, data):
    path.write_bytes(format_csv([("text", "label"), *rows], delimiter=data.draw(st.sampled_from(",;\t"))).encode())
    assert read_rows(path) == rows


@SEEDED_SETTINGS
@given(
    rows=ROWS,
    header=st.sampled_from([("text", "label"), ("subject", "label"), ("Review", "Category")]),
    is_label_first=st.booleans(),
    title=st.sampled_from(["", "Export\n", "Feedback, March\n\n", "\n"]),
    delimiter=st.sampled_from(",;\t|"),
    quote=st.sampled_from("\"'"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    is_encoding_specified=st.booleans(),
    is_compressed=st.booleans(),
)
def test_any_dialect_is_read_completely_or_rejected(
    path,
    rows,
    header,
    is_label_first,
    title,
    delimiter,
    quote,
    quoting,
    newline,
    encoding,
    is_encoding_specified,
    is_compressed,
):
    lines = [row[::-1] if is_label_first else row for row in (header, *rows)]
    text = title + format_csv(lines, delimiter=delimiter, quotechar=quote, quoting=quoting)
    if delimiter == "\t" and any("\n" in cell for cell, _ in rows):
        # Such a file is also a valid one of GLUE's kind, in which quotes are literal and each line is a row.
        assume(any(line.count("\t") != 1 for line in text.removeprefix(title).splitlines()))
    content = text.replace("\n", newline).encode(encoding)
    path.write_bytes(gzip.compress(content) if is_compressed else content)
    try:
        actual_rows = read_rows(path, ReadOptions(encoding if is_encoding_specified else "utf-8"))
    except UserError as error:
        if "--no-header" in str(error):  # the title is also a valid row
            assert title.startswith("Feedback,") and "Feedback" in dict(rows)
        else:
            assert ERROR_CAUSES.search(str(error))
            resembles_rows = delimiter == "\t" and any("\t" in cell and "\n" in cell for cell, _ in rows)
            assert quote == "'" or resembles_rows or not (is_encoding_specified or encoding.startswith("utf-8"))
    else:
        # A file that is also valid with double quotes is parsed with them, so literal double quotes are ambiguous.
        ambiguous_characters = '"' if quote == "'" else ""
        assert [[cell.strip(ambiguous_characters) for cell in row] for row in actual_rows] == [
            [cell.strip(ambiguous_characters) for cell in row] for row in rows
        ]


@SEEDED_SETTINGS
@given(rows=ROWS, delimiter=st.sampled_from(",;\t|"))
def test_unquoted_delimiters_never_drop_or_shift_rows(path, rows, delimiter):
    rows = [(re.sub('["\n]', "", text).strip() or "a", label) for text, label in rows]
    path.write_text("".join(delimiter.join(row) + "\n" for row in [("text", "label"), *rows]), encoding="utf-8")
    invalid_lines = [number for number, (text, _) in enumerate(rows, 2) if delimiter in text]
    if invalid_lines:
        with pytest.raises(UserError, match=rf"line {invalid_lines[0]} has \d+ cells"):
            read_rows(path)
    else:
        assert read_rows(path) == rows


@SEEDED_SETTINGS
@given(rows=ROWS, is_array=st.booleans(), indent=st.sampled_from([None, 1]), chunk_characters=st.integers(1, 100))
def test_json_is_read_completely_at_any_chunk_size(path, rows, is_array, indent, chunk_characters):
    records = [{"text": text, "label": label} for text, label in rows]
    path.write_text("\n".join(json.dumps(value, indent=indent) for value in ([records] if is_array else records)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dist_glue.data.tables.json_file._CHUNK_CHARACTERS", chunk_characters)
        assert read_rows(path) == rows
