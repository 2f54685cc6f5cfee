"""Tables as text for a terminal, Markdown, CSV or LaTeX."""

import io
import textwrap
from collections.abc import Callable
from dataclasses import astuple, replace

from dist_glue.reporting.latex import format_latex
from dist_glue.reporting.tables import (
    INTERVALS_TITLE,
    Cell,
    Row,
    Table,
    Value,
)
from dist_glue.runs.execution import format_settings
from dist_glue.utils.spreadsheet import CsvWriter
from dist_glue.utils.text import align_columns, escape_markdown, replace_control_characters

_NOTE_WIDTH = 100


def _format_terminal(table: Table) -> str:
    sections = table.get_sections()
    grid = [list(map(Cell, table.get_header())), *(row for _, rows in sections for row in rows)]
    columns = []
    for cells in zip(*grid, strict=True):
        # Deviations and marks are padded separately, so that the digits align.
        suffixes = [replace(cell, text="").format_text(str, "±%s", "%s") for cell in cells]
        suffix_width = max(map(len, suffixes))
        columns.append([cell.text + suffix.ljust(suffix_width) for cell, suffix in zip(cells, suffixes, strict=True)])
    lines = iter(align_columns(list(zip(*columns, strict=True))))
    header = next(lines)
    output_lines = [replace_control_characters(table.title), header]
    for heading, rows in sections:
        output_lines.append((f"-- {heading} " if heading else "").ljust(len(header), "-"))
        output_lines += [next(lines).rstrip() for _ in rows]
    output_lines.append("-" * len(header))
    for mark, text in table.notes:
        note = replace_control_characters(f"{mark} {text}".strip())
        output_lines += textwrap.wrap(
            note, _NOTE_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    if interval_grid := table.get_interval_grid():
        output_lines += ["", INTERVALS_TITLE, *map(str.rstrip, align_columns(interval_grid))]
    return "\n".join(output_lines) + "\n"


def _format_markdown(table: Table) -> str:
    header = [escape_markdown(title) for title in table.get_header()]
    grid = [header, [":--"] + ["--:"] * (len(header) - 1)]
    for heading, rows in table.get_sections():
        if heading:
            grid.append([f"**{heading}**"] + [""] * (len(header) - 1))
        grid += [[cell.format_text(escape_markdown, " ± %s", "<sup>%s</sup>") for cell in row] for row in rows]
    notes = [f"- {f'<sup>{mark}</sup> ' if mark else ''}{escape_markdown(text)}" for mark, text in table.notes]
    lines = [f"**{escape_markdown(table.title)}**", "", *(f"| {' | '.join(row)} |" for row in grid), "", *notes]
    if interval_grid := [list(map(escape_markdown, row)) for row in table.get_interval_grid()]:
        interval_grid.insert(1, [":--"] + ["--:"] * (len(interval_grid[0]) - 1))
        lines += ["", f"**{INTERVALS_TITLE}**", "", *(f"| {' | '.join(row)} |" for row in interval_grid)]
    return "\n".join(lines) + "\n"


def _format_csv(tables: list[Table]) -> str:
    """Return machine-readable CSV: one header for all tables, and numeric cells without marks."""
    tasks = list(dict.fromkeys(task for table in tables for task in table.tasks))
    header = ["model", "recipe", "split", "source", "method", "settings", "params_percent", "train_memory"]
    header += ["test_memory", *(f"{task}_{part}" for task in tasks for part in ("score", "sd", "seeds", "rows"))]
    interval_parts = ("low", "high", "difference", "difference_low", "difference_high")
    interval_header = [f"{name}_{part}" for name in (*tasks, "average") for part in interval_parts]
    stream = io.StringIO()
    writer = CsvWriter(stream)
    writer.write_rows(
        [
            [
                *header,
                "average",
                "average_sd",
                "notes",
                "memory_settings",
                "baseline",
                *interval_header,
                "run_name",
                *(f"{task}_pick" for task in tasks),
            ]
        ]
    )
    for table in tables:
        writer.write_rows(_build_csv_row(table, "measured", row, tasks) for row in table.measured)
        writer.write_rows(_build_csv_row(table, "published", row, tasks) for row in table.published)
    return stream.getvalue()


def _build_csv_row(table: Table, source: str, row: Row, tasks: list[str]) -> list[object]:
    def get_numbers(value: Value | None) -> list[float | None]:
        pair = (value.mean, value.deviation) if value else (None, None)
        return [None if number is None else round(number, 4) for number in pair]

    settings = ", ".join(filter(None, (table.common_settings if row.runs else "", row.variant)))
    cells: list[object] = [table.model, table.recipe if row.runs else "paper", table.split, source, row.method]
    cells += [settings, round(row.params_percent, 4), get_numbers(row.train_memory)[0], get_numbers(row.test_memory)[0]]
    for task in tasks:
        cells += [*get_numbers(row.scores.get(task)), row.seed_counts.get(task), row.scored_row_counts.get(task)]
    memory_notes = [text for mark, text in table.notes if row.train_memory and mark in row.train_memory.marks]
    notes = " ".join([*row.score_notes, *memory_notes])
    cells += [*get_numbers(row.average), notes, format_settings(row.memory_settings)]
    cells.append(table.baseline.score_label if table.baseline and row.runs else None)
    for task_set in [*([task] for task in tasks), table.tasks if row.average else [""]]:
        unpaired, paired = (
            astuple(interval) if interval else (None,) * 3 for interval in table.compute_intervals(row, task_set)
        )
        cells += [None if number is None else round(number, 4) for number in (*unpaired[1:], *paired)]
    return [*cells, row.name, *(row.picks.get(task) for task in tasks)]


def _join_tables(render: Callable[[Table], str]) -> Callable[[list[Table]], str]:
    return lambda tables: "\n".join(map(render, tables))


FORMATS = {
    "terminal": _join_tables(_format_terminal),
    "markdown": _join_tables(_format_markdown),
    "csv": _format_csv,
    "latex": format_latex,
}
