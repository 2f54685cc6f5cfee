"""The paper's table as data, and the text of its cells, common to all formats."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dist_glue.reporting.bootstrap import Interval, Resamples
from dist_glue.reporting.grouping import BASELINE_METHODS
from dist_glue.runs.execution import MemorySettings
from dist_glue.runs.records import RunRecord

TASK_TITLES = {
    "cola": "CoLA",
    "sst2": "SST-2",
    "mrpc": "MRPC",
    "qqp": "QQP",
    "mnli": "MNLI",
    "qnli": "QNLI",
    "rte": "RTE",
    "stsb": "STS-B",
}
CPU_MARK, MULTI_RANK_MARK, BF16_MARK, MIXED_DTYPE_MARK, INT8_MARK = "†", "‡", "§", "¶", "°"
INTERVALS_TITLE = "95% bootstrap intervals over the scored rows; differences are paired"
PUBLISHED_HEADING = "Published, not measured here"


def get_task_title(task: str) -> str:
    return TASK_TITLES.get(task, task)


def format_tasks(tasks: list[str]) -> str:
    return ", ".join(map(get_task_title, tasks))


def _format_interval(interval: Interval | None, spec: str) -> str:
    return f"{interval.value:{spec}} ({interval.low:{spec}} to {interval.high:{spec}})" if interval else ""


@dataclass(frozen=True)
class Value:
    mean: float
    deviation: float | None = None  # over seeds, when there are two or more
    marks: tuple[str, ...] = ()  # keys of the table's notes


@dataclass
class Row:
    """Rows that differ only in their memory settings have the same `scores` and `runs`."""

    method: str
    variant: str  # the result-changing settings that distinguish it from other rows
    params_percent: float
    train_memory: Value | None
    test_memory: Value | None
    scores: dict[str, Value]
    average: Value | None
    seed_counts: dict[str, int]  # by task, as are the next three
    scored_row_counts: dict[str, int] = field(default_factory=dict)
    runs: dict[str, list[RunRecord]] = field(default_factory=dict)  # one for each seed
    memory_runs: dict[str, list[RunRecord]] = field(default_factory=dict)  # those with this row's memory settings
    memory_settings: MemorySettings = ()  # of the run with the highest peak
    memory_variant: str = ""  # the memory settings that distinguish it from rows with the same scores
    score_notes: list[str] = field(default_factory=list)  # the texts of its scores' marks
    resamples: dict[str, Resamples] = field(default_factory=dict)  # by task, where every seed's predictions are stored
    name: str = ""  # from --run-name
    picks: dict[str, str] = field(default_factory=dict)  # by task: the settings that --select-best chose

    def get_resamples(self, tasks: list[str]) -> Resamples | None:
        """Return those of the mean over `tasks`."""
        has_all = all(task in self.resamples for task in tasks)
        return Resamples.average([self.resamples[task] for task in tasks]) if has_all else None

    @property
    def score_label(self) -> str:
        return self.name or (f"{self.method} ({self.variant})" if self.variant else self.method)

    @property
    def label(self) -> str:
        return f"{self.score_label} [{self.memory_variant}]" if self.memory_variant else self.score_label


@dataclass(frozen=True)
class Cell:
    text: str = ""
    deviation: str = ""
    marks: str = ""

    @classmethod
    def from_value(cls, value: Value | None, decimals: int = 1) -> "Cell":
        if value is None:
            return cls()
        deviation = "" if value.deviation is None else f"{value.deviation:.{decimals}f}"
        return cls(f"{value.mean:.{decimals}f}", deviation, ",".join(value.marks))

    def format_text(self, escape: Callable[[str], str], deviation: str, marks: str) -> str:
        """`deviation` and `marks` are templates with one %s each."""
        parts = (("%s", self.text), (deviation, self.deviation), (marks, self.marks))
        return "".join(template % escape(text) for template, text in parts if text)


@dataclass
class Table:
    """Comparable runs: one backbone, one recipe, one split."""

    model: str
    recipe: str
    split: str
    is_glue: bool
    tasks: list[str]  # the score columns
    measured: list[Row]
    common_settings: str  # the overrides common to all measured rows
    published: list[Row] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)  # a mark ("" for a general note) and its text
    local_paths: list[str] = field(default_factory=list)  # that its title and notes may contain

    @property
    def title(self) -> str:
        return f"{'GLUE' if self.is_glue else 'Other tasks'}: {self.model}, {self.recipe} recipe, {self.split}"

    @property
    def has_average(self) -> bool:
        return self.is_glue and len(self.tasks) > 1

    def get_header(self) -> list[str]:
        score_titles = [*map(get_task_title, self.tasks), *["Avg"] * self.has_average]
        return ["Method", "Params %", "Train memory", "Test memory", *score_titles, "Seeds"]

    def get_sections(self) -> list[tuple[str, list[list[Cell]]]]:
        """Return (heading, rows) for the measured rows with their example counts, and for the published rows."""
        sections = [("", [*map(self._format_row, self.measured), self._format_scored_row_counts()])]
        if self.published:
            sections.append((PUBLISHED_HEADING, list(map(self._format_row, self.published))))
        return sections

    @property
    def task_sets(self) -> list[list[str]]:
        """The tasks that each score column averages."""
        return [[task] for task in self.tasks] + [self.tasks] * self.has_average

    @property
    def baseline(self) -> Row | None:
        """Of `frozen` and `probe`, the row with the most tasks, and then with the higher score."""
        rows = [row for row in self.measured if row.method in BASELINE_METHODS and row.resamples]
        return max(
            rows, key=lambda row: (len(row.resamples), sum(score.mean for score in row.scores.values())), default=None
        )

    def compute_intervals(self, row: Row, tasks: list[str]) -> tuple[Interval | None, Interval | None]:
        """Return that of the row's mean over `tasks`, and that of its difference from the baseline's."""
        if (resamples := row.get_resamples(tasks)) is None:
            return None, None
        baseline = self.baseline
        other = baseline.get_resamples(tasks) if baseline and baseline.runs != row.runs else None
        return resamples.interval, resamples.compare_with(other) if other else None

    def get_interval_grid(self) -> list[list[str]]:
        """Return a header and its rows, or nothing if no predictions are stored."""
        scores, differences = {}, {}
        baseline_label = self.baseline.score_label if self.baseline else ""
        for row in (row for row in self.measured if row.resamples):
            unpaired, paired = zip(*(self.compute_intervals(row, tasks) for tasks in self.task_sets), strict=True)
            key = tuple(record.run_id for records in row.runs.values() for record in records)
            scores[key] = [row.score_label, *(_format_interval(interval, ".1f") for interval in unpaired)]
            if any(paired):
                differences[key] = [
                    f"{row.score_label} - {baseline_label}",
                    *(_format_interval(interval, "+.1f") for interval in paired),
                ]
        header = ["Method", *map(get_task_title, self.tasks), *["Avg"] * self.has_average]
        return [header, *scores.values(), *differences.values()] if scores else []

    def _format_row(self, row: Row) -> list[Cell]:
        min_seeds, max_seeds = min(row.seed_counts.values()), max(row.seed_counts.values())
        return [
            Cell(row.label),
            Cell(f"{row.params_percent:.2f}" if row.params_percent >= 0.01 else f"{row.params_percent:.1g}"),
            Cell.from_value(row.train_memory, decimals=2 if row.runs else 1),
            Cell.from_value(row.test_memory, decimals=2),
            *(Cell.from_value(row.scores.get(task)) for task in self.tasks),
            *[Cell.from_value(row.average)] * self.has_average,
            Cell(str(max_seeds) if min_seeds == max_seeds else f"{min_seeds}-{max_seeds}"),
        ]

    def _format_scored_row_counts(self) -> list[Cell]:
        cells = [Cell("rows scored"), Cell(), Cell(), Cell()]
        for task in self.tasks:
            counts = {row.scored_row_counts[task] for row in self.measured if task in row.scored_row_counts}
            cells.append(Cell(" / ".join(f"{count:,}" for count in sorted(counts, reverse=True))))
        return cells + [Cell()] * (len(self.get_header()) - len(cells))
