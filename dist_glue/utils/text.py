"""Formats numbers and tables as plain text."""

import re
import unicodedata
from collections.abc import Sequence

MEMORY_UNIT = "MiB/1000"  # what the papers call GB
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")  # `_` within a word is plain


def convert_to_memory_unit(size_bytes: int) -> float:
    return size_bytes / 2**20 / 1000


def format_row_count(used_count: int, full_count: int) -> str:
    return f"{used_count:,} of {full_count:,}" if used_count < full_count else f"{used_count:,}"


def replace_control_characters(text: str) -> str:
    """Replace line breaks and terminal control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", replace_control_characters(text))


def align_columns(rows: Sequence[Sequence[str]], left_column_count: int = 1) -> list[str]:
    """Return lines of equal width. The first `left_column_count` columns are left-aligned, the others right-aligned."""
    rows = [[replace_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(_get_display_width, column)) for column in zip(*rows, strict=True)]

    def pad_cell(column_index: int, cell: str) -> str:
        padding = " " * (widths[column_index] - _get_display_width(cell))
        return cell + padding if column_index < left_column_count else padding + cell

    return ["  ".join(pad_cell(index, cell) for index, cell in enumerate(row)) for row in rows]


def _get_display_width(text: str) -> int:
    base_characters = (character for character in text if not unicodedata.combining(character))
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in base_characters)
