"""Generate the paper's result table and an HTML report from output directories."""

import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dist_glue.cli import Parser, handle_user_errors
from dist_glue.data.task_names import GLUE_TASK_NAMES, SPLITS
from dist_glue.errors import UserError
from dist_glue.reporting.baseline_advice import format_baseline_advice
from dist_glue.reporting.comparison import build_tables, select_results
from dist_glue.reporting.formats import FORMATS
from dist_glue.reporting.intervals import load_predictions, resample_results
from dist_glue.reporting.page import render_page
from dist_glue.reporting.row_settings import filter_records
from dist_glue.reporting.selection import select_best
from dist_glue.reporting.sources import load_finished_runs
from dist_glue.runs.summaries import MEMORY_FILE, METRICS_FILE, RUNS_FILE
from dist_glue.utils.files import reject_foreign_output, replace_atomically

HTML_FILE = "report.html"
# Matches the start of each output format: terminal, Markdown, LaTeX, CSV and HTML.
REPORT_SIGNATURE = re.compile(
    r".*\nMethod +Params %|\*\*.*\*\*\n\n\| Method \| Params %|(.*\n)?\\begin\{table\*\} % needs"
    r"|model,recipe,split,source,|<!doctype html>\n.*<title>dist_glue report</title>"
)


def _build_parser() -> Parser:
    parser = Parser("report", __doc__)
    parser.add_argument(
        "directories", nargs="+", type=Path, metavar="DIRECTORY", help="train's --output, or its three CSV files"
    )
    parser.add_argument("--format", choices=FORMATS, default="terminal", help="the table's format (default: terminal)")
    parser.add_argument(
        "--split", choices=SPLITS, help="the split of GLUE's tasks (default: paper_test where a run has it, else dev)"
    )
    parser.add_argument("--tasks", default="", metavar="A,B", help="show and average only these tasks")
    parser.add_argument("--method", default="", metavar="A,B", help="show only these methods")
    parser.add_argument("--run-name", action="append", default=[], metavar="NAME", help="show only runs with this name")
    parser.add_argument(
        "--where", action="append", default=[], metavar="NAME=VALUE", help="show only runs with this setting"
    )
    parser.add_argument(
        "--select-best", default="", metavar="A,B", help="for each task, pick these settings' best values on selection"
    )
    parser.add_argument("--no-published", action="store_true", help="hide the published rows")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the table here (default: standard output)")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not an earlier report")
    html_group = parser.add_mutually_exclusive_group()
    html_group.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help=f"the HTML report's path (default: {HTML_FILE} in the first directory)",
    )
    html_group.add_argument("--no-html", action="store_true", help="write no HTML report")
    return parser


def _split_list(text: str) -> list[str]:
    return [name for item in text.split(",") if (name := item.strip())]


def _write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise UserError(f"can't write {path}: {error.strerror}. Specify another file with --output or --html") from None
    print(f"wrote {path}", file=sys.stderr)


@handle_user_errors
def main(argv: Sequence[str] | None) -> None:
    arguments = _build_parser().parse_args(argv)
    html_path = None if arguments.no_html else arguments.html or arguments.directories[0] / HTML_FILE
    summary_names = (RUNS_FILE, METRICS_FILE, MEMORY_FILE)
    reserved_paths = {(directory / name).resolve() for directory in arguments.directories for name in summary_names}
    for path in filter(None, (arguments.output, html_path)):
        if path.resolve() in reserved_paths:
            raise UserError(f"{path} is a file that this report reads or writes already. Specify another path")
        reserved_paths.add(path.resolve())
        if not arguments.overwrite:
            reject_foreign_output(path, REPORT_SIGNATURE, "report")

    records, run_directories = load_finished_runs(arguments.directories)
    records = filter_records(records, _split_list(arguments.method), arguments.run_name, arguments.where)
    tasks = _split_list(arguments.tasks)
    results = select_results(records, arguments.split, tasks)
    if names := _split_list(arguments.select_best):
        results = select_best(results, names, run_directories)
    predictions = load_predictions(results, run_directories)
    resamples = resample_results(results, predictions)
    build_for_tasks = partial(build_tables, results, show_published=not arguments.no_published, resamples=resamples)
    tables = build_for_tasks(tasks)
    # Programs read the CSV format, so its GLUE columns don't depend on which runs exist.
    text = FORMATS[arguments.format](
        build_for_tasks(tasks or list(GLUE_TASK_NAMES)) if arguments.format == "csv" else tables
    )
    if arguments.output:
        _write_file(arguments.output, text)
    else:
        print(text, end="", flush=True)
        if arguments.format == "terminal":
            for advice in (advice for table in tables for advice in format_baseline_advice(table, run_directories)):
                print(f"\n{advice}", flush=True)
    if html_path:
        _write_file(html_path, render_page(tables, run_directories, predictions))


if __name__ == "__main__":
    main(None)
