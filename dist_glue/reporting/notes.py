"""The marks on figures that are not comparable, and the notes under a table."""

from collections.abc import Iterator
from string import ascii_lowercase

from dist_glue.data.task_names import GLUE_TASK_NAMES
from dist_glue.reporting import published
from dist_glue.reporting.grouping import DataExtent, Result, RunGroup
from dist_glue.reporting.tables import (
    BF16_MARK,
    CPU_MARK,
    INT8_MARK,
    MIXED_DTYPE_MARK,
    MULTI_RANK_MARK,
    Table,
    format_tasks,
    get_task_title,
)
from dist_glue.reporting.task_columns import get_data_path
from dist_glue.runs.execution import format_settings, get_compute_dtype
from dist_glue.utils.collections import group_by
from dist_glue.utils.text import MEMORY_UNIT, format_row_count

_SYMBOL_NOTES = {
    BF16_MARK: "Computed with bf16 matmuls, whereas other scores in this table used fp32 or int8.",
    INT8_MARK: "Trained with int8 matmuls in the frozen backbone, unlike other scores in this table.",
    MIXED_DTYPE_MARK: "A mean over seeds that mixes precisions of matmuls.",
    CPU_MARK: "From runs on a CPU: the process's resident peak. It includes the runtime, so it is not comparable "
    "with a GPU's allocated peak, which the paper reports.",
    MULTI_RANK_MARK: "From runs on several ranks: the highest rank's peak. The paper's figures are for one device.",
}


class ScoreMarks:
    """A letter for each sample or data set in a column, and a symbol where the table mixes compute dtypes."""

    def __init__(self, groups: list[RunGroup], columns: list[str]) -> None:
        results = [result for group in groups for column in group.results for result in group.get_seed_results(column)]
        self._mixes_dtypes = len({get_compute_dtype(result.record) for result in results} - {""}) > 1
        self.letter_notes = {
            (column, extent): (letter, note)
            for column in columns
            for extent, letter, note in _assign_letters(
                column, {result.extent for result in results if result.column == column}
            )
        }

    def get_marks(self, seed_results: list[Result]) -> dict[str, str]:
        """Return the notes of one cell, by mark."""
        key = seed_results[0].column, seed_results[0].extent
        marks = dict([self.letter_notes[key]]) if key in self.letter_notes else {}
        dtypes = {get_compute_dtype(result.record) for result in seed_results} - {""}
        if self._mixes_dtypes and dtypes - {"fp32"}:
            symbol = MIXED_DTYPE_MARK if len(dtypes) > 1 else BF16_MARK if "bf16" in dtypes else INT8_MARK
            marks[symbol] = _SYMBOL_NOTES[symbol]
        return marks


def _assign_letters(column: str, extents: set[DataExtent]) -> Iterator[tuple[DataExtent, str, str]]:
    """Only a column's single complete data set has no letter."""
    marked = sorted(extents, reverse=True)
    if sum(extent.is_complete for extent in extents) == 1:
        del marked[0]
    has_several_fingerprints = len({extent.fingerprint for extent in extents}) > 1
    for index, extent in enumerate(marked):
        kind = "one of several data sets" if extent.is_complete else "a sample"
        source = f" (data {extent.fingerprint[:8]})" if has_several_fingerprints else ""
        counts = f"scored on {format_row_count(extent.scored_count, extent.full_split_count)} rows"
        if extent.is_complete or extent.trained_count < extent.full_train_count:
            counts = f"trained on {format_row_count(extent.trained_count, extent.full_train_count)} rows, {counts}"
        repeat_count, letter_index = divmod(index, len(ascii_lowercase))
        letter = ascii_lowercase[letter_index] * (repeat_count + 1)
        yield extent, letter, f"{get_task_title(column)} is {kind}{source}: {counts}."


def build_notes(
    table: Table, results: list[Result], marks: ScoreMarks, has_published_figures: bool
) -> list[tuple[str, str]]:
    by_letter = group_by(marks.letter_notes.values(), lambda pair: pair[0])
    notes = [(letter, " ".join(note for _, note in pairs)) for letter, pairs in by_letter.items()]
    values = [value for row in table.measured for value in (row.train_memory, *row.scores.values()) if value]
    notes += [(mark, note) for mark, note in _SYMBOL_NOTES.items() if any(mark in value.marks for value in values)]
    general_notes = [*_describe_memory(table), *_describe_data_files(results), *_describe_scores(table)]
    if table.published:
        general_notes.append(f"Published rows: {published.SOURCE}, with the paper's recipe on the complete data.")
    elif has_published_figures:
        general_notes.append(f"The published rows are omitted: they are on {published.SPLIT}, not on {table.split}.")
    return notes + [("", note) for note in general_notes]


def _describe_memory(table: Table) -> Iterator[str]:
    yield (
        f"Memory, in {MEMORY_UNIT}, is the highest of a row's runs: Train memory is one device's peak, "
        "and Test memory the weights that it needs to predict."
    )
    rows = table.measured
    common_settings = [pair for pair in rows[0].memory_settings if all(pair in row.memory_settings for row in rows)]
    if common_settings:
        yield f"Train memory was measured with {format_settings(common_settings)}."
    by_settings = group_by(
        rows, lambda row: format_settings(pair for pair in row.memory_settings if pair not in common_settings)
    )
    for settings, members in by_settings.items():
        if settings:
            yield f"Train memory of {', '.join(dict.fromkeys(row.label for row in members))}: {settings}."
    if any(row.memory_variant for row in rows):
        yield "Rows that differ only in the bracketed memory settings have the same scores, which count each seed once."
    for row in rows:
        if len(row.memory_runs) < len(row.scores):
            yield f"Memory of {row.label} covers {format_tasks(list(row.memory_runs))} only."


def _describe_data_files(results: list[Result]) -> Iterator[str]:
    by_column = group_by(
        (result for result in results if result.column != result.record.task), lambda result: result.column
    )
    for column, members in sorted(by_column.items()):
        if train_path := get_data_path(members, "train"):
            eval_path = get_data_path(members, "eval")
            yield f"{column} is {train_path}{f', scored on {eval_path}' if eval_path else ''}."


def _describe_scores(table: Table) -> Iterator[str]:
    yield "Scores: mean ± standard deviation over seeds."
    if table.common_settings:
        yield f"All measured rows have {table.common_settings}."
    yield from dict.fromkeys(_describe_picks(table))
    yield from dict.fromkeys(_describe_seed_counts(table))
    if table.has_average and any(row.average is None for row in table.measured):
        yield "Avg is blank where a task is missing; --tasks selects the columns."
    if table.has_average and len(table.tasks) < len(GLUE_TASK_NAMES):
        yield f"In every row, Avg is over {format_tasks(table.tasks)} only."
    if table.split == "dev" and "mnli" in table.tasks:
        yield "MNLI's dev is the matched one."
    is_t5 = "t5" in table.model.lower() or any(row.method == "frozen" for row in table.measured)
    if table.is_glue and is_t5:
        yield "The original T5 checkpoints were pre-trained on GLUE's training sets, so compare with frozen."


def _describe_picks(table: Table) -> Iterator[str]:
    for row in table.measured:
        if tasks_by_pick := group_by(row.picks, row.picks.__getitem__):
            picks = "; ".join(f"{pick} for {format_tasks(tasks)}" for pick, tasks in tasks_by_pick.items())
            yield f"Picked for {row.score_label}, by the mean on selection: {picks}."


def _describe_seed_counts(table: Table) -> Iterator[str]:
    for row in table.measured:
        tasks_by_count = group_by(row.seed_counts, row.seed_counts.__getitem__)
        if len(tasks_by_count) > 1:
            counts = "; ".join(f"{count} on {format_tasks(tasks)}" for count, tasks in tasks_by_count.items())
            yield f"Seeds of {row.score_label}: {counts}."
