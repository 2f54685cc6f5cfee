"""Corrupt or stale state is detected, and recomputed where possible."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.driver import run_case
from support.launching import EXACT, SMALL, TESTS_DIRECTORY, launch
from support.outputs import assert_equal_weights, get_only_run, read_csv, read_losses

from dist_glue.config.settings import Settings
from dist_glue.errors import UserError
from dist_glue.features import cache
from dist_glue.runs import checkpoints
from dist_glue.runs.checkpoints import load_checkpoint, load_tensors, save_tensors
from dist_glue.runs.records import RunRecord
from dist_glue.runs.stored_runs import StoredRuns
from dist_glue.runtime import hardware

STORED_FORMATS = TESTS_DIRECTORY / "formats"


@pytest.fixture
def create_case(tiny_model, tmp_path):
    def create(name, **overrides):
        data = {"tasks": "sample", "max_train_examples": 40, "max_eval_examples": 10, "batch_size": 10}
        paths = {"output": tmp_path / name, "cache_dir": tmp_path / "cache", "cache_gb": 1}
        return {"model": tiny_model, "max_steps": 8, "max_tokens": 70, **data, **paths, **overrides}

    return create


@pytest.fixture
def train_file(tmp_path):
    path = tmp_path / "reviews.csv"
    path.write_text("text,label\n" + "".join(f"review number {index},{'ab'[index % 2]}\n" for index in range(100)))
    return path


def assert_equal_runs(actual_directory, expected_directory):
    assert_equal_weights(actual_directory, expected_directory)
    assert read_losses(actual_directory) == read_losses(expected_directory)


def flip_bit(path, offset, mask=1):
    with path.open("r+b") as stream:
        stream.seek(offset)
        value = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([value ^ mask]))


CORRUPTIONS = {
    "one_bit": lambda paths: flip_bit(paths[0], 100),
    "every_shard": lambda paths: [flip_bit(path, 0) for path in paths],
    "zeroed": lambda paths: paths[-1].write_bytes(bytes(paths[-1].stat().st_size)),
    "checksum": lambda paths: flip_bit(paths[1], paths[1].stat().st_size - 1),
}


def test_corrupt_shards_are_recomputed(create_case, tmp_path, capsys):
    (expected,) = run_case(create_case("clean"))
    contents = {path: path.read_bytes() for path in sorted((tmp_path / "cache").glob("*.taps"))}
    for name, corrupt in CORRUPTIONS.items():
        corrupt(list(contents))
        (actual,) = run_case(create_case(name))
        assert "failed their checksums, and are recomputed" in capsys.readouterr().err
        assert_equal_runs(actual, expected)
        assert all(path.read_bytes() == contents[path] for path in contents if path.exists())
        run_case(create_case(f"{name}_refill"))
        assert not capsys.readouterr().err.count("checksums")


def test_shard_corrupted_during_job_is_recomputed(create_case, tmp_path, monkeypatch, capsys):
    (expected,) = run_case(create_case("clean"))
    save_checkpoint = checkpoints.save_checkpoint

    def save_and_corrupt(directory, state):
        save_checkpoint(directory, state)
        if state.step == 4:
            CORRUPTIONS["every_shard"](list((tmp_path / "cache").glob("*.taps")))

    monkeypatch.setattr("dist_glue.training.run.save_checkpoint", save_and_corrupt)
    (actual,) = run_case(create_case("corrupted"))
    assert "Resuming at step 4" in capsys.readouterr().out
    assert_equal_runs(actual, expected)


def test_cache_is_disabled_when_recomputed_shards_are_corrupt_too(create_case, monkeypatch, capsys):
    (expected,) = run_case(create_case("uncached", cache_gb=0))
    write_file = cache.FeatureCache._write_file
    corrupt_write = staticmethod(lambda path, contents, checksums: write_file(path, bytes(len(contents)), checksums))
    monkeypatch.setattr(cache.FeatureCache, "_write_file", corrupt_write)
    (actual,) = run_case(create_case("faulty_disk"))
    assert "no longer cached" in capsys.readouterr().err
    assert_equal_runs(actual, expected)


def test_two_ranks_recover_from_corrupt_shard_at_stage_3(create_case, tmp_path):
    run_case(create_case("one_rank", **EXACT))
    flip_bit(next((tmp_path / "cache").glob("*.taps")), 100)
    output = launch(2, [create_case("two_ranks", zero=3, **EXACT)])
    assert output.count("failed their checksums") == 1
    assert read_losses(get_only_run(tmp_path / "two_ranks")) == pytest.approx(
        read_losses(get_only_run(tmp_path / "one_rank")), rel=1e-3
    )


def test_any_flipped_bit_in_checkpoint_header_is_detected(create_case, tmp_path):
    run_case(create_case("runs", method="prompt", set="length=1", save_every=2, fault=["stop", 0, 3]))
    directory = get_only_run(tmp_path / "runs")
    path = directory / "checkpoint-000000003.safetensors"
    contents = path.read_bytes()
    header = contents[: 8 + int.from_bytes(contents[:8], "little")].rstrip(b" ")
    version_offset = header.index(b'"format_version":"') + len(b'"format_version":"')
    flips = [(offset, 1 << offset % 7) for offset in range(len(header))] + [
        (version_offset, 1 << bit) for bit in range(8)
    ]
    for offset, mask in flips:
        path.write_bytes(contents)
        flip_bit(path, offset, mask)
        assert load_checkpoint(directory, warn=len).step == 2, (offset, mask)


def test_step_of_format_2_checkpoint_is_checked_against_history(tmp_path):
    directory = shutil.copytree(get_only_run(STORED_FORMATS / "2" / "stopped"), tmp_path / "run")
    (path,) = directory.glob("checkpoint-*")
    path.write_bytes(path.read_bytes().replace(b'step\\": 1', b'step\\": 9'))
    warnings = []
    assert load_checkpoint(directory, warnings.append).step == 0
    assert "its step is 9, but its history has 1" in warnings[0]


@pytest.mark.parametrize("key", ["history", "weights/encoder.g", "moments/exp_avg/encoder.g"])
def test_error_names_missing_checkpoint_key(create_case, tmp_path, capsys, key):
    run_case(create_case("runs", fault=["stop", 0, 3]))
    (path,) = get_only_run(tmp_path / "runs").glob("checkpoint-*")
    tensors, metadata = load_tensors(path)
    del tensors[key]
    save_tensors(path, tensors, metadata)
    if key == "history":
        run_case(create_case("runs"))
        assert "lacks the key 'history'" in capsys.readouterr().err
    else:
        with pytest.raises(UserError, match=f"lacks the key '{key.partition('/')[2]}'"):
            run_case(create_case("runs"))


def test_resumed_run_keeps_initial_precision(create_case, monkeypatch, capsys):
    capabilities = dict(torch.cpu.get_capabilities())

    def set_bf16_support(is_supported):
        monkeypatch.setattr(
            torch.cpu, "get_capabilities", lambda: capabilities | {"avx512_bf16": is_supported, "amx_bf16": False}
        )

    set_bf16_support(True)
    (expected,) = run_case(create_case("uninterrupted"))
    run_case(create_case("resumed", fault=["stop", 0, 3]))
    set_bf16_support(False)
    assert hardware.resolve_compute_dtype("auto", torch.device("cpu")) == torch.float32
    (actual,) = run_case(create_case("resumed"))
    assert "Keeping the bf16 matmuls" in capsys.readouterr().out
    assert RunRecord.load(actual).hardware["products"] == "torch.bfloat16"
    assert_equal_runs(actual, expected)


def test_row_indices_are_updated_after_file_is_reordered(create_case, train_file, capsys):
    def read_predictions(directory):
        lines = train_file.read_text().splitlines()[1:]
        return [(lines[int(row.pop("row"))], row) for row in read_csv(directory / "predictions-dev.csv")]

    case = create_case("runs", tasks=None, train_file=train_file)
    (directory,) = run_case(case)
    expected = read_predictions(directory)
    header, *lines = train_file.read_text().splitlines()
    train_file.write_text("\n".join([header, *reversed(lines)]))
    assert run_case(case) == [directory] and "rows have moved" in capsys.readouterr().out
    assert read_predictions(directory) == expected
    assert RunRecord.load(directory).data_files == {"train": str(train_file)}


def test_appended_row_starts_new_run_and_logs_cause(create_case, train_file, tmp_path, capsys):
    case = create_case("runs", tasks=None, train_file=train_file, max_train_examples=None, set="width=2")
    run_case(case | {"fault": ["stop", 0, 3]})
    stopped = get_only_run(tmp_path / "runs")
    train_file.write_text(train_file.read_text() + "one more review,a\n")
    assert run_case(case) != [stopped]
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Starting a new run"))
    assert "the data changed" in line and line.endswith(str(stopped))


def test_edited_tokenizer_creates_new_run(create_case, tiny_model, tmp_path, capsys):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    case = create_case("runs", model=model, max_steps=1)
    original = run_case(case)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"][100][1] -= 5
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    edited = run_case(case)
    assert edited != original and "the tokenizer changed" in capsys.readouterr().out
    assert run_case(case) == edited and "Already finished" in capsys.readouterr().out


def test_only_unfinished_run_of_same_job_pins_revision():
    record = replace(RunRecord.load(get_only_run(STORED_FORMATS / "2" / "stopped")), revision="abc")
    flags = {"model": SMALL, "tasks": "sample"}

    def find_revision(record, **overrides):
        settings = Settings.from_values(flags | overrides)
        return StoredRuns({Path(): record}).find_unfinished_revision(settings, settings.method)

    assert find_revision(record) == "abc"
    assert find_revision(replace(record, status="finished")) is None
    assert [find_revision(record, **overrides) for overrides in ({"seeds": 1}, {"tasks": "rte"})] == [None, None]
