"""What `evaluate` prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from dist_glue.utils.text import align_columns, replace_control_characters

MAX_LISTED_COUNT = 10
MAX_TEXT_WIDTH = 70


def format_evaluation(evaluation: dict[str, Any]) -> str:
    metrics = ", ".join(f"{name} {value:.4g}" for name, value in evaluation.items() if isinstance(value, float))
    lines = [f"{evaluation['rows']:,} rows: {metrics}"]
    if unseen := evaluation["unseen_labels"]:
        listing = ", ".join(f"{name!r} ({count:,})" for name, count in list(unseen.items())[:MAX_LISTED_COUNT])
        remainder = f" and {len(unseen) - MAX_LISTED_COUNT:,} more" if len(unseen) > MAX_LISTED_COUNT else ""
        lines.append(
            replace_control_characters(f"Counted as wrong, as the run never saw these labels: {listing}{remainder}")
        )
    classes = sorted(evaluation["classes"], key=lambda scores: scores["f1"])
    lines += _format_section(f"Classes by F1, lowest first, of {len(classes):,}", classes[:MAX_LISTED_COUNT], 1)
    lines += _format_section("Most confused pairs", evaluation["confused_pairs"][:MAX_LISTED_COUNT], 2)
    lines += _format_section("Calibration", evaluation["calibration"], 0)
    mistakes = [{"texts": None} | mistake for mistake in evaluation["mistakes"][:MAX_LISTED_COUNT]]
    lines += _format_section("Worst mistakes, which are often wrong labels", mistakes, 4)
    return "\n".join(lines)


def _format_section(title: str, entries: Sequence[dict[str, Any]], left_column_count: int) -> Iterator[str]:
    if entries:
        header = [name.replace("_", " ") for name in entries[0]]
        yield f"\n{title}:"
        lines = align_columns(
            [header, *(list(map(_format_value, entry.values())) for entry in entries)], left_column_count
        )
        yield from map(str.rstrip, lines)


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    text = " | ".join(value) if isinstance(value, list) else str(value)
    return text if len(text) <= MAX_TEXT_WIDTH else f"{text[: MAX_TEXT_WIDTH - 1]}…"
