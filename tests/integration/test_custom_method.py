"""`--method package.module:Class`: a method that lives outside the package."""

import shutil
import sys
from textwrap import dedent

import pytest
import torch
from safetensors.torch import load_file
from support.driver import run_case
from support.launching import EXACT, ROOT, launch
from support.outputs import get_only_run, read_csv, read_losses

from dist_glue import api, plan, predict, report
from dist_glue.errors import UserError

METHOD = "output_scale:OutputScale"
TEXTS = ["the film was good", "not a bit of it"]
HEADER = """
from dataclasses import dataclass
from dist_glue.config.recipes import LearningRates
from dist_glue.methods.base import Method, Network
from dist_glue.methods.peft.base import PeftNetwork
from dist_glue.methods.peft.lora import Lora
from dist_glue.models.factory import LayerFactory
"""


@pytest.fixture
def case(tiny_model, tmp_path, monkeypatch):
    """The example is in the working directory, as a user's module would be."""
    shutil.copy(ROOT / "examples/output_scale.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    rows = {"tasks": "sample", "max_train_examples": 12, "max_eval_examples": 4, "batch_size": 6, "max_steps": 3}
    yield {"model": tiny_model, "method": METHOD, "output": "runs", **rows}
    for module_name in ("output_scale", "invalid_method"):
        sys.modules.pop(module_name, None)


def test_custom_method_trains_resumes_reports_and_predicts(case, tmp_path, capsys):
    case |= {"set": ["initial_scale=0.5", "train_norms=true", "name_filter=decoder.block.2"]}
    (run,) = api.train(**case | {"output": "uninterrupted"})
    weights = load_file(run.folder / "weights.safetensors")
    assert run.record.settings["options"] == {
        "initial_scale": 0.5,
        "train_norms": True,
        "name_filter": "decoder.block.2",
    }
    assert sum(key.endswith(".scale") for key in weights) == 2 and sum("norm" in key for key in weights) == 17

    run_case(case | {"fault": ["stop", 0, 2]})
    (resumed,) = run_case(case)
    assert "Resuming at step 2" in capsys.readouterr().out
    torch.testing.assert_close(load_file(resumed / "weights.safetensors"), weights, rtol=0, atol=0)

    report.main(["runs"])
    assert METHOD in capsys.readouterr().out
    plan.main(["--model", case["model"], "--method", METHOD, "--tasks", "cola", "--device-gb", "8"])
    assert METHOD in capsys.readouterr().out

    expected = run.predict(TEXTS)
    assert api.load("runs", method=METHOD).predict(TEXTS) == expected
    (tmp_path / "input.csv").write_text("sentence\n" + "\n".join(TEXTS))
    predict.main(["runs", "--input", "input.csv", "--method", METHOD])
    assert [row["prediction"] for row in read_csv("predictions.csv")] == [prediction.value for prediction in expected]


def test_stored_run_never_imports_method_that_is_not_named(case, tmp_path, capsys):
    run_case(case)
    del sys.modules["output_scale"]
    (tmp_path / "input.csv").write_text("sentence\ngood\n")
    report.main(["runs"])
    run_case(case | {"method": "frozen"})
    directory = next(tmp_path.glob("runs/*OutputScale*"))
    assert "dev" in api.load(directory).scores
    with pytest.raises(UserError, match=f"custom method '{METHOD}', which is imported only if you name it"):
        api.load(directory).predict(TEXTS)
    with pytest.raises(SystemExit):
        predict.main([str(directory), "--input", "input.csv"])
    assert "give it as --method" in capsys.readouterr().err
    assert "output_scale" not in sys.modules and not (tmp_path / "predictions.csv").exists()


def test_edited_method_source_starts_new_run(case, tmp_path, capsys):
    original = run_case(case)
    with (tmp_path / "output_scale.py").open("a") as stream:
        stream.write("OutputScale.trainable_fraction = 0.02\n")
    assert run_case(case) != original and "the method's source changed" in capsys.readouterr().out


def test_custom_method_has_equal_losses_at_every_zero_stage(case, tmp_path):
    (expected,) = run_case(case | EXACT)
    launch(2, [case | EXACT | {"zero": stage, "output": tmp_path / f"stage{stage}"} for stage in range(4)])
    for stage in range(4):
        directory = get_only_run(tmp_path / f"stage{stage}")
        assert api.load(directory).record.zero_stage == stage
        assert read_losses(directory) == pytest.approx(read_losses(expected), rel=1e-3)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "import missing_package",
            "can't import invalid_method: ModuleNotFoundError: No module named 'missing_package'",
        ),
        ("def broken(:", "can't import invalid_method: SyntaxError"),
        ("", "invalid_method has no attribute 'Custom'"),
        ("class Custom: pass", "is not a subclass of"),
        ("class Custom(Method): pass", "must set learning_rates"),
        ("class Custom(Method): learning_rates = None", "must define build"),
        ("class Custom(Lora): size: int = 1", "needs the decorator"),
        ("class Custom(Lora): backbone_bits = (4,)", "must set backbone_bits"),
        ("class Custom(Lora): build = lambda self: None", r"with the parameters \(self, context\)"),
        ("@dataclass(frozen=True, kw_only=True)\nclass Custom(Lora): size: int", "option size a default"),
        ("@dataclass(frozen=True)\nclass Custom(Lora): size: complex = 1j", "unsupported type"),
        ("class Custom(Lora): build = lambda self, context: 3", "returned int, not"),
        ("class Custom(Lora): build = lambda self, context: Network(context)", "must define forward"),
        (
            "class Custom(Lora): build = lambda self, context: "
            "PeftNetwork(context, LayerFactory(context.weight_loader))",
            "without trainable parameters",
        ),
        (
            """
            class StatesNetwork(PeftNetwork):
                apply_head = lambda self, states: states
            class Custom(Method):
                learning_rates = None
                build = lambda self, context: StatesNetwork(context, LayerFactory(context.weight_loader))
            """,
            r"forward returned \(4, 1, 32\); expected the head's output, \(4, 2\)",
        ),
    ],
    ids=lambda value: " ".join(value.split())[:30],
)
def test_invalid_method_is_rejected_in_one_line(case, tmp_path, source, message):
    (tmp_path / "invalid_method.py").write_text(HEADER + dedent(source))
    with pytest.raises(UserError, match=message) as raised:
        run_case(case | {"method": "invalid_method:Custom"})
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("name", ["output_scale.py:OutputScale", "output_scale.OutputScale", "dir/module:Class", "a:"])
def test_malformed_import_path_is_rejected(case, name):
    with pytest.raises(UserError, match=r"expected package\.module:Class"):
        run_case(case | {"method": name})
