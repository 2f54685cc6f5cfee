"""The `train` command that `report` prints for a missing `frozen` row."""

import csv
import io
import re
import shlex

from support.driver import run_case
from support.synthetic_runs import select_columns

from dist_glue import report, train


def test_advised_command_adds_frozen_score_to_same_column(tmp_path, tiny_model, capsys):
    def run_report(*flags):
        capsys.readouterr()
        report.main([str(output), *flags])
        return capsys.readouterr().out

    path, output = tmp_path / "train.csv", tmp_path / "runs"
    path.write_text(
        "".join(f"{'ab'[index % 2]}\tthe café card {index}\t{index}\n" for index in range(30)), encoding="cp1252"
    )
    file_flags = {"text_columns": "2", "label_column": "1", "encoding": "cp1252", "delimiter": "tab", "header": False}
    run_case({"model": tiny_model, "method": "lora", "train_file": path, "max_steps": 1, "output": output} | file_flags)
    [command] = re.findall(r"^  dist-glue train (.*)", run_report(), re.MULTILINE)
    train.main(shlex.split(command))
    assert "No frozen row" not in run_report()
    rows = csv.DictReader(io.StringIO(run_report("--format", "csv")))
    assert select_columns(rows, "method", "train_seeds") == [("frozen", "1"), ("lora", "1")]
