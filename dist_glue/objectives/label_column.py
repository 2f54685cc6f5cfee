"""The label cells of a custom task's file, before they are interpreted."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np

from dist_glue.errors import UserError
from dist_glue.objectives.label_parsing import INTEGER, MAX_CLASSES, Label, normalize_integer

PREDICT_HINT = "To label its rows, train without it and pass it to `dist-glue predict`"
MAX_LISTED_ROWS = 10


@dataclass(frozen=True)
class LabelColumn:
    path: object  # the file or the in-memory table, for messages
    label_column: str
    row_numbers: np.ndarray  # of every row in the file, as arguments of `format_location`
    format_location: Callable[[int], str]
    source_indices: np.ndarray  # of the rows that are not excluded
    labels: list[Label]  # each distinct cell once, so that a million rows aren't parsed individually
    label_indices: np.ndarray  # into `labels`, for each of `source_indices`
    stored_classes: tuple[str, ...]  # the names of a ClassLabel column
    has_list_labels: bool
    messages: tuple[str, ...]

    def exclude_labels(self, is_excluded: np.ndarray, reason: str) -> Self:
        """Drop the rows of the `labels` that `is_excluded` masks, and add a message that names them."""
        is_dropped = is_excluded[self.label_indices]
        if not (row_count := int(is_dropped.sum())):
            return self
        dropped = zip(self.source_indices[is_dropped][:MAX_LISTED_ROWS], self.label_indices[is_dropped], strict=False)
        locations = (
            f"{self.format_location(int(self.row_numbers[row]))} ({self.labels[index].text or 'empty'})"
            for row, index in dropped
        )
        listing = ", ".join(location.removeprefix(f"{self.path} ") for location in locations)
        remainder = f" and {row_count - MAX_LISTED_ROWS:,} more" if row_count > MAX_LISTED_ROWS else ""
        summary = f"excluded {row_count:,} of {len(self.row_numbers):,} rows as {reason}"
        return replace(
            self,
            source_indices=self.source_indices[~is_dropped],
            labels=list(compress(self.labels, ~is_excluded)),
            label_indices=((~is_excluded).cumsum() - 1)[self.label_indices[~is_dropped]],
            messages=(*self.messages, f"{self.path}: {summary}: {listing}{remainder}"),
        )


def are_integers(labels: list[Label]) -> bool:
    return all(INTEGER.fullmatch(normalize_integer(label.text)) for label in labels if label.text)


def apply_stored_classes[C: LabelColumn](column: C) -> C:
    """Replace each class index by its name."""
    names = column.stored_classes
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"{column.path} names {len(names):,} classes, and the limit is {MAX_CLASSES:,}. Merge rare ones"
        )
    if invalid_names := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise UserError(f"{column.path} stores the class name {invalid_names[0]!r}. Names must be unique and non-empty")
    name_by_index = {str(index): name for index, name in enumerate(names)}
    labels = []
    for label in column.labels:
        if (index := normalize_integer(label.text)) not in name_by_index:
            raise UserError(
                f"{label.location}: the label {label.text!r} is not an index of the {len(names)} stored class names. "
                f"Use 0 to {len(names) - 1}, or -1 for an unlabelled row"
            )
        labels.append(Label(name_by_index[index], label.location))
    return replace(column, labels=labels)
