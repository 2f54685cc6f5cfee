"""The texts and label cells of a user's training and eval files, before the labels are interpreted."""

import re
from array import array
from dataclasses import dataclass

import numpy as np

from dist_glue.data.eval_split import hash_texts
from dist_glue.data.examples import Examples
from dist_glue.data.tables.columns import find_text_column_indices, select_training_columns
from dist_glue.data.tables.memory_table import TableSource
from dist_glue.data.tables.read_options import ReadOptions
from dist_glue.data.tables.table import Table, open_table
from dist_glue.data.tasks import Task
from dist_glue.errors import UserError
from dist_glue.objectives.label_column import PREDICT_HINT, LabelColumn
from dist_glue.objectives.label_parsing import Label, LabelKind, is_number, normalize_label

MAX_ROWS = 20_000_000
CHARACTERS_PER_TOKEN = 32  # T5's longest token has 16, and English averages 4
_TOTAL = re.compile(r"\s*((grand )?totals?|sum|average|mean):?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class CustomFiles:
    """The paths and read options of a custom task. A column that is None is detected by its name."""

    train_file: TableSource
    eval_file: TableSource | None = None
    text_columns: tuple[str, ...] | None = None
    label_column: str | None = None
    label_kind: LabelKind = "auto"
    read_options: ReadOptions | None = None
    label_separator: str | None = None


@dataclass(frozen=True)
class FileRows(LabelColumn):
    """`texts` and `text_hashes` cover every row of the file, including the excluded ones."""

    path: TableSource
    text_columns: tuple[str, ...]
    texts: tuple[list[str], ...]
    text_hashes: np.ndarray  # of the untruncated texts

    def build_examples(self, label_values: np.ndarray) -> Examples:
        """Sort by text and label, to be independent of row order. `label_values` is parallel to `self.labels`."""
        values, ranks = label_values[self.label_indices], np.unique(label_values, axis=0, return_inverse=True)[1]
        source_indices = self.source_indices[ranks.flatten()[self.label_indices].argsort(kind="stable")].tolist()
        for column in reversed(self.texts):
            source_indices.sort(key=column.__getitem__)
        texts = tuple([column[index] for index in source_indices] for column in self.texts)
        return Examples(texts, values[self.source_indices.searchsorted(source_indices)], np.array(source_indices))


def _truncate_text(text: str, max_length: int | None) -> str:
    """Keep CHARACTERS_PER_TOKEN characters for each token. Whitespace is not counted, as T5 collapses it."""
    if max_length is None or len(text) <= (limit := max_length * CHARACTERS_PER_TOKEN):
        return text
    prefix = re.match(rf"(?:\s*+\S){{{limit}}}+", text)
    return prefix[0] if prefix else text


def _read_rows(table: Table, text_columns: tuple[str, ...], label_column: str, max_length: int | None) -> FileRows:
    text_indices, label_index = [table.find_column(name) for name in text_columns], table.find_column(label_column)
    texts: tuple[list[str], ...] = tuple([] for _ in text_columns)
    labels: list[Label] = []
    index_by_cell: dict[str | None, int] = {}  # None: every cell of the row is blank
    last_cells: list[str] = []
    label_indices, row_numbers, text_hashes = array("q"), array("q"), array("Q")
    for row_number, cells in table:
        row_texts = [cells[index].strip() for index in text_indices]
        if any(row_texts):
            cell, last_cells = cells[label_index], cells
        elif "".join(cells).strip():
            raise UserError(
                f"{table.format_location(row_number)} has no text in {text_columns[0]!r}. Add one, or delete the row"
            )
        else:
            cell = None  # excluded below, so that it still counts in `source_indices`
        if cell not in index_by_cell:
            index_by_cell[cell] = len(labels)
            labels.append(Label(normalize_label(cell or ""), table.format_location(row_number)))
        for column, text in zip(texts, row_texts, strict=True):
            column.append(_truncate_text(text, max_length))
        label_indices.append(index_by_cell[cell])
        row_numbers.append(row_number)
        text_hashes.append(hash_texts(row_texts))
        if len(row_numbers) > MAX_ROWS:
            raise UserError(f"{table.path} has too many rows: the limit is {MAX_ROWS:,}. Train on a sample of it")
    if not last_cells:
        raise UserError(f"{table.path} has no data rows")
    if _TOTAL.fullmatch(last_cells[0]) and is_number(normalize_label(last_cells[label_index])):
        raise UserError(
            f"{table.format_location(row_number)} appears to be a totals row. "
            "Delete it, or move it above the last row if it is an example"
        )
    rows = FileRows(
        path=table.path,
        text_columns=text_columns,
        label_column=label_column,
        texts=texts,
        text_hashes=np.asarray(text_hashes, dtype=np.uint64),
        row_numbers=np.asarray(row_numbers),
        format_location=table.format_location,
        source_indices=np.arange(len(row_numbers)),
        labels=labels,
        label_indices=np.asarray(label_indices),
        stored_classes=tuple(map(normalize_label, table.class_names.get(label_index, ()))),
        has_list_labels=label_index in table.list_columns,
        messages=tuple(table.messages),
    )
    return rows.exclude_labels(np.array([cell is None for cell in index_by_cell]), "blank")


def read_training_rows(files: CustomFiles, max_length: int | None = None) -> FileRows:
    """Read `files.train_file`. If `max_length` (in tokens) is set, truncate long texts while reading."""
    requested_columns = (*(files.text_columns or ()), *([files.label_column] if files.label_column else ()))
    with open_table(files.train_file, requested_columns, files.read_options) as table:
        text_columns, label_column = select_training_columns(table, files.text_columns, files.label_column)
        return _read_rows(table, tuple(text_columns), label_column, max_length)


def read_eval_rows(
    path: TableSource, options: ReadOptions | None, training_rows: FileRows, max_length: int | None = None
) -> FileRows:
    with open_table(path, (*training_rows.text_columns, training_rows.label_column), options) as table:
        try:
            table.find_column(training_rows.label_column)
        except UserError as error:
            raise UserError(f"{error}. --eval-file needs labels. {PREDICT_HINT}") from None
        return _read_rows(table, training_rows.text_columns, training_rows.label_column, max_length)


def read_labelled_rows(
    source: TableSource,
    task: Task,
    text_columns: tuple[str, ...] | None,
    label_column: str | None,
    options: ReadOptions | None,
    max_length: int,
) -> FileRows:
    """Read a table to score a stored run on. Its texts are found as for a prediction."""
    with open_table(source, text_columns or task.columns, options) as table:
        names = tuple(table.columns[index] for index in find_text_column_indices(table, task, text_columns))
        return _read_rows(table, names, select_training_columns(table, names, label_column)[1], max_length)
