"""After any interruption, the same command produces the weights of an uninterrupted job."""

import errno
import os
import signal
from functools import partial
from pathlib import Path

import pytest
from support.driver import run_case
from support.interruption import STEP_COUNT, assert_equal_outputs, create_resumable_case, kill_job_during_write
from support.launching import TRAIN, Ranks, format_flags, wait_until
from support.outputs import count_logged_steps, find_runs, get_only_run, read_csv, read_losses

from dist_glue.errors import UserError


@pytest.fixture
def create_case(tiny_model, tmp_path):
    return partial(create_resumable_case, tiny_model, tmp_path)


@pytest.fixture(scope="module")
def default_output(tiny_model, tmp_path_factory):
    """The output directory of the default case, uninterrupted."""
    (directory,) = run_case(create_resumable_case(tiny_model, tmp_path_factory.mktemp("default"), "runs"))
    return directory.parent


@pytest.mark.parametrize(("name_substring", "write_number"), [("checkpoint", 3), (".taps", 2), ("weights", 1)])
def test_resume_after_sigkill_during_write(create_case, default_output, tmp_path, name_substring, write_number):
    kill_job_during_write(create_case("killed"), name_substring, write_number)
    run_case(create_case("killed"))
    assert_equal_outputs(tmp_path / "killed", default_output)


@pytest.mark.parametrize(
    "overrides",
    [
        {"cache_gb": 0},
        {"backbone_dropout": True},
        {"method": "lora"},
        {"method": "mp-ismoe-unipt", "set": "requantise_every=1"},
    ],
    ids=str,
)
def test_resume_after_repeated_stops(create_case, tmp_path, overrides):
    run_case(create_case("uninterrupted", **overrides))
    for step in (1, 2, 4, 6, 7, STEP_COUNT):
        assert run_case(create_case("stopped", **overrides, fault=["stop", 0, step])) is None
    run_case(create_case("stopped", **overrides))
    assert_equal_outputs(tmp_path / "stopped", tmp_path / "uninterrupted")


def test_resume_restores_best_epoch(create_case, tmp_path):
    paper_recipe = {"recipe": "paper", "warmup_steps": 1, "lr": 0.05, "splits": "dev"}
    run_case(create_case("uninterrupted", **paper_recipe))
    run_case(create_case("stopped", **paper_recipe, fault=["stop", 0, 10]))
    run_case(create_case("stopped", **paper_recipe))
    assert_equal_outputs(tmp_path / "stopped", tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP], ids=lambda member: member.name
)
def test_signal_saves_checkpoint_at_current_step(create_case, signal_number):
    case = create_case("runs", max_steps=100_000, save_every=100_000, max_train_examples=220, batch_size=1)
    with Ranks(1, TRAIN + format_flags(**case)) as job:
        wait_until(lambda: count_logged_steps(case["output"]) >= 2)
        job.processes[0].send_signal(signal_number)
        assert job.wait() == [128 + signal_number] and "The same command resumes" in job.output
    directory = get_only_run(case["output"])
    assert (directory / f"checkpoint-{len(read_losses(directory)):09}.safetensors").exists()


def test_checkpoints_are_saved_at_epoch_ends_and_after_save_interval(create_case, monkeypatch):
    saved_steps = []
    monkeypatch.setattr("dist_glue.training.run.save_checkpoint", lambda _, state: saved_steps.append(state.step))
    run_case(create_case("epochs", save_every=None))
    assert saved_steps == [4, 8, 12]
    monkeypatch.setattr("dist_glue.training.callbacks.SAVE_INTERVAL_SECONDS", 0)
    run_case(create_case("interval", save_every=None))
    assert saved_steps[3:] == list(range(1, STEP_COUNT + 1))


@pytest.mark.parametrize(
    "corrupt",
    [lambda contents: contents[: len(contents) // 2], lambda contents: contents[:-64] + b"\x01" * 64],
    ids=["truncated", "overwritten"],
)
def test_resume_skips_corrupt_checkpoint_and_recomputes_truncated_shard(create_case, default_output, capsys, corrupt):
    case = create_case("corrupt")
    run_case(case | {"fault": ["stop", 0, 7]})
    latest_checkpoint = max(get_only_run(case["output"]).glob("checkpoint-*"))
    latest_checkpoint.write_bytes(corrupt(latest_checkpoint.read_bytes()))
    latest_checkpoint.with_name(".tmpAb12Cd").touch()  # safetensors leaves such a file if it is killed
    os.truncate(next(case["cache_dir"].glob("*.taps")), 100)
    run_case(case)
    captured = capsys.readouterr()
    assert "is damaged" in captured.err and "Resuming at step 6" in captured.out
    assert_equal_outputs(case["output"], default_output)


def test_full_disk_causes_only_recomputation(create_case, tmp_path, monkeypatch, capsys):
    # Without a cache, as a matmul's last bits may depend on which rows are batched together.
    run_case(create_case("uninterrupted", cache_gb=0))
    failing_names = [".taps", "checkpoint", "weights"]

    def fsync(descriptor):
        if any(name in Path(f"/proc/self/fd/{descriptor}").readlink().name for name in failing_names):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        run_case(create_case("full_disk"))
    assert "training continues" in capsys.readouterr().err and not list((tmp_path / "full_disk").rglob("*.draft"))
    failing_names.remove("weights")
    run_case(create_case("full_disk"))
    assert_equal_outputs(tmp_path / "full_disk", tmp_path / "uninterrupted")


def test_checkpoint_of_newer_format_is_rejected_and_not_deleted(create_case, tmp_path, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr("dist_glue.runs.checkpoints.FORMAT", 99)
        run_case(create_case("runs", fault=["stop", 0, 2]))
    with pytest.raises(UserError, match="newer dist_glue"):
        run_case(create_case("runs"))
    assert list(get_only_run(tmp_path / "runs").glob("checkpoint-*"))


def test_concurrent_jobs_with_same_output_and_cache_train_each_run_once(create_case, tmp_path):
    grid = {"method": "sherl,unipt,lora", "seeds": "0,1,2", "seeds_together": 1}
    run_case(create_case("single", **grid))
    command = TRAIN + format_flags(**create_case("concurrent", **grid))
    with Ranks(1, command) as first, Ranks(1, command) as second:
        assert first.wait() + second.wait() == [0, 0], first.output + second.output
        assert (first.output + second.output).count(f"{STEP_COUNT}/{STEP_COUNT} steps") == 9
    assert read_csv(tmp_path / "concurrent/metrics.csv") == read_csv(tmp_path / "single/metrics.csv")
    concurrent_runs = find_runs(tmp_path / "concurrent")
    for key, directory in find_runs(tmp_path / "single").items():
        assert read_losses(concurrent_runs[key]) == read_losses(directory)
