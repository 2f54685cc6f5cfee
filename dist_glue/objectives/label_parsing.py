"""Parse a user's labels as numbers or as classes. Standard library only, so that flags are validated quickly."""

import difflib
import math
import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

from dist_glue.errors import UserError

LabelKind = Literal["auto", "classes", "number", "multi"]
MAX_CLASSES = 1000
MAX_NUMBERED_CLASSES = 20  # more distinct integers than this could also be quantities
INTEGER = re.compile(r"[+-]?\d{1,18}")

_UNIT = re.compile("[$€£¥%]")
_PLAIN_NUMBER = re.compile(r"-?\d{1,30}(\.\d+)?")
_INTEGER_AS_FLOAT = re.compile(r"-?\d+(\.0+|,00?|(\.\d+)?[eE]\+\d\d)")
_NUMBER_PATTERNS = {  # by decimal mark; a space or an apostrophe groups digits in either
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True, slots=True)
class Label:
    """One distinct cell of the label column."""

    text: str
    location: str  # of its first row, for messages


def normalize_label(cell: str) -> str:
    """Collapse whitespace, and compose accents."""
    return " ".join(unicodedata.normalize("NFC", cell).replace("\u200b", "").split())


def _fold_typography(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2019", "'")


def _parse_number(text: str, decimal_mark: str) -> float | None:
    if decimal_mark == "." and _PLAIN_NUMBER.fullmatch(text):  # several times as fast, for a million distinct labels
        return float(text)
    text = _UNIT.sub("", _fold_typography(text)).strip()
    if not _NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        return None
    value = float(re.sub(rf"[^\d{decimal_mark}eE+-]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return any(_parse_number(text, mark) is not None for mark in _NUMBER_PATTERNS)


def parse_numbers(labels: list[Label]) -> list[float]:
    """Parse `labels`, which must all use the same decimal mark and the same unit."""
    unit = _UNIT.findall(labels[0].text)
    for label in labels:
        if _UNIT.findall(label.text) != unit:
            raise UserError(f"{label.location}: {label.text!r} is not in the unit of {labels[0].text!r}. Use one unit")
    point_values = [_parse_number(label.text, ".") for label in labels]
    # 1.250 and 3.500 alone are fractions at a fixed precision. Beside 500, or with commas, they may be thousands.
    has_fixed_precision = all("." in label.text and "," not in label.text for label in labels)
    uses_point = None not in point_values and (
        has_fixed_precision or any(_parse_number(label.text, ",") is None for label in labels)
    )
    comma_values = point_values if uses_point else [_parse_number(label.text, ",") for label in labels]
    if None not in point_values and None not in comma_values and point_values != comma_values:
        label = next(label for index, label in enumerate(labels) if point_values[index] != comma_values[index])
        raise UserError(
            f"{label.location}: {label.text!r} could have a decimal mark or a thousands separator. "
            "Remove the thousands separator, or add a fourth decimal digit"
        )
    values = min(point_values, comma_values, key=lambda values: values.count(None))
    if None in values:
        label = labels[values.index(None)]
        raise UserError(
            f"{label.location}: the label {label.text!r} is not a number like the others. "
            "Correct it, or pass --label-kind classes"
        )
    return [value for value in values if value is not None]


def are_classes(labels: list[Label], row_count: int, kind: LabelKind) -> bool:
    if kind != "auto":
        return kind == "classes"
    if 2 * sum(is_number(label.text) for label in labels) <= len(labels):
        if MAX_NUMBERED_CLASSES < len(labels) <= MAX_CLASSES and 2 * len(labels) > row_count:
            raise UserError(
                f"{labels[0].location}: {row_count} rows have {len(labels)} distinct labels, like {labels[0].text!r}. "
                "Check --label-column, or confirm with --label-kind classes"
            )
        return True
    values = set(parse_numbers(labels))
    if len(values) > MAX_CLASSES or not all(value.is_integer() for value in values):
        return False
    if len(values) > MAX_NUMBERED_CLASSES:
        raise UserError(
            f"{labels[0].location}: the labels are {len(values)} distinct integers, which could be classes or "
            "quantities. Pass --label-kind classes or --label-kind number"
        )
    return True


def normalize_integer(text: str) -> str:
    """Map "1.0" to "1". pandas writes integers as floats if their column has had a missing value."""
    text = _fold_typography(text)
    value = float(text.replace(",", ".")) if _INTEGER_AS_FLOAT.fullmatch(text) else math.nan
    return str(int(value)) if value.is_integer() else text


def list_classes(labels: list[Label]) -> tuple[str, ...]:
    """Return the class names, sorted; by value if all are integers."""
    if all(INTEGER.fullmatch(normalize_integer(label.text)) for label in labels):
        names = sorted({normalize_integer(label.text) for label in labels}, key=lambda name: (int(name), name))
    else:
        label_by_key: dict[str, Label] = {}
        for label in labels:
            first = label_by_key.setdefault(_fold_typography(label.text).casefold().removesuffix("."), label)
            if first.text != label.text:
                raise UserError(
                    f"{label.location}: the label {label.text!r} differs from {first.text!r} ({first.location}) only "
                    "in letter case or typography. Make them identical, or rename one if they are two classes"
                )
        names = [label_by_key[key].text for key in sorted(label_by_key)]
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"{labels[MAX_CLASSES].location}: there are {len(names):,} distinct labels, and the limit is "
            f"{MAX_CLASSES:,} classes. Check --label-column, or merge rare classes"
        )
    return tuple(names)


def find_class_indices(labels: list[Label], classes: tuple[str, ...]) -> list[int]:
    index_by_name = {name: index for index, name in enumerate(classes)}
    indices = [index_by_name.get(label.text, index_by_name.get(normalize_integer(label.text), -1)) for label in labels]
    if -1 in indices:
        label = labels[indices.index(-1)]
        name_by_key = {name.casefold(): name for name in classes}
        nearest = difflib.get_close_matches(label.text.casefold(), name_by_key, n=1)
        hint = f" (the nearest is {name_by_key[nearest[0]]!r})" if nearest else ""
        raise UserError(
            f"{label.location}: no training row has the label {label.text!r}{hint}. Correct it, or add such rows"
        )
    return indices


def list_unseen_classes(labels: list[Label], classes: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names that `classes` lacks. One that differs from a class only in letter case is an error."""
    known = set(classes)
    unseen = [label for label in labels if label.text not in known and normalize_integer(label.text) not in known]
    name_by_key = {name.casefold(): name for name in classes}
    for label in unseen:
        if name := name_by_key.get(label.text.casefold()):
            raise UserError(
                f"{label.location}: the label {label.text!r} differs from the run's {name!r} only in letter case"
            )
    if unseen and len(unseen) == len(labels):
        raise UserError(
            f"{unseen[0].location}: the run knows none of the labels, like {unseen[0].text!r}. Its own are like "
            f"{classes[0]!r}. Check --label-column"
        )
    return list_classes(unseen)


def _get_value_key(text: str) -> str:
    """Return one key for all representations of an integer or a boolean: 1, +1, 01 and 1.0; true and True."""
    if text.lower() in ("true", "false"):
        return text.lower()
    integer = normalize_integer(text.removeprefix("+"))
    return str(int(integer)) if INTEGER.fullmatch(integer) else text


def merge_equal_labels(labels: list[Label], kind: LabelKind) -> list[Label]:
    """Normalize equal integers or booleans to one text. With `--label-kind classes`, 01 and 1 stay distinct."""

    def get_key(text: str) -> str:
        is_code = kind == "classes" and re.fullmatch(r"0\d[\d.]*|\d+\.\d+", text)
        return text if is_code else _get_value_key(text)

    text_by_key = {get_key(label.text): label.text for label in labels}
    merged_keys = {get_key(label.text) for label in labels if label.text != text_by_key[get_key(label.text)]}
    return [Label(key, label.location) if (key := get_key(label.text)) in merged_keys else label for label in labels]


def match_class_names(labels: list[Label], classes: tuple[str, ...]) -> list[Label]:
    """Replace each label that is not in `classes` by the one class of the same value, if there is one."""
    names_by_key: dict[str, list[str]] = {}
    for name in classes:
        names_by_key.setdefault(_get_value_key(name), []).append(name)
    matches = [names_by_key.get(_get_value_key(label.text), []) for label in labels]
    return [
        Label(names[0], label.location) if len(names) == 1 else label
        for label, names in zip(labels, matches, strict=True)
    ]
