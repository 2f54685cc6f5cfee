"""Tables as LaTeX."""

import re
import unicodedata
from functools import partial
from pathlib import Path

from dist_glue.reporting.tables import (
    BF16_MARK,
    CPU_MARK,
    INT8_MARK,
    INTERVALS_TITLE,
    MIXED_DTYPE_MARK,
    MULTI_RANK_MARK,
    Table,
)
from dist_glue.utils.text import replace_control_characters

# Outside a document these lines supply one, and inside one they do nothing. So the output compiles and can be pasted.
DOCUMENT_START = (
    r"\expandafter\ifx\csname @nodocument\endcsname\relax\else\documentclass{article}"
    r"\usepackage[margin=15mm]{geometry}\usepackage{booktabs}\begin{document}\def\finishtables{\end{document}}\fi"
)
DOCUMENT_END = r"\csname finishtables\endcsname"
# pdflatex's default fonts have these letters, and ASCII letters with these accents.
_OTHER_LETTERS, _ACCENTS = "ßæÆœŒøØłŁ", "\u0300\u0301\u0302\u0303\u0308\u030a\u0327"
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a line break, LaTeX reads `[` and `*` as its options
        "*": "{*}",
        "±": r"$\pm$",
        CPU_MARK: r"\dag{}",
        MULTI_RANK_MARK: r"\ddag{}",
        BF16_MARK: r"\S{}",
        INT8_MARK: r"\textdegree{}",
        MIXED_DTYPE_MARK: r"\P{}",
    }
)


def format_latex(tables: list[Table]) -> str:
    parts = [_format_latex(table, _create_label(table, tables)) for table in tables]
    return "\n".join([f"{DOCUMENT_START} % can be left out within a document", *parts, DOCUMENT_END]) + "\n"


def _create_label(table: Table, tables: list[Table]) -> str:
    def format_label(each: Table) -> str:
        parts = ("glue" if each.is_glue else "tasks", Path(each.model).name, each.recipe, each.split)
        return "tab:" + re.sub(r"[^a-z0-9]+", "-", "-".join(parts).lower())

    namesakes = [id(each) for each in tables if format_label(each) == format_label(table)]
    return format_label(table) + f"-{namesakes.index(id(table)) + 1}" * (len(namesakes) > 1)


def _replace_unsupported(character: str) -> str:
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_latin = base.isascii() and all(accent in _ACCENTS for accent in accents) and ord(character) < 0x180
    is_supported = is_latin or character in _OTHER_LETTERS or ord(character) in _LATEX_ESCAPES
    return character if is_supported else f"(U+{ord(character):04X})"


def _escape_text(local_paths: list[str], text: str) -> str:
    for path in sorted(local_paths, key=len, reverse=True):
        text = text.replace(path, Path(path).name)
    text = "".join(map(_replace_unsupported, replace_control_characters(text)))
    return text.translate(_LATEX_ESCAPES).replace("--", "-{}-")


def _format_latex(table: Table, label: str) -> str:
    escape = partial(_escape_text, table.local_paths)
    header = [escape(title) for title in table.get_header()]
    superscript = r"\textsuperscript{%s}"
    lines = [
        r"\begin{table*} % needs \usepackage{booktabs}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escape(table.title)}}}",
        rf"\label{{{label}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
    ]
    for heading, rows in table.get_sections():
        lines.append(r"\midrule")
        if heading:
            lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{heading}}}}} \\")
        lines += [
            " & ".join(cell.format_text(escape, r"$\pm$%s", superscript) for cell in row) + r" \\" for row in rows
        ]
    lines += [r"\bottomrule", r"\end{tabular}", r"\par\smallskip\raggedright"]
    for mark, text in table.notes:
        lines.append((superscript % escape(mark) if mark else "") + escape(text) + r"\par")
    lines.append(r"\end{table*}")
    if interval_grid := table.get_interval_grid():
        # A line for each cell, as eight tasks' intervals are wider than a page.
        first_line, *other_lines = (
            " & ".join(map(escape, row)) + r" \\" for row in _list_interval_lines(interval_grid)
        )
        lines += [r"\begin{table}", r"\centering\scriptsize", rf"\caption{{{escape(INTERVALS_TITLE)}}}"]
        lines += [
            rf"\label{{{label}-intervals}}",
            r"\begin{tabular}{llr}",
            r"\toprule",
            first_line,
            r"\midrule",
            *other_lines,
        ]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines)


def _list_interval_lines(grid: list[list[str]]) -> list[tuple[str, str, str]]:
    header, *rows = grid
    lines = [(title, row[0], row[index]) for index, title in enumerate(header) for row in rows if index and row[index]]
    return [("Task", "Method", "Score"), *lines]
