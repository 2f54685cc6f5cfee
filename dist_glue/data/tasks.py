"""Task definitions. This module doesn't import torch, so that flags are validated quickly."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dist_glue.objectives.base import Objective
from dist_glue.objectives.classification import Classification
from dist_glue.objectives.regression import Regression
from dist_glue.objectives.serialization import deserialize_objective, serialize_objective


@dataclass(frozen=True)
class Task:
    """The backbone's input template combines `prefix` and `prompts` with a row's texts."""

    name: str
    prefix: str
    prompts: tuple[str, ...]
    columns: tuple[str, ...]  # the file column of each prompt's text
    objective: Objective
    # Whether a file may give a class by its index, as for a ClassLabel column.
    has_indexed_classes: bool = field(default=False, compare=False)

    def serialize(self) -> dict[str, Any]:
        inputs = {"name": self.name, "prefix": self.prefix, "prompts": self.prompts, "columns": self.columns}
        indexing = {"indexed_classes": True} if self.has_indexed_classes and not self.prefix else {}
        return inputs | serialize_objective(self.objective) | indexing

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> "Task":
        prompts, columns = tuple(stored["prompts"]), tuple(stored["columns"])
        # Only GLUE's tasks have a prefix.
        has_indexed_classes = stored.get("indexed_classes", bool(stored["prefix"] and stored["classes"]))
        return cls(
            stored["name"], stored["prefix"], prompts, columns, deserialize_objective(stored), has_indexed_classes
        )


def _define_glue_task(name: str, prompts: str, objective: Objective) -> Task:
    return Task(name, name, tuple(prompts.split()), tuple(prompts.split()), objective)


def _define_classes(classes: str, metrics: str = "accuracy", score_metrics: str | None = None) -> Classification:
    return Classification.from_classes(
        *(tuple(names.split()) for names in (classes, metrics, score_metrics or metrics))
    )


# In the published table's order. Prompts equal the hub's column names, and classes follow its label indices.
GLUE = {
    task.name: task
    for task in (
        _define_glue_task(
            "cola", "sentence", _define_classes("unacceptable acceptable", "matthews accuracy", "matthews")
        ),
        _define_glue_task("sst2", "sentence", _define_classes("negative positive")),
        _define_glue_task("mrpc", "sentence1 sentence2", _define_classes("not_equivalent equivalent", "f1 accuracy")),
        _define_glue_task("qqp", "question1 question2", _define_classes("not_duplicate duplicate", "f1 accuracy")),
        _define_glue_task("mnli", "hypothesis premise", _define_classes("entailment neutral contradiction")),
        _define_glue_task("qnli", "question sentence", _define_classes("entailment not_entailment")),
        _define_glue_task("rte", "sentence1 sentence2", _define_classes("entailment not_entailment")),
        _define_glue_task("stsb", "sentence1 sentence2", Regression(metric_names=("pearson", "spearman"))),
    )
}
