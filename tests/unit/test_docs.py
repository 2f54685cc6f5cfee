"""The documentation's links, tables and example file."""

import re

import pytest
from support.launching import ROOT
from support.markdown import find_code_blocks, run_shell

from dist_glue.config.recipes import LearningRates
from dist_glue.config.settings import FLAGS, format_flag_name
from dist_glue.methods.loading import load_method_class
from dist_glue.methods.registry import METHODS
from dist_glue.runs.summaries import read_summaries


def test_custom_method_guide_quotes_example_file():
    example = (ROOT / "examples/output_scale.py").read_text()
    assert find_code_blocks((ROOT / "docs/methods.md").read_text(), "python") == [example]
    assert example.count("\n") < 60


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_resolve(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_training_flag_is_documented():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in FLAGS if format_flag_name(name) not in text] == []


def parse_markdown_tables(markdown):
    """Each table as its rows, and each row as its cells by heading."""
    tables = []
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        tables.append([dict(zip(headings, row, strict=True)) for row in rows])
    return tables


@pytest.mark.parametrize(
    "section",
    (ROOT / "docs/results.md").read_text().split("\n## ")[1:],
    ids=lambda section: section.partition("\n")[0],
)
def test_results_tables_match_reports_of_committed_files(section):
    """A table may leave out rows and columns, but not change a cell."""
    commands = re.findall(r"^dist-glue report benchmarks/.*", section, re.MULTILINE)
    markdown = "".join(run_shell(f"{command} --format markdown --no-html", ROOT) for command in commands)
    reported = [row for table in parse_markdown_tables(markdown) for row in table]
    documented_rows = [row for table in parse_markdown_tables(section) for row in table]
    assert bool(documented_rows) == bool(commands)
    assert [
        row for row in documented_rows if not any(row.items() <= reported_row.items() for reported_row in reported)
    ] == []


def test_documented_learning_rates_match_methods():
    tables = parse_markdown_tables((ROOT / "docs/training.md").read_text())
    (table,) = (table for table in tables if "Learning rate" in table[0])
    headings = ("`paper`", "`default`", "`default`, new labels", "Other backbones")
    documented = {
        name: LearningRates(*(float(row[heading]) if row[heading] else None for heading in headings))
        for row in table
        for name in re.findall(r"`(.+?)`", row["Learning rate"])
    }
    assert documented | {"frozen": None, "probe": None} == {
        name: load_method_class(name).learning_rates for name in METHODS
    }


def test_one_file_table_matches_committed_files():
    table = parse_markdown_tables((ROOT / "docs/one-file.md").read_text())[0]
    for row in table:
        records = read_summaries(ROOT / "benchmarks/results/one-file" / row["Results"].strip("`"))
        values = {(record.method, metric.metric): metric.value for record in records for metric in record.metrics}
        for heading, key, spec in (
            ("Default", ("sherl", "score"), ".1f"),
            ("`probe`", ("probe", "score"), ".1f"),
            ("Calibration error", ("sherl", "calibration_error"), ".3f"),
        ):
            assert row[heading] == (format(values[key], spec) if key in values else "")
        assert all(row["Backbone"] in record.model for record in records)
    assert len(table) >= 8
