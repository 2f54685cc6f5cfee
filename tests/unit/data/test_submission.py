"""The files of a GLUE leaderboard submission."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_glue.data.glue import SAMPLE_TASK, MissingPartError
from dist_glue.data.submission import SUBMISSION_FILES, list_submission_parts, load_test_texts, write_submission_file
from dist_glue.data.tasks import GLUE


def test_submission_has_eleven_files():
    names = {"CoLA", "SST-2", "MRPC", "QQP", "MNLI-m", "MNLI-mm", "QNLI", "RTE", "STS-B", "AX", "WNLI"}
    assert set(SUBMISSION_FILES.values()) == {f"{name}.tsv" for name in names}
    assert list_submission_parts(GLUE["mnli"]) == ["test", "test_mismatched", "diagnostic"]
    assert list_submission_parts(GLUE["rte"]) == ["test"]
    assert (
        list_submission_parts(SAMPLE_TASK) == list_submission_parts(replace(SAMPLE_TASK, name="wnli", prefix="")) == []
    )


@pytest.mark.parametrize(
    ("name", "part", "predictions", "filename", "expected_rows"),
    [
        ("cola", "test", [1, 0], "CoLA.tsv", "0\t1\n1\t0\n"),
        ("qqp", "test", [0, 1], "QQP.tsv", "0\t0\n1\t1\n"),
        ("rte", "test", [1, 0], "RTE.tsv", "0\tnot_entailment\n1\tentailment\n"),
        ("mnli", "test_mismatched", [2, 1], "MNLI-mm.tsv", "0\tcontradiction\n1\tneutral\n"),
        ("mnli", "diagnostic", [0], "AX.tsv", "0\tentailment\n"),
        ("stsb", "test", [-0.2, 3.14159, 5.01], "STS-B.tsv", "0\t0.000\n1\t3.142\n2\t5.000\n"),
    ],
)
def test_predictions_use_leaderboard_format(tmp_path, name, part, predictions, filename, expected_rows):
    path = write_submission_file(tmp_path / "new", GLUE[name], part, np.array(predictions))
    assert path == tmp_path / "new" / filename
    assert path.read_bytes().decode() == "index\tprediction\n" + expected_rows


def test_unlabelled_rows_load_from_both_layouts(tmp_path):
    for file, content in {
        "CoLA/test.tsv": "index\tsentence\n0\tBill whistled.\n",
        "MNLI/test_matched.tsv": "index\tsentence1\tsentence2\n0\tpremise\thypothesis\n",
        "diagnostic/diagnostic.tsv": "index\tsentence1\tsentence2\n0\tofficial premise\thypothesis\n",
    }.items():
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text(content)
    source, mnli = str(tmp_path), GLUE["mnli"]
    assert load_test_texts(GLUE["cola"], source, "test") == (["Bill whistled."],)
    assert load_test_texts(mnli, source, "test") == (["hypothesis"], ["premise"])
    assert load_test_texts(mnli, source, "diagnostic") == (["hypothesis"], ["official premise"])
    with pytest.raises(MissingPartError, match=r"test_mismatched\.tsv"):
        load_test_texts(mnli, source, "test_mismatched")

    (tmp_path / "ax").mkdir()
    rows = pa.table({"premise": ["hub premise"], "hypothesis": ["hypothesis"], "label": [-1]})
    pq.write_table(rows, tmp_path / "ax/test-00000-of-00001.parquet")
    assert load_test_texts(mnli, source, "diagnostic") == (["hypothesis"], ["hub premise"])
