"""The base class of the readers of each file format."""

import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dist_glue.errors import UserError

MAX_COLUMNS = 16_384
_MAX_LISTED_NUMBERS = 5

Row = tuple[int, list[str]]  # the line or row number, and the cells


def check_column_count(path: Path, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise UserError(f"{path} has too many columns: the limit is {MAX_COLUMNS:,}")


def format_cell(value: Any) -> str:
    """Return a string unchanged, a missing value as "", and any other value as JSON."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    return json.dumps(value, ensure_ascii=False, default=str)


class TableFile(ABC):
    """One file. The constructor reads the column names, and `read_rows` streams the rows."""

    columns: list[str]
    format_description: str
    number_unit = "row"  # what the numbers from `read_rows` count

    def __init__(self, path: Path) -> None:
        self.path = path
        self.class_names: dict[int, tuple[str, ...]] = {}
        self.list_columns: set[int] = set()
        self.headerless_sample: list[list[str]] = []  # the first rows, if the columns have no names
        self._action_counts: Counter[str] = Counter()
        self._first_numbers: defaultdict[str, list[int]] = defaultdict(list)

    def record_action(self, action: str, number: int) -> None:
        """Record that `action`, such as "skipped blank rows", applied to a line or row."""
        self._action_counts[action] += 1
        if self._action_counts[action] <= _MAX_LISTED_NUMBERS:
            self._first_numbers[action].append(number)

    def format_actions(self) -> Iterator[str]:
        for action, count in self._action_counts.items():
            numbers = ", ".join(map(str, self._first_numbers[action])) + ", ..." * (count > _MAX_LISTED_NUMBERS)
            locations = f"{self.number_unit} {numbers}" if count == 1 else f"{count:,} {self.number_unit}s ({numbers})"
            yield f"{self.path}: {action}: {locations}"

    @abstractmethod
    def read_rows(self) -> Iterator[Row]:
        """Yield rows of at most `len(self.columns)` cells, in increasing order of their numbers."""
