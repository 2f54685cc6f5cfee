"""Fixtures that run `report` in this process, by default on `tmp_path`."""

import csv
import io

import pytest

from dist_glue.report import main


@pytest.fixture
def run_report(tmp_path, capsys):
    def run_command(*flags, directories=(tmp_path,)):
        main([*map(str, directories), *map(str, flags)])
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def read_table(run_report):
    def read_csv_format(*flags, source="measured", **options):
        rows = csv.DictReader(io.StringIO(run_report("--format", "csv", "--no-html", *flags, **options)))
        return [row for row in rows if row["source"] == source]

    return read_csv_format
