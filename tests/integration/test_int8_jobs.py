"""Jobs with --precision int8."""

from functools import partial

import pytest
from support.driver import run_case
from support.interruption import assert_equal_outputs, create_resumable_case
from support.outputs import assert_equal_weights, read_csv, read_losses

from dist_glue.errors import UserError
from dist_glue.inference.options import InferenceOptions
from dist_glue.inference.saved_run import SavedRun
from dist_glue.models import int8_check
from dist_glue.training import precision_choice

TEXTS = (["the film was good", "not a bit of it"],)


@pytest.fixture
def create_case(tiny_model, tmp_path):
    return partial(create_resumable_case, tiny_model, tmp_path, precision="int8")


@pytest.mark.parametrize("method", ["sherl", "lora"])
def test_int8_run_follows_fp32_streams_and_predicts_in_int8(create_case, tmp_path, method):
    settings = {"method": method, "max_steps": 4, "cache_dir": tmp_path / "shared-cache"}
    (reference,) = run_case(create_case("fp32", precision="fp32", **settings))
    reference_entries = set(tmp_path.glob("shared-cache/*.taps"))
    (directory,) = run_case(create_case("int8", **settings, device_gb=8))
    assert len(set(tmp_path.glob("shared-cache/*.taps"))) == 2 * len(reference_entries)
    assert read_losses(directory) != read_losses(reference)
    assert read_losses(directory) == pytest.approx(read_losses(reference), rel=0.05)
    (streamed,) = run_case(create_case("streamed", method=method, max_steps=4, stream_backbone=True))
    assert_equal_weights(streamed, directory)
    default, int8, fp32 = (
        SavedRun(directory, options=InferenceOptions(precision)).compute_probabilities(TEXTS)
        for precision in (None, "int8", "fp32")
    )
    assert (default == int8).all() and 0 < abs(int8 - fp32).max() < 0.05


def test_stopped_int8_run_resumes_to_equal_weights(create_case, tmp_path):
    run_case(create_case("uninterrupted", method="adapter"))
    run_case(create_case("stopped", method="adapter", fault=["stop", 0, 5]))
    run_case(create_case("stopped", method="adapter"))
    assert_equal_outputs(tmp_path / "stopped", tmp_path / "uninterrupted")


@pytest.mark.parametrize("method", ["full", "mp-ismoe-sherl"])
def test_methods_with_their_own_weight_format_are_rejected(create_case, method):
    with pytest.raises(UserError, match=f"--precision int8 quantizes the frozen weights, and {method} needs them"):
        run_case(create_case("runs", method=method))


@pytest.fixture
def create_auto_case(create_case, monkeypatch):
    """`auto` on a CPU that is faster at int8, with a backbone and a task that count as large enough."""
    monkeypatch.setattr(int8_check, "MIN_HIDDEN_SIZE", 0)
    monkeypatch.setattr(int8_check, "has_slow_matmuls", lambda _: True)
    monkeypatch.setattr(precision_choice, "MIN_ROW_COUNT", 0)
    return partial(create_case, precision="auto")


def test_auto_takes_int8_only_if_the_outputs_are_kept(create_auto_case, monkeypatch, capsys):
    (explicit,) = run_case(create_auto_case("explicit", precision="int8", max_steps=3))
    (directory,) = run_case(create_auto_case("accurate", max_steps=3))
    assert "the frozen backbone runs in int8" in capsys.readouterr().out
    assert_equal_weights(directory, explicit)
    assert SavedRun(directory).record.uses_int8 and SavedRun(directory).plan.precision == "int8"

    monkeypatch.setattr(int8_check, "MAX_ERROR", 1e-4)
    (directory,) = run_case(create_auto_case("inaccurate", max_steps=3))
    assert "does not run in int8" in capsys.readouterr().out
    assert not SavedRun(directory).record.uses_int8 and SavedRun(directory).plan.precision == "auto"


@pytest.mark.parametrize("max_errors", [(1.0, 0.0), (0.0, 1.0)])
def test_resumed_auto_run_keeps_its_precision(create_auto_case, monkeypatch, tmp_path, max_errors):
    monkeypatch.setattr(int8_check, "MAX_ERROR", max_errors[0])
    run_case(create_auto_case("uninterrupted"))
    run_case(create_auto_case("stopped", fault=["stop", 0, 5]))
    monkeypatch.setattr(int8_check, "MAX_ERROR", max_errors[1])
    (directory,) = run_case(create_auto_case("stopped"))
    assert_equal_outputs(tmp_path / "stopped", tmp_path / "uninterrupted")
    assert SavedRun(directory).record.uses_int8 == bool(max_errors[0])


def test_auto_trains_lora_in_int8_and_scores_it_in_float(create_auto_case):
    (directory,), (explicit,) = (
        run_case(create_auto_case(name, method="lora", max_steps=3, precision=name)) for name in ("auto", "int8")
    )
    assert_equal_weights(directory, explicit)
    assert SavedRun(directory).plan.precision == "auto"
    assert read_csv(directory / "predictions-dev.csv") != read_csv(explicit / "predictions-dev.csv")


@pytest.mark.parametrize("settings", [{"method": "full"}, {"method": "mp-ismoe-unipt"}, {"backbone_bits": 32}])
def test_auto_keeps_other_weight_formats(create_auto_case, settings):
    (directory,) = run_case(create_auto_case("runs", max_steps=1, **settings))
    assert not SavedRun(directory).record.uses_int8
