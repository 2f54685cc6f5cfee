"""Selects a custom task's objective from its label column."""

from dataclasses import replace

import numpy as np

from dist_glue.errors import UserError
from dist_glue.objectives.base import Objective
from dist_glue.objectives.classification import Classification
from dist_glue.objectives.label_checks import (
    are_name_lists,
    reject_ambiguous_numbers,
    reject_joined_labels,
    reject_list_literals,
)
from dist_glue.objectives.label_column import PREDICT_HINT, LabelColumn, apply_stored_classes, are_integers
from dist_glue.objectives.label_parsing import (
    Label,
    LabelKind,
    are_classes,
    list_classes,
    merge_equal_labels,
    normalize_integer,
)
from dist_glue.objectives.multi_label import MultiLabel
from dist_glue.objectives.regression import Regression

UNLABELLED_CELLS = ("-1", "")  # in a ClassLabel column


def detect_objective[C: LabelColumn](column: C, kind: LabelKind, separator: str | None = None) -> tuple[Objective, C]:
    """Return the objective, and the labelled rows of the training file's `column`."""
    if kind == "multi" or (kind == "auto" and (separator or are_name_lists(column.labels, column.has_list_labels))):
        return MultiLabel.from_column(column, separator), column
    column = _exclude_unlabelled(column)
    if not column.labels:
        raise UserError(f"{column.path} has no labels: every row is -1 or empty. {PREDICT_HINT}")
    if column.stored_classes and kind != "number":
        return Classification.from_classes(column.stored_classes), apply_stored_classes(column)
    if kind == "auto":
        reject_joined_labels(column.labels)
    if are_classes(column.labels, len(column.source_indices), kind):
        labels = merge_equal_labels(column.labels, kind)
        return Classification.from_classes(list_classes(labels)), replace(column, labels=labels)
    if kind == "auto":
        reject_ambiguous_numbers(column.labels, len(column.source_indices))
    return Regression(), column


def detect_version_1_objective(column: LabelColumn, kind: LabelKind) -> Objective:
    """Apply the rule of split version 1, which identifies stored runs and so must not change."""
    if are_classes(column.labels, len(column.source_indices), kind):
        return Classification.from_classes(list_classes(column.labels))
    return Regression()


def prepare_eval_column[C: LabelColumn](
    column: C, training_column: LabelColumn, objective: Objective, flag: str = "--eval-file"
) -> C:
    """Return the labelled rows of the eval file's `column`, with labels formatted as in `training_column`."""
    cells = {normalize_integer(label.text) for label in column.labels}
    trains_on_minus_one = any(normalize_integer(label.text) == "-1" for label in training_column.labels)
    if cells <= (set(UNLABELLED_CELLS) if column.stored_classes or not trains_on_minus_one else {""}):
        raise UserError(
            f"{flag} {column.path} can't be scored. It has no labels: every row is -1 or empty. {PREDICT_HINT}"
        )
    if not column.stored_classes and are_integers(column.labels) and not cells <= set(objective.output_values):
        column = replace(column, stored_classes=training_column.stored_classes)
    if isinstance(objective, MultiLabel):  # an empty cell is a row without a class
        return column
    return objective.align_eval_labels(_exclude_unlabelled(column), training_column)


def prepare_scored_column[C: LabelColumn](column: C, objective: Objective, has_indexed_classes: bool) -> C:
    """`prepare_eval_column` for a stored run, whose training column is known only by its classes."""
    names = tuple(map(str, objective.output_values))
    labels = [Label(name, "the run") for name in names]
    training_column = replace(column, labels=labels, stored_classes=names if has_indexed_classes else ())
    return prepare_eval_column(column, training_column, objective, flag="--input")


def _exclude_unlabelled[C: LabelColumn](column: C) -> C:
    """Only a ClassLabel column has a value for unlabelled rows. Elsewhere -1 is a label, and an empty cell an error."""
    reject_list_literals(column.labels, column.has_list_labels)
    if column.stored_classes:
        is_unlabelled = [normalize_integer(label.text) in UNLABELLED_CELLS for label in column.labels]
        return column.exclude_labels(np.array(is_unlabelled), "unlabelled")
    for label in column.labels:
        if not label.text:
            raise UserError(f"{label.location} has no label in {column.label_column!r}. Add one, or delete the row")
    return column
