"""Bootstrap intervals over the scored rows. Runs on the same rows get the same resamples, which pairs them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from dist_glue.reporting.stored_predictions import StoredPredictions
from dist_glue.utils.collections import group_by

RESAMPLE_COUNT = 1000
CHUNK_VALUE_COUNT = 2**21
PERCENTILES = (2.5, 97.5)


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Resamples:
    """A score, and its value on each resample."""

    value: float
    scores: np.ndarray
    row_keys: tuple[int, ...]  # identify the scored rows of each task

    @classmethod
    def average(cls, members: Sequence["Resamples"]) -> "Resamples":
        """Over seeds or over tasks."""
        row_keys = tuple(dict.fromkeys(key for member in members for key in member.row_keys))
        value = sum(member.value for member in members) / len(members)
        return cls(value, np.mean([member.scores for member in members], 0), row_keys)

    @property
    def interval(self) -> Interval:
        return Interval(self.value, *np.percentile(self.scores, PERCENTILES).tolist())

    def compare_with(self, other: "Resamples") -> Interval | None:
        """Return the paired interval of this score less the other's, or None if their rows differ."""
        if self.row_keys != other.row_keys:
            return None
        return Resamples(self.value - other.value, self.scores - other.scores, self.row_keys).interval


def resample_scores(runs: dict[str, StoredPredictions], task_name: str) -> dict[str, Resamples]:
    """`runs` are those of one task, by id."""
    resamples = {}
    by_rows = group_by(
        runs, lambda run_id: xxhash.xxh3_64_intdigest(task_name.encode() + runs[run_id].labels.tobytes())
    )
    for row_key, run_ids in by_rows.items():
        chunks: dict[str, list[np.ndarray]] = {run_id: [] for run_id in run_ids}
        for weights in _iterate_weights(len(runs[run_ids[0]].labels), seed=row_key):
            for run_id, scores in chunks.items():
                run = runs[run_id]
                scores.append(run.objective.compute_weighted_scores(run.labels, run.predictions, weights))
        for run_id, scores in chunks.items():
            value, *resampled = np.concatenate(scores).tolist()
            resamples[run_id] = Resamples(value, np.array(resampled), (row_key,))
    return resamples


def _iterate_weights(row_count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield [resamples, rows] counts of each row's draws. The first resample is the rows themselves."""
    yield np.ones((1, row_count))
    rng, chunk_size = np.random.default_rng(seed), max(1, CHUNK_VALUE_COUNT // row_count)
    for start in range(0, RESAMPLE_COUNT, chunk_size):
        draws = rng.integers(row_count, size=(min(chunk_size, RESAMPLE_COUNT - start), row_count))
        draws += np.arange(len(draws))[:, None] * row_count
        yield np.bincount(draws.flatten(), minlength=draws.size).reshape(draws.shape).astype(np.float64)
