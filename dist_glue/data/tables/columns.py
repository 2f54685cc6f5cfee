"""Detects a table's text and label columns, unless --text-columns and --label-column name them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dist_glue.data.glue_layout import OFFICIAL_TASKS
from dist_glue.data.tasks import Task
from dist_glue.errors import UserError

if TYPE_CHECKING:
    from dist_glue.data.tables.table import Table

# Each matches a complete normalized name.
_TEXT_NAME = re.compile(
    r"(raw|clean|full)?text|(sentence|review|comment|message|content|body|document|tweet|utterance|query|question"
    r"|input|feedback|description|headline)(text)?"
)
_LABEL_NAME = re.compile(r"(gold)?labels?")
_LABEL_SYNONYM = re.compile(
    r"class|category|target|intent|sentiment|topic|tag|y|score|rating|stars|similarity|isduplicate|quality"
    r"|label(name|text)"
)
_ROW_ID_NAME = re.compile(r"|id|idx|index|row|no|unnamed:0|indexlevel0")
_COLUMN_PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    ("#1string", "#2string"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "answer"),
    ("text", "textpair"),
)
_PAIR_NAMES = {name for pair in _COLUMN_PAIRS for name in pair}


def normalize_name(name: str) -> str:
    """Return `name` case-folded, and without spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\u200b\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def is_known_name(key: str) -> bool:
    patterns = (_TEXT_NAME, _LABEL_NAME, _LABEL_SYNONYM, _ROW_ID_NAME)
    return bool(key) and (key in _PAIR_NAMES or any(pattern.fullmatch(key) for pattern in patterns))


def _match_columns(table: "Table", pattern: re.Pattern[str], candidates: Sequence[int]) -> list[int]:
    return [index for index in candidates if pattern.fullmatch(normalize_name(table.columns[index]))]


def _exclude_columns(table: "Table", pattern: re.Pattern[str]) -> list[int]:
    return [index for index, name in enumerate(table.columns) if not pattern.fullmatch(normalize_name(name))]


def _build_ambiguity_error(table: "Table", subject: str, flag: str) -> UserError:
    return UserError(
        f"can't identify {subject} in {table.path}. {table.describe_columns()}. "
        f"Specify {flag}{table.format_header_hint()}"
    )


def _find_texts_by_name(table: "Table", candidates: Sequence[int]) -> list[int]:
    """Return the index of the text column or of a pair, or [] unless the names allow exactly one choice."""
    candidates = sorted(set(candidates).intersection(_exclude_columns(table, _LABEL_SYNONYM)))
    keys = {normalize_name(table.columns[index]) for index in candidates}
    choices = [[table.find_column(name) for name in pair] for pair in _COLUMN_PAIRS if keys.issuperset(pair)]
    paired = {index for pair in choices for index in pair}
    choices += [[index] for index in _match_columns(table, _TEXT_NAME, candidates) if index not in paired]
    return choices[0] if len(choices) == 1 else []


def _find_text_by_content(table: "Table") -> list[int]:
    """Return the text column of a table without a header: its only column, or the much longer one of two."""
    if not table.headerless_sample or len(table.columns) > 2:
        return []
    if len(table.columns) == 1:
        return [0]
    columns = [[row[index] for row in table.headerless_sample if len(row) > 1] for index in (0, 1)]
    lengths = [sum(map(len, column)) for column in columns]
    distinct_counts = [len(set(column)) for column in columns]
    return [
        index
        for index, other in ((0, 1), (1, 0))
        if lengths[index] > 2 * lengths[other]
        and distinct_counts[index] >= distinct_counts[other]
        and any(map(str.isalpha, "".join(columns[index])))
    ]


def _find_requested_texts(table: "Table", names: tuple[str, ...]) -> list[int]:
    indices = [table.find_column(name) for name in names]
    if len(indices) > 2 or len(set(indices)) < len(indices):
        raise UserError(f"--text-columns expects one column or two distinct columns, not {','.join(names)}")
    return indices


def select_training_columns(
    table: "Table", text_columns: tuple[str, ...] | None, label_column: str | None
) -> tuple[list[str], str]:
    """Return the text columns' names and the label column's. If one is known, a sole remaining column is the other."""
    text_indices = _find_requested_texts(table, text_columns) if text_columns else []
    unassigned = [index for index in _exclude_columns(table, _ROW_ID_NAME) if index not in text_indices]
    if label_column:
        label_indices = [table.find_column(label_column)]
    else:
        label_indices = _match_columns(table, _LABEL_NAME, unassigned)
        label_indices = label_indices or _match_columns(table, _LABEL_SYNONYM, unassigned)
    unassigned = [index for index in unassigned if index not in label_indices]
    text_indices = text_indices or _find_texts_by_name(table, unassigned)
    if not text_indices and label_indices and len(unassigned) == 1:
        text_indices = unassigned
    text_indices = text_indices or _find_text_by_content(table)
    if not text_indices:
        raise _build_ambiguity_error(table, "the text columns", "--text-columns")
    label_indices = label_indices or [index for index in unassigned if index not in text_indices]
    if len(label_indices) != 1:
        raise _build_ambiguity_error(table, "the label column", "--label-column")
    if label_indices[0] in text_indices:
        raise UserError(f"{table.columns[label_indices[0]]!r} can't be both --label-column and one of --text-columns")
    return [table.columns[index] for index in text_indices], table.columns[label_indices[0]]


def find_text_column_indices(table: "Table", task: Task, text_columns: tuple[str, ...] | None) -> list[int]:
    """Return the index of the column of each of the task's texts, in a prediction input."""
    expected_names = ",".join(task.columns)
    if text_columns:
        if len(text_columns) != len(task.columns):
            raise UserError(f"--text-columns must name {len(task.columns)}: the run was trained on {expected_names}")
        return _find_requested_texts(table, text_columns)
    official_names = OFFICIAL_TASKS[task.prefix].text_columns if task.prefix in OFFICIAL_TASKS else task.columns
    for names in (task.columns, official_names):
        if set(map(normalize_name, names)) <= set(map(normalize_name, table.columns)):
            return [table.find_column(name) for name in names]
    if len(task.columns) == 1:  # a pair under other names could be in either order
        indices = _find_texts_by_name(table, range(len(table.columns))) or _find_text_by_content(table)
        if len(indices) == 1:
            return [table.find_column(table.columns[indices[0]])]
    raise _build_ambiguity_error(table, f"the run's text columns ({expected_names})", "--text-columns")
