"""The README's commands and Python example, under the real launchers."""

import re
import shutil
import sys

from support.launching import ROOT
from support.markdown import find_code_blocks, run_shell
from support.outputs import read_csv

README = (ROOT / "README.md").read_text()
SAMPLE = ROOT / "dist_glue/data/sample"


def test_make_demo_trains_real_t5_small_on_two_sharded_ranks(tmp_path):
    assert "make demo" in find_code_blocks(README, "sh")[0]
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(ROOT / "launchers", tmp_path / "launchers")
    output = run_shell(
        f"make --no-print-directory demo VENV={sys.prefix} --assume-old={sys.prefix}/.installed", tmp_path
    )
    runs = {
        row["method"]: (row["status"], row["world_size"], row["zero_stage"])
        for row in read_csv(tmp_path / "runs/demo/runs.csv")
    }
    assert runs == dict.fromkeys(("frozen", "sherl"), ("finished", "2", "3"))
    assert "dev (rows)" in output and output.endswith("tensorboard --logdir runs/demo\n")


def test_readme_commands_and_example_run(tmp_path, tiny_model, synthetic_glue):
    """As written, but with a tiny model and three small tasks instead of T5-large and all of GLUE."""
    shutil.copy(SAMPLE / "train.tsv", tmp_path / "tickets.csv")
    shutil.copy(SAMPLE / "dev.tsv", tmp_path / "new.csv")
    script = "".join(find_code_blocks(README, "sh")[1:]).replace("\\\n", "")
    script = re.sub(r"--model \S+", "", script)
    script = re.sub(
        r"(dist_glue\.train|dist-glue train|dist-glue plan)", rf"\1 --model {tiny_model} --max-steps 2", script
    )
    script = re.sub(r"--tasks \S+", "--tasks rte,stsb,mnli", script)
    output = run_shell(f"export DIST_GLUE_DATA={synthetic_glue}\n{script}", tmp_path)
    assert len(read_csv(tmp_path / "predictions.csv")) == 100 and (tmp_path / "submission/RTE.tsv").exists()
    assert "<svg" in (tmp_path / "runs/glue/report.html").read_text() and "fits" in output
    (example,) = find_code_blocks(README, "python")
    (tmp_path / "example.py").write_text(example.replace("google-t5/t5-small", tiny_model))
    assert "Prediction(value=" in run_shell("python example.py", tmp_path)
