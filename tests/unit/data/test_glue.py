"""Loading GLUE from local files."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.glue_files import FIRST_TEXTS, SECOND_TEXTS, write_hub_copy, write_official_file

from dist_glue.data.glue import SAMPLE_TASK, GlueSource
from dist_glue.data.tasks import GLUE
from dist_glue.errors import UserError


@pytest.mark.parametrize("write_file", [write_official_file, write_hub_copy])
@pytest.mark.parametrize("name", GLUE)
def test_both_layouts_load_identical_rows(tmp_path, name, write_file):
    write_file(tmp_path, name)
    rows = GlueSource(str(tmp_path)).load_examples(GLUE[name], "dev")
    assert rows.texts == (FIRST_TEXTS, SECOND_TEXTS)[: len(GLUE[name].prompts)]
    assert rows.labels.tolist() == ([3.8, 2.111111] if name == "stsb" else [1, 0])
    assert rows.labels.dtype == (np.float64 if name == "stsb" else np.int64)
    assert rows.source_indices.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "appended_bytes", "message"),
    [
        ("rte", b"\n0\ta\tb\tmaybe\n", r"dev.tsv line 5: unknown label 'maybe'; expected one of entailment, not_"),
        ("rte", b"0\ta\n", "dev.tsv line 4: expected 4 tab-separated cells, got 2"),
        ("cola", b"x\t1\t\tcaf\xe9\n", "dev.tsv line 3 is not UTF-8"),
        ("stsb", b"0\ta\tb\t5.5\n", "line 4: unknown label '5.5'; expected a number from 0 to 5"),
        ("stsb", b"0\ta\tb\t\n", "line 4: unknown label ''"),
    ],
)
def test_error_names_invalid_line(tmp_path, name, appended_bytes, message):
    path = write_official_file(tmp_path, name)
    path.write_bytes(path.read_bytes() + appended_bytes)
    with pytest.raises(UserError, match=message):
        GlueSource(str(tmp_path)).load_examples(GLUE[name], "dev")


def test_errors_name_missing_and_corrupt_files(tmp_path):
    def get_error_message(name, source=tmp_path):
        with pytest.raises(UserError) as error_info:
            GlueSource(str(source)).load_examples(GLUE[name], "dev")
        return str(error_info.value)

    assert f"neither {tmp_path}/CoLA/dev.tsv nor {tmp_path}/cola/validation-*.parquet exists" in get_error_message(
        "cola"
    )
    assert "neither a directory nor a hub name" in get_error_message("cola", tmp_path / "absent")
    write_official_file(tmp_path, "rte").write_text("index\tsentence1\tlabel\n")
    assert "dev.tsv line 1 has no column 'sentence2'" in get_error_message("rte")
    write_official_file(tmp_path, "sst2").write_text("sentence\tlabel\n")
    assert "there are no rows" in get_error_message("sst2")
    write_hub_copy(tmp_path, "qqp").write_text("version https://git-lfs")
    assert "not a complete Parquet file" in get_error_message("qqp")
    write_hub_copy(tmp_path, "qnli", labels=(0, -1))
    assert "parquet row 2: unknown label -1" in get_error_message("qnli")
    shard = write_hub_copy(tmp_path, "mrpc")
    shard.rename(shard.with_name("validation-00000-of-00002.parquet"))
    assert "Download the missing shards" in get_error_message("mrpc")


def test_sample_task_is_balanced_and_has_unique_sentences():
    train, dev = (GlueSource("unused").load_examples(SAMPLE_TASK, part) for part in ("train", "dev"))
    assert np.bincount(train.labels).tolist() == [110, 110]
    assert np.bincount(dev.labels).tolist() == [50, 50]
    assert len({*train.texts[0], *dev.texts[0]}) == 320
    assert (SAMPLE_TASK.name, SAMPLE_TASK.prefix) == ("sample", "sst2")
    assert SAMPLE_TASK.objective.label_words == ("negative", "positive")


@pytest.mark.skipif("DIST_GLUE_TEST_DATA" not in os.environ, reason="needs GLUE under DIST_GLUE_TEST_DATA")
def test_official_dev_sets_have_expected_label_counts():
    source = GlueSource(str(Path(os.environ["DIST_GLUE_TEST_DATA"], "glue")))
    counts = {name: np.bincount(source.load_examples(GLUE[name], "dev").labels).tolist() for name in list(GLUE)[:-1]}
    assert counts == {
        "cola": [322, 721],
        "sst2": [428, 444],
        "mrpc": [129, 279],
        "qqp": [25_545, 14_885],
        "mnli": [3_479, 3_123, 3_213],
        "qnli": [2_702, 2_761],
        "rte": [146, 131],
    }
    assert source.load_examples(GLUE["stsb"], "train").labels.mean() == pytest.approx(2.70, abs=0.005)
