"""Reading users' files: formats, dialects, headers, and the log of skipped lines."""

import csv
import gzip
import json
import os
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
from support.table_files import (
    NO_HEADER,
    RECORDS,
    REVIEWS,
    ROWS,
    SINGLE_TEXT_TASK,
    build_class_label_table,
    format_csv,
    format_json_lines,
    read_table,
    read_texts,
    read_training_rows,
    requires_real_data,
)

from dist_glue.data.glue import GlueSource
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.tasks import GLUE
from dist_glue.errors import UserError
from dist_glue.utils.spreadsheet import escape_formula

EQUIVALENT_FILES = {
    "clean.csv": format_csv(),
    "windows.csv": "\ufeff" + format_csv().replace("\n", "\r\n"),
    "old mac.CSV": format_csv().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + format_csv(delimiter=";"),
    "caret.csv": "sep=^\r\n" + format_csv(delimiter="^"),
    "pipes.txt": format_csv(delimiter="|"),
    "tabs.tsv": format_csv(delimiter="\t"),
    "tabs.csv": format_csv(delimiter="\t", quoting=csv.QUOTE_ALL),
    "single quotes.csv": format_csv(delimiter=";", quotechar="'"),
    "all single quotes.csv": format_csv(quotechar="'", quoting=csv.QUOTE_ALL),
    "blank rows.csv": format_csv([(), ("", ""), *ROWS, ("  ",)]),
    "title.csv": 'Reviews, "March\nExported,today\n,\n' + format_csv(),
    "named title.csv": "Text, March\n" + format_csv(),
    "padded title.csv": "Feedback,,\n,,\n" + format_csv([(*row, "") for row in ROWS], ("review", "topic", "notes")),
    "spaces.csv": format_csv([(text, f" {label}") for text, label in ROWS], (" TEXT ", "Label ")),
    "pandas.csv": format_csv([(7, label, text, "") for text, label in ROWS], ("", "category", "Review text", "")),
    "unknown label name.csv": format_csv(header=("text", "mood")),
    "unknown text name.csv": format_csv(header=("Customer remark", "label")),
    "short rows.csv": format_csv(header=("text", "label", "notes")),
    "joined.csv": format_csv(ROWS[:2]) + "\ufeff" + format_csv(ROWS[2:]),
    "compressed.csv.gz": gzip.compress(format_csv().encode()),
    "compressed.jsonl.gz": gzip.compress(format_json_lines().encode()),
    "lines.jsonl": "\ufeff" + format_json_lines() + "\n",
    "lines.txt": format_json_lines(),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=1),
    "table.parquet": pa.table(
        {"text": [row[0] for row in ROWS], "label": pa.array(row[1] for row in ROWS).dictionary_encode()}
    ),
    "table.parquet.gzip": pa.Table.from_pylist(RECORDS),
    "table.arrow": pa.Table.from_pylist(RECORDS),
    "table.feather": pa.Table.from_pylist(RECORDS),
    "[a]*?.csv": format_csv(header=("text", "label", "notes")),
    "s3:/bucket/[a]*.parquet": pa.Table.from_pylist(RECORDS),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_yield_identical_rows(write_file, tmp_path, monkeypatch, name):
    write_file(EQUIVALENT_FILES[name], name)
    monkeypatch.chdir(tmp_path)
    assert read_training_rows(Path(name)) == ROWS


def test_rows_have_their_first_line_number_and_every_column(write_file):
    table, rows = read_table(write_file("Title\n\n" + format_csv(header=("text", "label", "notes"))))
    assert (table.columns, table.find_column("No tes")) == (["text", "label", "notes"], 2)
    assert rows == [(line, [*row, ""]) for line, row in zip((4, 5, 6, 8), ROWS, strict=True)]
    table, rows = read_table(write_file('{"a": 1.5, "b": null}\n\n{"c": [true], "a": false}\n', "file.jsonl"))
    assert rows == [(1, ["1.5", "", ""]), (3, ["false", "", "[true]"])]
    assert (table.columns, table.list_columns) == (["a", "b", "c"], {2})
    columns = {"a": pa.array([3.8, float("nan")], pa.float32()), "b": [[1], None], "c": [None, 7], "d": [True, False]}
    table, rows = read_table(write_file(pa.table(columns), "file.parquet"))
    assert rows == [(1, ["3.8", "[1]", "", "true"]), (2, ["", "", "7", "false"])]
    assert table.list_columns == {1}


def test_messages_report_every_skipped_line(write_file):
    path = write_file("Export\nv1;v2;;\ngood;a;;\n\nbad;b;note;\n;;;\nv1;v2;;\nbad;'=c;;\n")
    table, rows = read_table(path, ("v2", "v1"))
    assert rows == [(3, ["good", "a"]), (5, ["bad", "b"]), (8, ["bad", "=c"])]
    assert table.messages == [
        f"Read {path} (CSV, delimiter ';', utf-8): 3 rows, columns 'v1', 'v2'",
        f"{path}: skipped lines above the table: line 1",
        f"{path}: skipped blank rows: 2 lines (4, 6)",
        f"{path}: skipped cells in unnamed columns: line 5",
        f"{path}: skipped repeated headers: line 7",
        f"{path}: removed the apostrophe that escapes a spreadsheet formula: line 8",
    ]


@pytest.mark.parametrize("index", [0, 1, 20, 39])
@pytest.mark.parametrize("row", [("Feedback", "quality"), ("Review", "rating"), ("text", "category")])
def test_row_resembling_header_is_data(write_file, row, index):
    rows = [*REVIEWS[:index], row, *REVIEWS[index + 1 :]]
    assert read_training_rows(write_file(format_csv(rows, ("subject", "label")))) == rows
    path = write_file(format_csv(rows, ("subject", "team")))
    assert read_training_rows(path, ("subject",), "team") == rows
    if index > 0:
        assert len(read_table(path)[1]) == 40
        with pytest.raises(UserError, match="--no-header"):
            read_training_rows(write_file(format_csv(rows, header=None)))


@pytest.mark.parametrize(
    ("rows", "delimiter"),
    [
        (REVIEWS, ","),
        ([("Feedback", "quality"), *REVIEWS], ","),
        ([(f"{text}, I think, so far", label) for text, label in REVIEWS], ";"),
        ([(f"{text}, I think", label) for text, label in REVIEWS], "\t"),
        ([("A short review", "0.25"), *((text, f"{index}.5") for index, (text, _) in enumerate(REVIEWS))], ","),
        ([(text, str(1 + index % 2)) for index, (text, _) in enumerate(REVIEWS)], ","),
    ],
)
def test_headerless_file_requires_no_header_flag(write_file, rows, delimiter):
    path = write_file(format_csv(rows, header=None, delimiter=delimiter))
    with pytest.raises(UserError, match="--no-header"):
        read_training_rows(path)
    with pytest.raises(UserError, match="--no-header"):
        read_texts(path, replace(SINGLE_TEXT_TASK, columns=("1",)))
    assert read_table(path, options=NO_HEADER)[0].columns == ["1", "2"]
    assert read_training_rows(path, options=NO_HEADER) == read_training_rows(path, ("1",), "2", NO_HEADER) == rows
    assert read_texts(path, options=NO_HEADER) == [(text,) for text, _ in rows]


def test_options_override_detection(write_file):
    assert read_training_rows(write_file(format_csv(delimiter="~")), options=ReadOptions(delimiter="~")) == ROWS
    path = write_file("Well, no\n\nfine\ngood\n")
    assert read_texts(path, options=NO_HEADER) == [("Well, no",), ("",), ("fine",), ("good",)]
    path = write_file("Well, no\nYes, please\nfine\n")
    with pytest.raises(UserError, match=r"line 3 has 1 cells, but the first row has 2.*--delimiter"):
        read_table(path, options=NO_HEADER)
    assert read_texts(path, options=replace(NO_HEADER, delimiter="\t")) == [("Well, no",), ("Yes, please",), ("fine",)]
    path = write_file("review,topic\na,topic\nb,other\n")
    with pytest.raises(UserError, match="if it is a header, pass --header"):
        read_training_rows(path)
    assert read_training_rows(path, options=ReadOptions(has_header=True)) == [("a", "topic"), ("b", "other")]
    assert read_training_rows(write_file(",0,1\n0,a,1\n1,b,0\n"), ("0",), "1") == [("a", "1"), ("b", "0")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "mac-roman"])
@pytest.mark.parametrize("content", [format_csv(), json.dumps(RECORDS, ensure_ascii=False)], ids=["csv", "json"])
def test_other_encodings_require_encoding_option(write_file, content, encoding):
    path = write_file(content.encode(encoding), "file.txt")
    with pytest.raises(UserError, match=r"line \d is not UTF-8 text.*--encoding"):
        read_training_rows(path)
    assert read_training_rows(path, options=ReadOptions(encoding)) == ROWS


INVALID_FILES = {
    "line 3 is not UTF-8 text. Save the file as UTF-8": format_csv().encode("cp1252"),
    "line 3 has 3 cells, but the header names 2": "text,label\na,x\nwell, no,y\nb,y\n",
    "line 12 has 3 cells, but the header names 2": format_csv(REVIEWS[:10]) + "Poor, I think,quality\n" * 30,
    "line 4 has 3 cells, but the header names 2": "text,label,\na,x,\nb,y,\nwell, no,y\n",
    "line 3 ends before the column 'label'": "text,label\na,x\nbroken\nline,y\n",
    "line 2: a quoted cell is not terminated": 'text,label\n"never closed,x\nb,y\n',
    "line 4: a quoted cell is not terminated": 'text\tlabel\n"two\nlines"\tx\n"open\tx\nclose"\ty\n',
    "Its columns are 'review', 'comment', 'label'. Specify --text-columns": "review,comment,label\na,b,c\n",
    "Its columns are 'text', 'topic', 'intent'. Specify --label-column": "text,topic,intent\na,b,c\n",
    "add a header row, or pass --no-header": "Lovely,good\nAwful,bad\n",
    "has 2 columns named": "Text,text,label\na,b,c\n",
    "is empty": "\n",
    "has too many columns": "text,label" + ",x" * 16_383 + "\n",
    "line 5 is not a JSON object": format_json_lines() + "{oops\n",
    "line 1 is not a JSON object": json.dumps(RECORDS)[:-1],
    "has text after the JSON array": json.dumps(RECORDS) + "}",
    "line 1 has an unpaired surrogate escape": format_json_lines([("\ud83d", "a")]),
    "truncated or corrupt gzip file": gzip.compress(format_csv().encode())[:-12],
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_is_rejected_with_cause(write_file, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_training_rows(write_file(INVALID_FILES[message]), ("text",) if "columns named" in message else None)


@pytest.mark.parametrize(
    "document",
    [
        {"text": {"0": "a", "1": "b"}, "label": {"0": "x", "1": "y"}},
        {"0": RECORDS[0], "1": RECORDS[1]},
        {"columns": ["text", "label"], "data": ROWS},
        {"text": ["a", "b"]},
        {"version": "1", "data": RECORDS},
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_table_inside_one_json_object_is_rejected(write_file, document, indent):
    with pytest.raises(UserError, match=r'one JSON object that contains the entire table.*orient="records"'):
        read_texts(write_file(json.dumps(document, indent=indent), "file.json"))


def test_unsupported_files_are_rejected(write_file, tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    for path, message in [
        (tmp_path / "absent.csv", "there is no file"),
        (tmp_path / "pipe.csv", "not a regular file"),
        (write_file("PK", "book.xlsx"), "Convert or extract it to CSV"),
        (write_file("text", "corrupt.parquet"), "as Parquet"),
        (write_file("text", "corrupt.arrow"), "as Arrow"),
    ]:
        with pytest.raises(UserError, match=message):
            read_table(path)


@pytest.mark.parametrize("name", ["file.parquet", "file.arrow", "file.feather"])
def test_stored_class_names_are_reported(write_file, name):
    table, rows = read_table(write_file(build_class_label_table([1, -1]), name))
    assert table.class_names == {1: ("bad", "good")}
    assert [cells[1] for _, cells in rows] == ["1", "-1"]


def test_shards_are_read_in_numeric_order(write_file, tmp_path):
    write_file(format_csv(ROWS[:2]), "part-2.csv")
    write_file(format_csv([row[::-1] for row in ROWS[2:]], ("label", "text")), "part-10.csv")
    write_file("", "_SUCCESS")
    write_file("# Reviews", "README.md")
    table, rows = read_table(tmp_path)
    assert [tuple(cells) for _, cells in rows] == ROWS
    assert [table.format_location(number).removeprefix(f"{tmp_path}/") for number, _ in rows] == [
        "part-2.csv line 2",
        "part-2.csv line 3",
        "part-10.csv line 2",
        "part-10.csv line 4",
    ]
    assert "(2 shards, CSV, delimiter ',', utf-8): 4 rows" in table.messages[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "without data files"),
        ({"train-0.csv": format_csv(), "test-0.csv": format_csv()}, "not shards of one table"),
        ({"train-00000-of-00002.csv": format_csv()}, "one of 2 shards, but there are 1"),
        ({"0.csv": format_csv(), "more/1.csv": format_csv()}, "has the subdirectory more"),
        ({"0.csv": format_csv(), "1.csv": format_csv(header=("text", "class"))}, "has different columns"),
        (
            {"0.arrow": build_class_label_table([0]), "1.arrow": build_class_label_table([0], ("good", "bad"))},
            "has different class names",
        ),
    ],
)
def test_directory_with_inconsistent_shards_is_rejected(write_file, tmp_path, files, message):
    for name, content in files.items():
        write_file(content, name)
    with pytest.raises(UserError, match=message):
        read_table(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "ticket\nWell, no\nYes, please\n", ["Well, no", "Yes, please"]),
        ("a.csv", 'My title\n""\ntext\n"a, ""b""\nc"\nd; e\n', ['a, "b"\nc', "d; e"]),
        ("a.txt", 'text\n"Great" film\nplain\n', ['"Great" film', "plain"]),
        ("a.csv", 'text\n\na\n""\n\n \nb\n""\n\n\n', ["", "a", "", "", "", "b", ""]),
        ("a.csv", "text\na\nb\nFeedback\nc\n", ["a", "b", "Feedback", "c"]),
        ("a.csv", "text\nSorry, label\nb\nc\n", ["Sorry, label", "b", "c"]),
        ("a.csv", "text\nWell, question\nYes, please\n", ["Well, question", "Yes, please"]),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n\n{}\n', ["a", "", ""]),
        ("a.jsonl", '{"text": "a", "spans": [{"start": 0}]}\n', ["a"]),
        ("a.parquet", pa.table({"text": ["a", None, ""]}), ["a", "", ""]),
        ("a.csv", "id,comment,ticket\n1,a,b\n2,c,\n", ["b", ""]),
        ("a.csv", "id,text,kind\n1,a,ticket\n2,b,ticket\n3,c,call\n", ["a", "b", "c"]),
        ("a.csv", "Ticket\nwho,ticket\nme,a\nyou,b\n", ["a", "b"]),
        ("a.csv", "id,text,note\n1,'Tis\n2,b\n3,the boys'\n4,'a',x\n", ["'Tis", "b", "the boys'", "'a'"]),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tmiddle\n3\tclose"\n', ['"open', "middle", 'close"']),
        ("a.tsv", 'id\ttext\n1\t"quoted"\n2\t5" nail\n', ['"quoted"', '5" nail']),
        ("a.tsv", 'id\ttext\n1\t"type ""hi"""\n2\t"a\tb"\n', ['type "hi"', "a\tb"]),
    ],
)
def test_prediction_input_yields_expected_texts(write_file, name, content, expected):
    assert read_texts(write_file(content, name)) == [(text,) for text in expected]


def test_escaped_formula_cells_are_unescaped(write_file):
    cells = ["-lrb- a -rrb-", "=1+1", "+x", "@user", " =x", "-1", "'Tis", "'quoted'", "'-1", "'", "it's"]
    rows = [(cell, cell) for cell in cells]
    path = write_file(format_csv([map(escape_formula, row) for row in rows]))
    assert "'-lrb-" in path.read_text()
    assert read_training_rows(path) == rows
    assert read_training_rows(write_file(format_json_lines([("'=1", "'@a")]), "file.jsonl")) == [("'=1", "'@a")]


def test_pair_columns_are_selected_by_name_or_flag(write_file):
    assert read_training_rows(write_file("label,Text_B,Text_A\n1,b,a\n0,d,c\n")) == [("a", "b", "1"), ("c", "d", "0")]
    path = write_file("Export;of;March\nleft;right;same\na;b;yes\nc;d;no\n")
    assert read_training_rows(path, ("RIGHT", "left"), "same") == [("b", "a", "yes"), ("d", "c", "no")]


def test_ambiguous_text_columns_require_flag(write_file):
    official_path = write_file("index\tsentence1\tsentence2\n0\tpremise\thypothesis\n", "test_matched.tsv")
    assert read_texts(official_path, GLUE["mnli"]) == [("hypothesis", "premise")]
    custom_pair = replace(GLUE["mnli"], prefix="")
    assert read_texts(official_path, custom_pair, ("sentence2", "Sentence 1")) == [("hypothesis", "premise")]
    for path, task, text_columns in [
        (official_path, custom_pair, None),
        (official_path, custom_pair, ("sentence1",)),
        (official_path, SINGLE_TEXT_TASK, None),
        (write_file("No header here\nA second text\n"), SINGLE_TEXT_TASK, None),
        (write_file("Remarks\na\nb\nFeedback\nc\n", "remarks.csv"), SINGLE_TEXT_TASK, None),
        (write_file("id,date\n1,today\n", "dates.csv"), SINGLE_TEXT_TASK, None),
    ]:
        with pytest.raises(UserError, match="--text-columns"):
            read_texts(path, task, text_columns)


def test_duckdb_receives_only_in_memory_sample(write_file, tmp_path, monkeypatch):
    import duckdb
    from fsspec.implementations.memory import MemoryFileSystem

    settings, connect = [], duckdb.connect

    def record_settings(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        names = ("autoinstall_known_extensions", "autoload_known_extensions", "temp_directory")
        settings.extend(connection.execute("SELECT current_setting(?)", [name]).fetchall()[0][0] for name in names)
        return connection

    monkeypatch.setattr(duckdb, "connect", record_settings)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = write_file(format_csv(quotechar="'"))
    assert read_training_rows(path) == ROWS
    assert settings == [False, False, ""]
    assert list(tmp_path.iterdir()) == [path] and not MemoryFileSystem.store


def test_only_irregular_delimited_files_need_duckdb(write_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    for name in ("clean.csv", "tabs.tsv", "lines.jsonl", "table.parquet"):
        assert read_training_rows(write_file(EQUIVALENT_FILES[name], name)) == ROWS
    with pytest.raises(UserError, match="needs the duckdb package"):
        read_training_rows(write_file(format_csv(quotechar="'")))


@requires_real_data
@pytest.mark.parametrize(
    "file",
    ["CoLA/test", "SST-2/dev", "MRPC/dev", "MRPC/test", "MNLI/dev_mismatched", "QNLI/test", "RTE/dev", "STS-B/test"],
)
def test_official_files_as_prediction_input_match_glue_source(file):
    directory = Path(os.environ["DIST_GLUE_TEST_DATA"], "glue")
    name, part = file.lower().replace("-", "").split("/")
    rows = [tuple(map(str.strip, row)) for row in read_texts(directory / f"{file}.tsv", GLUE[name])]
    assert rows == list(zip(*GlueSource(str(directory)).load_texts(GLUE[name], part), strict=True))
