"""Parses label cells that contain several labels: list literals, or names joined by a separator."""

import ast
import json
from dataclasses import replace

from dist_glue.errors import UserError
from dist_glue.objectives.label_column import LabelColumn, apply_stored_classes
from dist_glue.objectives.label_parsing import Label, normalize_label

SEPARATORS = ",;|"


def _parse_literal(label: Label) -> list[str] | None:
    """Return None unless the cell is in brackets. JSON, Python, numpy and PostgreSQL each write lists differently."""
    if label.text[:1] + label.text[-1:] not in ("[]", "{}", "()"):
        return None
    # numpy separates items by spaces alone, and Python would concatenate the strings.
    inner = label.text[1:-1].strip().replace("' '", "', '")
    for parse in (json.loads, ast.literal_eval):
        try:
            items = parse(f"[{inner}]")
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            continue
        if not isinstance(items, list) or not all(isinstance(item, str | int | float) for item in items):
            raise UserError(f"{label.location}: {label.text[:80]!r} is not a flat list of labels")
        return [str(item if isinstance(item, str) or item % 1 else int(item)) for item in items]
    return inner.split() if inner.replace(" ", "").isdigit() else inner.split(",")


def detect_separator(labels: list[Label]) -> str | None:
    joined = [label for label in labels if _parse_literal(label) is None]
    examples = {mark: label for mark in SEPARATORS for label in reversed(joined) if mark in label.text}
    if len(examples) > 1:
        raise UserError(
            f"{next(iter(examples.values())).location}: the labels contain {' and '.join(map(repr, examples))}. "
            "Name the one between labels with --label-separator"
        )
    return next(iter(examples), None)


def split_labels(column: LabelColumn, separator: str | None) -> list[list[Label]]:
    """Return the names in each of the column's distinct cells. An empty cell has none."""
    item_lists = []
    for label in column.labels:
        if (items := _parse_literal(label)) is None:
            items = label.text.split(separator) if separator else [label.text]
        item_lists.append([Label(name, label.location) for item in items if (name := normalize_label(item))])
    if _are_multi_hot(item_lists):
        item_lists = [
            [Label(str(index), item.location) for index, item in enumerate(items) if item.text == "1"]
            for items in item_lists
        ]
    if not column.stored_classes:
        return item_lists
    names = iter(apply_stored_classes(replace(column, labels=[item for items in item_lists for item in items])).labels)
    return [[next(names) for _ in items] for items in item_lists]


def _are_multi_hot(item_lists: list[list[Label]]) -> bool:
    """Lists of indices would not repeat a value."""
    texts = [[item.text for item in items] for items in item_lists]
    is_binary = len(set(map(len, texts))) == 1 and all(set(items) <= {"0", "1"} for items in texts)
    return is_binary and any(len(set(items)) < len(items) or items == ["1", "0"] for items in texts)
