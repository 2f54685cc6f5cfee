"""Labelled rows in memory, independent of their source format."""

import re
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dist_glue.data.folds import assign_quantiles
from dist_glue.data.tasks import Task


@dataclass(frozen=True)
class Examples:
    texts: tuple[list[str], ...]  # one list for each of the task's prompts
    labels: np.ndarray  # in the objective's representation
    source_indices: np.ndarray  # each row's index in its file, counting excluded rows

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, rows: np.ndarray) -> "Examples":
        indices = rows.tolist()
        texts = tuple([column[row] for row in indices] for column in self.texts)
        return Examples(texts, self.labels[rows], self.source_indices[rows])


@dataclass(frozen=True)
class TaskData:
    """The rows of one run. Splits overlap (`paper_test` is part of `dev`), so they index one `Examples`."""

    task: Task
    train: Examples
    eval_examples: Examples
    splits: dict[str, np.ndarray]  # rows of `eval_examples`, ascending
    full_sizes: dict[str, int]  # of `train` and each split before sampling, in the complete dataset
    split_version: int = 1  # of the rule that selected a custom task's eval rows
    messages: tuple[str, ...] = ()  # logged at the start of a job: the format, skipped rows, labels and split sizes

    @cached_property
    def train_quantiles(self) -> np.ndarray:
        return assign_quantiles(self.task.objective, self.train.texts, self.train.labels)

    def create_class_name_examples(self) -> Examples:
        """Return a row for each class whose name has words, with those words as its text."""
        objective = self.task.objective
        labels = objective.create_class_labels()
        # Splits snake_case, kebab-case and CamelCase.
        names = [re.sub(r"[_\-/.]+|(?<=[a-z])(?=[A-Z])", " ", str(name)).strip() for name in objective.output_values]
        examples = Examples((names,), labels, np.arange(len(labels)))
        has_words = [len(self.task.prompts) == 1 and bool(re.search(r"[^\W\d]{2}", name)) for name in names]
        return examples.select_rows(np.flatnonzero(has_words))

    def count_bytes(self) -> int:
        parts = (self.train, self.eval_examples)
        columns = [column for part in parts for column in part.texts]
        text_bytes = sum(sys.getsizeof(column) + sum(map(sys.getsizeof, column)) for column in columns)
        return text_bytes + sum(part.labels.nbytes + part.source_indices.nbytes for part in parts)
