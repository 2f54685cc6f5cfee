"""Reject labels that would parse as numbers or classes, but may be lists or codes."""

import re
from collections import Counter
from itertools import pairwise

from dist_glue.errors import UserError
from dist_glue.objectives.label_parsing import MAX_NUMBERED_CLASSES, Label, is_number

MIN_ROWS_PER_CODE = 4  # on average; measured values repeat less often

# As JSON, Python, numpy and PostgreSQL write lists. [Bug] and (none) are names.
_LIST_LITERAL = re.compile(
    r"""\[\ ?(-?[\d.]+(\ -?[\d.]+)*+\ ?)?] | \{}  # empty, or numbers
      | \[\ ?['"].*] | \{\ ?['"].*}  # quoted names
      | \[(?=.*,).*] | \{(?=.*,).*} | \((?=.*,)[^()]*\)""",
    re.VERBOSE,
)
_QUOTED_NAME_LIST = re.compile(r"""\[ ?(['"].*['"] ?)?]""")
_HALF_OPEN_INTERVAL = re.compile(r"\([^,]*,[^,]*]|\[[^,]*,[^,]*\)")
_INTEGER_LIST = re.compile(r"\d+(?:(?: ?[,;|] ?| )\d+)++")
_INDEX_OR_PAIR = re.compile(r"(0|[1-9]\d{0,5})(,(0|[1-9]\d{0,5}))?")
_QUARTER_FRACTIONS = {"0", "25", "5", "50", "75"}
_DOTTED_CODE = re.compile(r"\d+(\.\d+)?")
_MULTI_LABEL_HINT = "For several labels in a row, pass --label-kind multi"


def are_name_lists(labels: list[Label], is_list_column: bool) -> bool:
    """Whether every cell is certainly a list. In a text file, `[0, 10]` could also be the name of a range."""
    cells = [label.text for label in labels if label.text]
    if is_list_column:
        return all(cell.startswith("[") for cell in cells)
    return bool(cells) and all(_QUOTED_NAME_LIST.fullmatch(cell) for cell in cells)


def reject_list_literals(labels: list[Label], is_list_column: bool) -> None:
    """Reject cells that contain a list, where each row must have one label."""
    lists = [label for label in labels if _LIST_LITERAL.fullmatch(label.text)]
    if is_list_column:
        lists = [label for label in labels if label.text.startswith("[")] or labels
    elif lists and any(_HALF_OPEN_INTERVAL.fullmatch(label.text) for label in labels):
        return  # [0, 10] is a bin beside (10, 20]
    if lists:
        raise UserError(
            f"{lists[0].location}: {lists[0].text[:80]!r} is a list of labels. {_MULTI_LABEL_HINT}, "
            "or choose another --label-column"
        )


def _find_joined_names(labels: list[Label]) -> Label | None:
    """Return a label such as `price,quality` whose items also occur separately. `Paris, France` is one name."""
    for separator in ",;|":
        item_lists = [[item.strip() for item in label.text.split(separator)] for label in labels]
        first_items = {items[0] for items in item_lists} - {""}
        for label, items in zip(labels, item_lists, strict=True):
            if first_items.intersection(items[1:]) - {items[0]} and not is_number(label.text):
                return label
    texts = {label.text for label in labels}
    for separator in " /+&":  # these are common inside names, so two joined labels are required
        joined_labels = [
            label
            for label in labels
            if separator in label.text and all(item.strip() in texts for item in label.text.split(separator))
        ]
        if len(joined_labels) > 1:
            return joined_labels[0]
    return None


def reject_joined_labels(labels: list[Label]) -> None:
    names = [label for label in labels if not is_number(label.text)]
    if not names:
        return
    integer_lists = (label for label in names if _INTEGER_LIST.fullmatch(label.text))
    if label := next(integer_lists, None) or _find_joined_names(labels):
        raise UserError(
            f"{label.location}: {label.text[:80]!r} appears to be a list of labels. {_MULTI_LABEL_HINT}. "
            "If it is the name of one class, pass --label-kind classes"
        )


def _could_be_index_pairs(texts: list[str]) -> bool:
    """Whether cells such as `3` and `1,2` lack any feature that only decimal commas would have."""
    if not all(map(_INDEX_OR_PAIR.fullmatch, texts)):  # a sign, a unit, or a fraction such as ,05
        return False
    pairs = [text.split(",") for text in texts if "," in text]
    first_items, second_items = {first for first, _ in pairs}, {second for _, second in pairs}
    if second_items <= _QUARTER_FRACTIONS:
        return False
    if first_items | second_items <= {"0", "1"}:  # multi-hot
        return True
    if any(first == second for first, second in pairs):  # a list has no duplicates
        return False
    if len(pairs) < len(texts):
        return True
    digit_counts = set(map(len, second_items))
    has_fixed_precision = len(digit_counts) == 1 and digit_counts != {1}
    is_unsorted = any(int(first) > int(second) for first, second in pairs)
    return not (has_fixed_precision or (is_unsorted and not second_items <= first_items))


def _could_be_codes(texts: list[str], row_count: int) -> bool:
    """Whether cells such as `401.9` have a feature that is typical of codes and rare in measured values."""
    if not all(map(_DOTTED_CODE.fullmatch, texts)):
        return False
    if any(re.match(r"0\d", text) for text in texts):
        return True
    if row_count < MIN_ROWS_PER_CODE * len(texts):
        return False
    counts = Counter(map(float, set(texts)))
    if any(count > 1 and value % 0.25 for value, count in counts.items()):  # 2.1 and 2.10
        return True
    values = sorted(counts)
    if not 1 < len(values) <= MAX_NUMBERED_CLASSES or values[0] < 1 or not any(value % 0.25 for value in values):
        return False
    smallest_step = min(upper - lower for lower, upper in pairwise(values))
    return values[-1] - values[0] > 2 * len(values) * smallest_step  # a scale has regular steps


def reject_ambiguous_numbers(labels: list[Label], row_count: int) -> None:
    """Reject index pairs and codes, for which `--label-kind auto` would select a regression."""
    texts = [label.text for label in labels]
    if _could_be_index_pairs(texts):
        label = next(label for label in labels if "," in label.text)
        raise UserError(
            f"{label.location}: {label.text!r} could be a list of labels or a number with a decimal comma. "
            f"If it is a number, pass --label-kind number. {_MULTI_LABEL_HINT}"
        )
    if _could_be_codes(texts, row_count):
        label = next((label for label in labels if label.text.startswith("0")), labels[0])
        raise UserError(
            f"{label.location}: the {len(labels):,} distinct labels, like {label.text!r}, could be codes or "
            "quantities. Pass --label-kind classes or --label-kind number"
        )
