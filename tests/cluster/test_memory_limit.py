"""A new process stays under --device-gb by the kernel's count, with a backbone too large to be resident."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.task_files import write_topic_file

from benchmarks.harness import format_train_command
from benchmarks.streaming import measure_resident_peak
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runs.records import RunRecord
from dist_glue.runtime.device_memory import GIB

DEVICE_GB = 1.35


@pytest.fixture(scope="module")
def pickled_model(tmp_path_factory):
    """T5-base in fp32, in the format from before torch 1.6: 0.83 GiB."""
    pretrained, directory = PretrainedWeights("google-t5/t5-base"), tmp_path_factory.mktemp("pickled")
    pretrained.config.save_pretrained(directory)
    pretrained.tokenizer.save_pretrained(directory)
    torch.save(load_file(pretrained.paths[0]), directory / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    yield directory
    shutil.rmtree(directory)


@pytest.mark.parametrize("method", ["lst", "lora"])
def test_training_and_prediction_stay_under_device_gb(pickled_model, tmp_path, method):
    job = {"model": pickled_model, "method": method, "tasks": "sample", "max_train_examples": 32, "max_steps": 2}
    job |= {
        "max_eval_examples": 8,
        "device_gb": DEVICE_GB,
        "output": tmp_path / "runs",
        "cache_dir": tmp_path / "cache",
    }
    assert measure_resident_peak(format_train_command(job)) <= DEVICE_GB * GIB
    record = RunRecord.load(directory := next(tmp_path.glob("runs/*/")))
    assert record.execution["stream_backbone"] == "true"
    assert max(peak.peak_bytes for peak in record.memory) <= DEVICE_GB * GIB
    flags = [
        "--input",
        write_topic_file(tmp_path / "rows.jsonl", 60),
        "--text-columns",
        "text",
        "--output",
        tmp_path / "p.csv",
    ]
    command = [sys.executable, "-m", "dist_glue.predict", directory, *flags, f"--device-gb={DEVICE_GB}"]
    assert measure_resident_peak(command) <= DEVICE_GB * GIB
