"""Loads GLUE from the hub, a local copy of the hub's layout, or the official TSV directory, with identical rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_glue.data.examples import Examples
from dist_glue.data.glue_layout import OFFICIAL_TASKS, OfficialTask
from dist_glue.data.tables.shards import check_shard_count
from dist_glue.data.tables.text_file import read_lines
from dist_glue.data.task_names import SAMPLE
from dist_glue.data.tasks import GLUE, Task
from dist_glue.errors import UserError

if TYPE_CHECKING:
    from dist_glue.data.hub import HubDataset

DEFAULT_SOURCE = "nyu-mll/glue"
SAMPLE_TASK = replace(GLUE["sst2"], name=SAMPLE)
DIAGNOSTIC = "diagnostic"  # the part of MNLI that the leaderboard calls AX

_SAMPLE_DIRECTORY = Path(__file__).with_name("sample")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HEADERLESS_COLA = ["source", "label", "mark", "sentence"]


@dataclass(frozen=True)
class _Part:
    """One file's cells as they are stored."""

    columns: list[list[Any]]  # the texts, then the labels if there are any
    class_labels: Sequence[object]  # how the file stores each class
    location: str  # the prefix of a row number in messages
    row_numbers: Sequence[int]

    def get_texts(self, task: Task) -> tuple[list[str], ...]:
        if not self.row_numbers:
            raise UserError(f"{self.location} 1: there are no rows")
        # The tokenizer ignores leading and trailing whitespace, which differs between the sources.
        return tuple([(text or "").strip() for text in column] for column in self.columns[: len(task.prompts)])

    def parse_labels(self, task: Task) -> np.ndarray:
        cells = self.columns[-1]
        labels, is_valid, expected = task.objective.parse_glue_labels(cells, self.class_labels)
        if not is_valid.all():
            row = int(is_valid.argmin())
            raise UserError(
                f"{self.location} {self.row_numbers[row]}: unknown label {cells[row]!r}; expected {expected}"
            )
        return labels


def _require_columns(location: str, required_names: Sequence[str], actual_names: Sequence[str]) -> None:
    if missing_names := [name for name in required_names if name not in actual_names]:
        raise UserError(
            f"{location} has no column {missing_names[0]!r}. GLUE's layout requires {', '.join(required_names)}"
        )


def _read_tsv(path: Path, official: OfficialTask, has_labels: bool) -> _Part:
    """Quotes are literal in these files, so a row is a line and a cell ends at a tab."""
    lines = enumerate(read_lines(path), 1)
    is_headerless = has_labels and official.directory == "CoLA"
    header = _HEADERLESS_COLA if is_headerless else next(lines, (1, ""))[1].rstrip("\n").split("\t")
    names = [*official.text_columns, official.label_column] if has_labels else official.text_columns
    _require_columns(f"{path} line 1", names, header)
    columns: dict[int, list[str]] = {header.index(name): [] for name in names}
    line_numbers = []
    for line_number, line in lines:
        if line.isspace():
            continue
        cells = line.rstrip("\n").split("\t")
        if len(cells) != len(header):
            raise UserError(f"{path} line {line_number}: expected {len(header)} tab-separated cells, got {len(cells)}")
        line_numbers.append(line_number)
        for index, column in columns.items():
            column.append(cells[index])
    return _Part(list(columns.values()), official.labels, f"{path} line", line_numbers)


def _convert_arrow_table(location: str, table: pa.Table, task: Task, has_labels: bool) -> _Part:
    names = [*task.columns, "label"] if has_labels else task.columns
    _require_columns(location, names, table.column_names)
    columns = [table[name].to_pylist() for name in names]
    return _Part(columns, range(len(task.objective.output_values)), f"{location} row", range(1, len(table) + 1))


def _read_shards(shards: list[Path]) -> pa.Table:
    tables = []
    for shard in shards:
        try:
            tables.append(pq.ParquetFile(shard).read())
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{shard} is not a complete Parquet file ({error}). Download it again") from None
    check_shard_count(shards)
    return pa.concat_tables(tables)


def _get_official_name(task: Task, part: str) -> str:
    return f"{part}_matched" if task.name == "mnli" and part in ("dev", "test") else part


def _get_hub_names(task: Task, part: str) -> tuple[str, str]:
    return (
        ("ax", "test")
        if part == DIAGNOSTIC
        else (task.name, _get_official_name(task, part).replace("dev", "validation"))
    )


class MissingPartError(UserError):
    """The source has no such file."""


class GlueSource:
    """Parts are `train`, `dev` and `test`; MNLI also has `dev_mismatched`, `test_mismatched` and `diagnostic`."""

    def __init__(self, source: str) -> None:
        self._source = source

    def load_examples(self, task: Task, part: str) -> Examples:
        cells = self._read_part(task, part, has_labels=True)
        return Examples(cells.get_texts(task), cells.parse_labels(task), np.arange(len(cells.row_numbers)))

    def load_texts(self, task: Task, part: str) -> tuple[list[str], ...]:
        return self._read_part(task, part, has_labels=False).get_texts(task)

    @cached_property
    def _hub(self) -> "HubDataset":
        try:
            from dist_glue.data.hub import HubDataset  # `datasets` takes seconds to import, and nothing else needs it
        except ModuleNotFoundError as error:
            raise UserError(f"--data {self._source} needs the {error.name} package, or pass a local copy") from None

        return HubDataset(self._source)

    def _read_part(self, task: Task, part: str, has_labels: bool) -> _Part:
        if task.name == SAMPLE:
            return _read_tsv(_SAMPLE_DIRECTORY / f"{part}.tsv", OFFICIAL_TASKS["sst2"], has_labels)
        directory, official = Path(self._source).expanduser(), OFFICIAL_TASKS[task.name]
        subset, split = _get_hub_names(task, part)
        if not directory.is_dir():
            if directory.exists() or not _HUB_NAME.fullmatch(self._source):
                raise UserError(f"--data {self._source} is neither a directory nor a hub name like {DEFAULT_SOURCE}")
            return _convert_arrow_table(
                f"{self._source} {subset}/{split}", self._hub.read_split(subset, split), task, has_labels
            )
        if shards := sorted((directory / subset).glob(f"{split}-*.parquet")):
            return _convert_arrow_table(str(shards[0]), _read_shards(shards), task, has_labels)
        tsv_path = (
            directory
            / (DIAGNOSTIC if part == DIAGNOSTIC else official.directory)
            / f"{_get_official_name(task, part)}.tsv"
        )
        if not tsv_path.exists():
            raise MissingPartError(
                f"neither {tsv_path} nor {directory / subset / split}-*.parquet exists. "
                "--data expects a directory with one subdirectory for each task"
            )
        return _read_tsv(tsv_path, official, has_labels)
