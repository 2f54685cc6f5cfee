"""Groups runs that differ only in their seed, and so may be averaged."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from dist_glue.data.task_names import GLUE_TASK_NAMES
from dist_glue.runs.execution import get_peak_settings
from dist_glue.runs.labels import create_sort_key, flatten_settings
from dist_glue.runs.records import Metric, RunRecord
from dist_glue.utils.collections import group_by

BASELINE_METHODS = ("frozen", "probe")

Settings = frozenset[tuple[str, str]]


def sort_settings(settings: Settings) -> list[tuple]:
    """Return a key that orders rows by their settings' values."""
    return [(name, create_sort_key(text)) for name, text in sorted(settings)]


class DataExtent(NamedTuple):
    """The training and evaluation rows of a score. Sorted in reverse, the most complete comes first."""

    is_complete: bool
    trained_count: int
    scored_count: int
    full_train_count: int
    full_split_count: int
    fingerprint: str


@dataclass(frozen=True)
class Result:
    record: RunRecord
    score: Metric
    column: str  # the task's name, unless several data sets have that name
    settings: Settings = frozenset()  # those that label its row
    picks: Settings = frozenset()  # the values that --select-best chose

    @property
    def table_key(self) -> tuple[bool, str, str, str]:
        record = self.record
        return record.task not in GLUE_TASK_NAMES, record.backbone_fingerprint, record.recipe, self.score.split

    @property
    def extent(self) -> DataExtent:
        record, score = self.record, self.score
        is_sample = record.is_trained_on_sample
        return DataExtent(
            is_complete=not is_sample and score.examples >= score.full_examples,
            trained_count=record.train_examples if is_sample else record.full_train_examples,
            scored_count=score.examples,
            full_train_count=record.full_train_examples,
            full_split_count=score.full_examples,
            fingerprint=record.data_fingerprint,
        )


@dataclass(frozen=True)
class RunGroup:
    """For each column, results that differ only in their seed or in how they were executed."""

    method: str
    settings: Settings
    results: dict[str, list[Result]]

    def get_seed_results(self, column: str) -> list[Result]:
        """Return one result per seed. The choice among duplicates doesn't depend on the order of the directories."""
        by_seed = group_by(self.results[column], lambda result: result.record.seed)
        return [
            min(by_seed[seed], key=lambda result: (get_peak_settings(result.record), result.score.value))
            for seed in sorted(by_seed)
        ]


def group_runs(results: list[Result]) -> list[RunGroup]:
    """A column with several samples fills several groups, with the most complete sample in the first."""
    cells: dict[tuple[str, Settings], list[list[Result]]] = defaultdict(list)
    by_overrides = group_by(
        results,
        lambda result: (result.record.method, result.settings, result.column, result.extent),
    )
    for (method, overrides, _, _), members in by_overrides.items():
        # A recipe can change between versions of the package, which no override shows.
        by_settings = _group_by_resolved_settings(members)
        common_settings = frozenset.intersection(*by_settings)
        for settings, seeds in by_settings.items():
            cells[method, overrides | (settings - common_settings)].append(seeds)

    groups = []
    for method, settings in sorted(
        cells, key=lambda key: (key[0] not in BASELINE_METHODS, key[0], sort_settings(key[1]))
    ):
        ranked = sorted(cells[method, settings], key=lambda seeds: seeds[0].extent, reverse=True)
        by_column = group_by(ranked, lambda seeds: seeds[0].column)
        for index in range(max(map(len, by_column.values()))):
            group_results = {column: samples[index] for column, samples in by_column.items() if index < len(samples)}
            groups.append(RunGroup(method, settings, group_results))
    return groups


def _group_by_resolved_settings(results: list[Result]) -> dict[Settings, list[Result]]:
    # Records of formats 1 and 2 have no tokenizer fingerprint, which alone doesn't separate them from newer ones.
    tokenizer_count = len({result.record.tokenizer_fingerprint for result in results} - {None})

    def get_settings(result: Result) -> Settings:
        tokenizer = (result.record.tokenizer_fingerprint or "unknown")[:8] if tokenizer_count > 1 else ""
        return frozenset(flatten_settings(result.record.settings | {"tokenizer": tokenizer}).items())

    return group_by(results, get_settings)
