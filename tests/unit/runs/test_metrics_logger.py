"""TensorBoard events and the per-run CSV files, read back with TensorBoard's loader."""

import time

import pytest
from support.outputs import read_csv
from support.synthetic_runs import MEMORY_UNIT_BYTES, build_peaks, build_record
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from dist_glue.runs.metrics_logger import MetricsLogger
from dist_glue.runs.records import Evaluation

START_TIME = 1_700_000_000.0
HISTORY = [(step, 0, 1 / step, 0.01, 0.5, 100, START_TIME + 10 * step) for step in (1, 2, 3)]
EVALUATIONS = [Evaluation(1, START_TIME + 11, "dev", 40.0, None), Evaluation(3, START_TIME + 31, "dev", 50.0, 0.25)]
SETTINGS = {"lr": 0.01, "labels": "words", "options": {"width": 6, "taps": (1, 2)}}


def load_events(directory):
    return EventAccumulator(str(directory)).Reload()


def get_points(directory, tag):
    return [(event.step, event.wall_time, event.value) for event in load_events(directory).Scalars(tag)]


def write_and_load_events(directory, run):
    directory.mkdir(exist_ok=True)
    MetricsLogger.write_final(directory, HISTORY, EVALUATIONS, run)
    return load_events(directory)


def test_steps_keep_wall_time_across_resume_and_final_rewrite(tmp_path):
    for start in range(3):
        logger = MetricsLogger(tmp_path, "cola", HISTORY[:start], [])
        logger.add_step(HISTORY[start])
        logger.add_step((start + 2, 0, 9.0, 0.01, 0.5, 100, time.time()))  # not in the checkpoint
        logger.close()
    events = write_and_load_events(tmp_path, build_record(settings=SETTINGS))
    assert get_points(tmp_path, "cola/train/loss") == [(row[0], row[-1], pytest.approx(row[2])) for row in HISTORY]
    assert get_points(tmp_path, "cola/dev/score") == [(1, START_TIME + 11, 40), (3, START_TIME + 31, 50)]
    assert get_points(tmp_path, "cola/dev/loss") == [(3, START_TIME + 31, 0.25)]
    assert events.FirstEventTimestamp() == START_TIME + 10
    assert [row["step"] for row in read_csv(tmp_path / "steps.csv")] == ["1", "2", "3"]
    assert [list(row.values()) for row in read_csv(tmp_path / "evaluations.csv")] == [
        ["1", "dev", "40.0", ""],
        ["3", "dev", "50.0", "0.25"],
    ]


def test_every_run_declares_same_hparams_columns(tmp_path):
    runs = [
        build_record(settings=SETTINGS | {"average_weights": True}, execution={"cache": "on"}, splits=["dev"]),
        build_record("rte", method="frozen", settings=SETTINGS | {"options": {}}, splits=["selection"]),
    ]
    events = [write_and_load_events(tmp_path / run.run_id, run) for run in runs]
    first, second = (
        metadata.parse_experiment_plugin_data(run_events.PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG])
        for run_events in events
    )
    assert first == second
    assert {info.name for info in first.hparam_infos if info.differs} == {"method", "task", "seed", "lr", "zero_stage"}
    tags = {info.name.tag for info in first.metric_infos} & set(events[0].Tags()["scalars"])
    assert {tag.removeprefix("hparams/"): events[0].Scalars(tag)[0].value for tag in tags} == {
        "dev_score": 50,
        "train_memory_MiB": 3000,
        "test_memory_MiB": 500,
        "seconds": 12,
        "trainable_params": 17,
        "trainable_percent": pytest.approx(0.85),
        "backbone_params": 2000,
    }


def test_tasks_have_separate_tags_and_rank_peaks_have_one_tag(tmp_path):
    memory = build_peaks(3, rank=0) + build_peaks(1.5, rank=1)
    cola, rte = (
        write_and_load_events(tmp_path / task, build_record(task, settings=SETTINGS, memory=memory))
        for task in ("cola", "rte")
    )
    common_tags = set(cola.Tags()["scalars"]) & set(rte.Tags()["scalars"])
    assert {tag for tag in common_tags if not tag.startswith("hparams/")} == {"memory/peak_MiB_by_rank"}
    rank_peaks = [
        (event.step, event.value * 2**20 / MEMORY_UNIT_BYTES) for event in cola.Scalars("memory/peak_MiB_by_rank")
    ]
    assert rank_peaks == [(0, 3), (1, 2)]
    assert cola.Scalars("cola_final/paper_test/score")[0].value == 60


def test_foreign_event_files_are_kept(tmp_path):
    (foreign := tmp_path / "events.out.tfevents.1700000000.host.12.0").touch()
    MetricsLogger(tmp_path, "cola", HISTORY, []).close()
    assert foreign.exists()


def test_write_errors_are_raised_only_by_final_write(tmp_path):
    (tmp_path / "steps.csv").symlink_to("/dev/full")
    logger = MetricsLogger(tmp_path, "cola", HISTORY[:1], EVALUATIONS)
    logger.add_step(HISTORY[1])
    logger.close()
    with pytest.raises(OSError, match="No space"):
        MetricsLogger.write_final(tmp_path, HISTORY, EVALUATIONS, build_record(settings=SETTINGS))
