"""The row counts and sequence lengths of a job's tasks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dist_glue.config.parsers import parse_path
from dist_glue.config.settings import MAX_LENGTH, Settings
from dist_glue.config.task_loading import load_tasks
from dist_glue.data.examples import Examples, TaskData
from dist_glue.data.glue_layout import OFFICIAL_TASKS
from dist_glue.data.tasks import GLUE, Task
from dist_glue.models.loading import PretrainedWeights

LENGTH_SAMPLE_SIZE = 2000  # rows that are tokenized to measure the lengths of a task
MIN_TAIL_SIZE = 32  # further rows: those with the most characters
PERCENTILES = (0, 10, 30, 50, 70, 90, 99, 99.9, 100)
# Lengths in T5 tokens at `PERCENTILES`, so that planning for GLUE needs no download. 512 is the default truncation.
GLUE_LENGTHS = {
    "cola": (7, 11, 13, 14, 17, 21, 30, 41, 51),
    "sst2": (9, 11, 14, 18, 25, 39, 62, 77, 90),
    "mrpc": (30, 51, 62, 72, 80, 92, 108, 123, 143),
    "qqp": (19, 28, 33, 37, 44, 58, 90, 123, 512),
    "mnli": (13, 28, 39, 49, 60, 79, 122, 198, 512),
    "qnli": (21, 40, 50, 58, 68, 86, 130, 192, 512),
    "rte": (21, 44, 58, 70, 90, 158, 227, 288, 317),
    "stsb": (20, 27, 31, 35, 42, 65, 93, 122, 157),
}
TEXT_BYTES_PER_TOKEN, TOKEN_BYTES = 7, 4


@dataclass(frozen=True)
class Workload:
    task: Task
    train_row_count: int
    eval_row_count: int
    lengths: tuple[float, ...] = ()  # at `PERCENTILES`

    @property
    def length_percentiles(self) -> tuple[float, ...]:
        return self.lengths

    def create_lengths(self, row_count: int, max_length: int) -> np.ndarray:
        """Return `row_count` evenly spaced quantiles of the lengths, ascending, of which the last is the maximum."""
        percentiles = (np.arange(row_count) + 0.5) * 100 / row_count
        percentiles[-1:] = 100
        lengths = np.interp(percentiles, PERCENTILES, self.length_percentiles)
        return lengths.round().astype(np.int64).clip(max=max_length)

    def count_bytes(self, max_length: int) -> int:
        """Return the size of the texts and their token ids."""
        token_count = int(self.create_lengths(self.train_row_count + self.eval_row_count, max_length).sum())
        return self._count_text_bytes(token_count) + TOKEN_BYTES * token_count

    def _count_text_bytes(self, token_count: int) -> int:
        return TEXT_BYTES_PER_TOKEN * token_count


@dataclass(frozen=True, kw_only=True)
class MeasuredWorkload(Workload):
    """Its rows are tokenized only if their lengths are needed."""

    data: TaskData
    pretrained: PretrainedWeights

    @cached_property
    def length_percentiles(self) -> tuple[float, ...]:  # type: ignore[override]
        train, eval_examples = self.data.train, self.data.eval_examples
        sample = train.select_rows(np.arange(0, len(train), max(1, len(train) // LENGTH_SAMPLE_SIZE)))
        percentiles = np.percentile(self._measure_lengths(sample), PERCENTILES)
        tail_size = len(train) // 1000
        train_tail, eval_tail = (self._measure_tail(part, tail_size + MIN_TAIL_SIZE) for part in (train, eval_examples))
        percentiles[-2:] = train_tail[tail_size], max(train_tail[0], eval_tail[0])
        return tuple(np.maximum.accumulate(percentiles))

    def _measure_tail(self, examples: Examples, row_count: int) -> np.ndarray:
        """Return descending lengths."""
        character_counts = sum(np.fromiter(map(len, column), np.int64) for column in examples.texts)
        return -np.sort(-self._measure_lengths(examples.select_rows(np.argsort(character_counts)[-row_count:])))

    def _measure_lengths(self, examples: Examples) -> np.ndarray:
        return self.pretrained.encode_texts(self.task, examples.texts, MAX_LENGTH, "longest").lengths

    def _count_text_bytes(self, token_count: int) -> int:
        return self._text_bytes

    @cached_property
    def _text_bytes(self) -> int:
        return self.data.count_bytes()


def load_workloads(
    settings: Settings, pretrained: PretrainedWeights, tasks: list[TaskData] | None = None
) -> list[Workload]:
    """`tasks` are the job's, if they have been read."""
    if settings.train_file is None and set(settings.tasks) <= set(GLUE) and not parse_path(settings.data).exists():
        return [_create_glue_workload(name, settings) for name in settings.tasks]
    return [
        MeasuredWorkload(data.task, len(data.train), len(data.eval_examples), data=data, pretrained=pretrained)
        for data in tasks or load_tasks(settings)
    ]


def _create_glue_workload(task_name: str, settings: Settings) -> Workload:
    train_size, *eval_sizes = OFFICIAL_TASKS[task_name].sizes.values()
    train_row_count = min(train_size, settings.max_train_examples or train_size)
    eval_row_count = sum(min(size, settings.max_eval_examples or size) for size in eval_sizes)
    return Workload(GLUE[task_name], train_row_count, eval_row_count, GLUE_LENGTHS[task_name])
