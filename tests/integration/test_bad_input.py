"""Bad input causes a one-line error and exit code 2, before any weights are loaded."""

import json
import shutil
import subprocess
import sys

import pytest
from support.launching import TRAIN, Ranks, format_flags

from dist_glue import train
from dist_glue.__main__ import COMMANDS
from dist_glue.models.loading import PretrainedWeights

ZERO2 = {"zero_optimization": {"stage": 2}}
CASES = [
    ("--method sherll", {}, "unknown method 'sherll'. Did you mean 'sherl'?"),
    ("--tasks cola,wnli", {}, "unknown task 'wnli'"),
    ("--precision fp16", {}, "overflow fp16"),
    ("--batch-size 0", {}, "--batch-size: expected an integer from 1"),
    ("--lr nan", {}, "--lr: expected a number"),
    ("--epoch 3", {}, "unrecognized arguments: --epoch"),
    ("--set rank=4", {}, "unknown setting of sherl: 'rank'"),
    ("--set width", {}, "NAME=VALUE"),
    ("--set taps=7", {}, "blocks are 0 to 2"),
    ("--method lora --set rank=0", {}, "--set rank: expected an integer from 1"),
    ("--method mp-ismoe-sherl --set experts=1", {}, "more than the 1 experts"),
    ("--method full --backbone-bits 8", {}, "full stores its backbone in 32 bits"),
    ("--tasks rte --data nowhere", {}, "nowhere"),
    ("--tasks rte --data .", {"RTE/train.tsv": "index\tsentence1\tsentence2\tlabel\n0\ta\tb\tmaybe\n"}, "maybe"),
    ("--train-file missing.csv", {}, "there is no file missing.csv"),
    ("--train-file a.csv --tasks cola", {}, "not both"),
    ("--eval-file a.csv", {}, "--eval-file needs --train-file"),
    ("--tasks sample --model bart", {"bart/config.json": {"model_type": "bart"}}, "it is an encoder-decoder"),
    ("--tasks sample --model t5", {"t5/config.json": {"model_type": "t5"}}, "has no tokenizer"),
    ("--tasks sample --model ./not/a/directory", {}, "is not a directory"),
    ("--config c.yaml", {"c.yaml": "epoch: 3"}, "unknown setting 'epoch'. Did you mean 'epochs'?"),
    ("--config c.yaml", {"c.yaml": "a: [b"}, "--config c.yaml"),
    ("--ds-config d.json", {}, "can't read the DeepSpeed file d.json"),
    ("--ds-config d.json --zero 3", {"d.json": ZERO2}, "is for stage 2, but --zero is 3"),
    ("--ds-config d.json", {"d.json": ZERO2 | {"fp16": {"enabled": True}}}, "enables fp16"),
    ("--ds-config d.json", {"d.json": ZERO2 | {"train_batch_size": 32}}, "--batch-size 100"),
    ("--ds-config d.json", {"d.json": ZERO2 | {"optimizer": {"type": "Adam"}}}, "defines its optimizer"),
    ("--ds-config d.json", {"d.json": {"zero_optimization": {"stage": 2, "typo": 1}}}, "DeepSpeed rejects its file"),
    ("--tasks sample --output existing", {"existing": "a file"}, "existing"),
]


@pytest.mark.parametrize(
    ("arguments", "files", "message"), CASES, ids=[f"{index} {case[0]}" for index, case in enumerate(CASES)]
)
def test_bad_input_causes_one_line_error_before_weights_load(
    tiny_model, tmp_path, monkeypatch, capsys, arguments, files, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PretrainedWeights, "paths", property(lambda _: pytest.fail("the weight files were looked up")))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    task_flags = [] if "--t" in arguments or "-file" in arguments else ["--tasks", "sample"]
    with pytest.raises(SystemExit) as exit_info:
        train.main(["--model", tiny_model, *task_flags, *arguments.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == 2 and line.startswith("error: ") and message in line


def test_error_names_truncated_weights_file(tiny_model, tmp_path, capsys):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(SystemExit):
        train.main(format_flags(model=model, tasks="sample", output=tmp_path / "runs"))
    assert "model.safetensors is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("bad_flags", [{"train_file": "missing.csv"}, {"method": "nothing"}], ids=str)
def test_two_ranks_print_error_once(tiny_model, bad_flags):
    with Ranks(2, TRAIN + format_flags(model=tiny_model, **bad_flags)) as job:
        assert job.wait() == [2, 2]
        assert len(job.output.splitlines()) == 1 and next(iter(bad_flags.values())) in job.output


@pytest.mark.parametrize(
    "arguments", [["--help"], *([name, "--help"] for name in COMMANDS), ["train", "--method", "no"]], ids=" ".join
)
def test_help_and_bad_flags_do_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dist_glue", *arguments], capture_output=True, text=True
    )
    assert result.returncode == (0 if "--help" in arguments else 2) and "torch" not in result.stderr.split()
    assert "usage: dist-glue" in result.stdout or "unknown method" in result.stderr
