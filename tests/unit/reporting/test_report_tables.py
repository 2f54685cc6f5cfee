"""The rows, columns, marks and notes of `report`'s tables."""

import re
import shutil
from dataclasses import replace

import pytest
from support.reports import parse_advice
from support.synthetic_runs import BF16, FP32, build_custom_record, build_peaks, build_record, save_runs, select_columns

from dist_glue.data.tasks import GLUE
from dist_glue.reporting import published
from dist_glue.runs.summaries import write_summaries


@pytest.mark.parametrize(("model", "is_expected"), [("google-t5/t5-base", True), ("FacebookAI/roberta-base", False)])
def test_only_t5_tables_mention_its_pretraining(tmp_path, run_report, model, is_expected):
    save_runs(tmp_path, build_record(model=model))
    assert ("original T5 checkpoints" in run_report("--format", "markdown")) == is_expected


def test_table_has_mean_deviation_average_and_memory(tmp_path, read_table, run_report):
    save_runs(
        tmp_path,
        *(build_record(task, 70 + index + 2 * seed, seed=seed) for index, task in enumerate(GLUE) for seed in range(3)),
    )
    save_runs(tmp_path, build_record(method="frozen", trainable_params=0, train_examples=0))
    frozen, sherl = read_table()
    assert select_columns([sherl], "cola_score", "cola_sd", "cola_seeds", "cola_rows") == [("72.0", "2.0", "3", "500")]
    assert select_columns([sherl], "stsb_score", "average", "average_sd") == [("79.0", "75.5", "2.0")]
    assert select_columns([sherl], "params_percent", "train_memory", "test_memory") == [("0.85", "3.0", "0.5")]
    assert select_columns([frozen], "method", "cola_sd", "average", "notes") == [("frozen", "", "", "")]
    assert "| sherl | 0.85 | 3.00 | 0.50 | 72.0 ± 2.0 | 73.0 ± 2.0 |" in run_report("--format", "markdown")
    assert r"79.0$\pm$2.0 & 75.5$\pm$2.0 & 3 \\" in run_report("--format", "latex")
    assert parse_advice(run_report())[0].tasks == tuple(GLUE)[1:]


def test_tasks_flag_restricts_measured_and_published_averages(tmp_path, read_table, run_report):
    save_runs(tmp_path, build_record("cola", 60), build_record("cola", 62, seed=1), build_record("rte", 71))
    assert select_columns(read_table(), "average") == [("",)]
    assert select_columns(read_table("--tasks", "cola,rte"), "average", "average_sd") == [("66.0", "")]
    assert ("sherl", "66.5") in select_columns(
        read_table("--tasks", "cola,rte", source="published"), "method", "average"
    )
    assert ("sherl", "84.3") in select_columns(read_table(source="published"), "method", "average")
    assert "Seeds of sherl: 2 on CoLA; 1 on RTE." in run_report()
    assert read_table("--no-published", source="published") == read_table("--split", "dev", source="published") == []


@pytest.mark.parametrize(
    ("model", "row_count"),
    [("t5-large", 5), ("/hub/models--google-t5--t5-base/snapshots/a9", 10), ("google/flan-t5-base", 0)],
)
def test_published_rows_match_backbone_and_their_average(model, row_count):
    figures = published.get_published_figures([model])
    assert len(figures) == row_count
    for _, _, _, *scores, average in figures.values():
        assert sum(scores) / 8 == pytest.approx(average, abs=0.1)


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"recipe": "paper"}, "paper recipe"),
        ({"splits": ["dev"]}, "default recipe, dev"),
        ({"backbone_fingerprint": "other"}, "(weights other)"),
        ({"data_fingerprint": "other"}, "one of several data sets (data other)"),
        ({"train_examples": 9000, "full_train_examples": 9000}, "trained on 9,000 rows"),
        ({"overrides": {"lr": 0.01, "options": {"rank": 4}}}, "sherl (lr=0.01, options.rank=4)"),
        ({"settings": {"epochs": 5, "seed": 1}}, "sherl (epochs=5)"),
        ({"train_examples": 400, "overrides": {"max_train_examples": 400}}, "a sample: trained on 400 of 8,000"),
        ({"scored_count": 100, "overrides": {"max_eval_examples": 100}}, "a sample: scored on 100 of 500 rows"),
    ],
)
def test_runs_with_different_settings_are_not_averaged(tmp_path, read_table, run_report, change, expected_text):
    save_runs(tmp_path, build_record(), build_record(score=80, seed=1, **change))
    assert select_columns(read_table(), "cola_seeds") == [("1",), ("1",)]
    assert expected_text in run_report()


def test_sampled_and_complete_tasks_use_one_row_with_marked_average(tmp_path, run_report):
    sample_overrides = {"max_train_examples": 400, "splits": ["paper_test"]}
    save_runs(tmp_path, build_record(), build_record("qqp", 90, train_examples=400, overrides=sample_overrides))
    save_runs(tmp_path, build_record("qqp", 80, train_examples=50))
    text = run_report("--format", "markdown", "--tasks", "cola,qqp")
    assert "| 60.0 | 90.0<sup>a</sup> | 75.0<sup>a</sup> | 1 |\n| sherl | 0.85 | 3.00 | 0.50 |  | 80.0<sup>b" in text


def test_cpu_and_multi_rank_peaks_are_marked(tmp_path, run_report):
    save_runs(tmp_path, build_record(world_size=2, memory=build_peaks(3, 0) + build_peaks(4.5, 1)))
    save_runs(tmp_path, build_record(method="lst", memory=build_peaks(cpu=True)))
    text = " ".join(run_report().split())
    assert "lst 0.85 3.00† 0.50 60.0 1 sherl 0.85 4.50‡ 0.50 60.0" in text
    assert "resident peak" in text


def test_non_glue_tasks_have_separate_table(tmp_path, read_table):
    save_runs(
        tmp_path, build_record(), build_record("mail", splits=["dev"]), build_record("sample", 90, splits=["dev"])
    )
    assert select_columns(
        read_table("--split", "paper_test"), "split", "cola_score", "mail_score", "sample_score", "average"
    ) == [("paper_test", "60.0", "", "", ""), ("dev", "", "50.0", "80.0", "")]


def test_different_tokenizers_get_separate_rows(tmp_path, read_table):
    save_runs(tmp_path, build_record(tokenizer_fingerprint="one"), build_record(seed=1))
    assert select_columns(read_table(), "cola_seeds") == [("2",)]
    save_runs(tmp_path, build_record(tokenizer_fingerprint="two"))
    assert [row["settings"] for row in read_table()] == ["tokenizer=one", "tokenizer=two", "tokenizer=unknown"]


@pytest.mark.parametrize("keep_run_directories", [True, False])
@pytest.mark.parametrize(
    ("change", "label"),
    [
        ({"zero_stage": 3}, "zero_stage=3"),
        ({"world_size": 2}, "world_size=2"),
        ({"execution": {"checkpointing": "true"}}, "checkpointing=true"),
        ({"memory": build_peaks(2.5, cpu=True)}, "device=cpu"),
    ],
)
def test_memory_settings_get_separate_rows_and_duplicate_run_counts_once(
    tmp_path, read_table, run_report, change, label, keep_run_directories
):
    first, second = directories = [tmp_path / "first", tmp_path / "second"]
    runs = [build_record(score=60 + 2 * seed, seed=seed, execution={"checkpointing": "false"}) for seed in range(2)]
    save_runs(first, *runs)
    save_runs(second, replace(runs[0], **{"memory": build_peaks(2.5)} | change))
    for directory in directories:
        write_summaries(directory)
        for path in [] if keep_run_directories else list(directory.glob("run0*")):
            shutil.rmtree(path)
    rows = read_table(directories=directories)
    assert rows == read_table(directories=directories[::-1])
    assert select_columns(rows, "cola_score", "cola_seeds") == [("61.0", "2")] * 2
    assert {row["train_memory"]: label in row["memory_settings"] for row in rows} == {"3.0": False, "2.5": True}
    assert re.search(rf"sherl \[{label}\] +0.85 +2.50", run_report(directories=directories))


def test_notes_list_settings_of_each_memory_peak(tmp_path, run_report):
    lora = build_record(method="lora", zero_stage=3, execution={"max_tokens": "512"})
    save_runs(
        tmp_path, lora, build_record(execution={"max_tokens": "512", "cache": "on"}, hardware={"seeds_together": "2"})
    )
    text = run_report()
    assert "Train memory was measured with device=gpu, world_size=1, max_tokens=512." in text
    assert "Train memory of lora: zero_stage=3." in text
    assert "Train memory of sherl: zero_stage=0, cache=on, seeds_together=2." in text


def test_note_lists_tasks_that_memory_peak_covers(tmp_path, run_report):
    save_runs(tmp_path, build_record(), build_record("rte", zero_stage=3))
    assert "Memory of sherl [zero_stage=3] covers RTE only." in run_report()


def test_mixed_compute_dtypes_are_marked(tmp_path, run_report, read_table):
    save_runs(tmp_path, build_record(hardware=BF16), build_record(method="lst", hardware=BF16))
    assert "§" not in run_report()
    save_runs(tmp_path, build_record(seed=1, hardware=FP32), build_record(method="lora", hardware=FP32))
    assert re.findall(r"^(\w+) .* (60\S+)", run_report("--no-published"), re.MULTILINE) == [
        ("lora", "60.0"),
        ("lst", "60.0§"),
        ("sherl", "60.0±0.0¶"),
    ]
    assert "mixes precisions" in read_table()[2]["notes"]
    assert r"60.0\textsuperscript{\S{}}" in run_report("--format", "latex")


@pytest.mark.parametrize(
    ("paths", "columns"),
    [
        (("/x/a/train.csv", "/x/b/train.csv"), ("a/train.csv", "b/train.csv")),
        (("/a/x/train.csv", "/b/x/train.csv"), ("a/x/train.csv", "b/x/train.csv")),
        (("/a/train.csv", "/a/train.tsv"), ("train.csv", "train.tsv")),
        (("/a/train.csv", "/a/train.csv"), ("train.csv (data one)", "train.csv (data two)")),
        (("", ""), ("train (data one)", "train (data two)")),
    ],
)
def test_data_sets_with_equal_names_get_separate_columns(tmp_path, read_table, paths, columns):
    save_runs(tmp_path, build_custom_record(paths[0], "one", 60), build_custom_record(paths[1], "two", 80))
    for flags in ((), ("--tasks", "train")):
        assert select_columns(read_table(*flags), *(f"{column}_score" for column in columns)) == [("60.0", "80.0")]


def test_copy_or_sample_of_file_uses_same_column(tmp_path, read_table):
    save_runs(tmp_path, build_custom_record("/a/train.csv", "one", 60))
    save_runs(tmp_path, build_custom_record("/b/train.csv", "one", 62, seed=1))
    save_runs(tmp_path, build_custom_record("/a/train.csv", "sample", 50, train_examples=100))
    assert select_columns(read_table(), "train_score") == [("61.0",), ("50.0",)]
