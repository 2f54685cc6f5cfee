"""Reads a job's output files."""

import csv
from pathlib import Path

import torch
from safetensors.torch import load_file

from dist_glue.runs.records import RunRecord, list_run_directories


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def find_runs(output_directory):
    """Return each run's directory, by method, task and seed."""
    records = {directory: RunRecord.load(directory) for directory in list_run_directories(Path(output_directory))}
    return {(record.method, record.task, record.seed): directory for directory, record in records.items()}


def get_only_run(output_directory):
    (directory,) = list_run_directories(Path(output_directory))
    return directory


def read_losses(directory):
    return [float(row["loss"]) for row in read_csv(directory / "steps.csv")]


def count_logged_steps(output_directory):
    return max((path.read_text().count("\n") - 1 for path in Path(output_directory).glob("*/steps.csv")), default=0)


def read_scalars(directory):
    """Return every scalar in the event files, by tag, without TensorBoard's deduplication."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    scalars = {}
    for path in directory.glob("events.*"):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


def read_probabilities(directory):
    return [float(row["probability"]) for row in read_csv(directory / "predictions-dev.csv")]


def load_weights(directory):
    return load_file(directory / "weights.safetensors")


def assert_equal_weights(actual_directory, expected_directory):
    torch.testing.assert_close(load_weights(actual_directory), load_weights(expected_directory), rtol=0, atol=0)
