"""An objective's keys in the task definition of `run.json`."""

from collections.abc import Mapping
from typing import Any

from dist_glue.objectives.base import Objective
from dist_glue.objectives.classification import Classification
from dist_glue.objectives.multi_label import MultiLabel
from dist_glue.objectives.regression import Regression


def serialize_objective(objective: Objective) -> dict[str, Any]:
    stored: dict[str, Any] = {
        "words": objective.label_words,
        "classes": () if isinstance(objective, Regression) else tuple(objective.output_values),
        "values": objective.anchors if isinstance(objective, Regression) else (),
        "metrics": objective.metric_names,
        "scored_by": objective.score_metric_names,
    }
    return stored | (
        {"multi_label": True, "separator": objective.separator} if isinstance(objective, MultiLabel) else {}
    )


def deserialize_objective(stored: Mapping[str, Any]) -> Objective:
    label_words, metric_names, score_metric_names = (tuple(stored[key]) for key in ("words", "metrics", "scored_by"))
    if stored.get("multi_label"):
        return MultiLabel(label_words, metric_names, score_metric_names, stored["separator"])
    if stored["classes"]:
        return Classification(label_words, metric_names, score_metric_names, tuple(stored["classes"]))
    return Regression(label_words, metric_names, score_metric_names, tuple(stored["values"]))
