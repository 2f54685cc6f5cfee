"""The mappings from Python attributes to stored keys."""

import json
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch
from support.networks import TRAINED_METHODS, build_network

from dist_glue.config.recipes import RECIPE_SCHEMA, Recipe
from dist_glue.data.tasks import GLUE, Task
from dist_glue.models.t5.config import T5_CONFIG_SCHEMA, T5ModelConfig
from dist_glue.models.weight_keys import find_declared_key, get_weight_key
from dist_glue.runs.records import (
    EVALUATION_SCHEMA,
    MEMORY_PEAK_SCHEMA,
    METRIC_SCHEMA,
    RECORD_SCHEMA,
    Evaluation,
    MemoryPeak,
    Metric,
    RunRecord,
)
from dist_glue.utils.schema import Schema


@pytest.mark.parametrize(
    ("stored_class", "schema"),
    [
        (RunRecord, RECORD_SCHEMA),
        (Metric, METRIC_SCHEMA),
        (MemoryPeak, MEMORY_PEAK_SCHEMA),
        (Recipe, RECIPE_SCHEMA),
        (Evaluation, EVALUATION_SCHEMA),
        (T5ModelConfig, T5_CONFIG_SCHEMA),
    ],
)
def test_schema_lists_every_field(stored_class, schema):
    assert set(schema.key_by_attribute) == {field.name for field in fields(stored_class)}


@pytest.mark.parametrize("task", GLUE.values(), ids=GLUE)
def test_task_definition_stores_every_field(task):
    stored = json.loads(json.dumps(task.serialize()))
    assert list(stored) == [
        "name",
        "prefix",
        "prompts",
        "columns",
        "words",
        "classes",
        "values",
        "metrics",
        "scored_by",
    ]
    assert {field.name for field in fields(Task)} - stored.keys() == {"objective", "has_indexed_classes"}
    assert Task.deserialize(stored) == task
    assert Task.deserialize(stored).has_indexed_classes == (task.name != "stsb")


@pytest.mark.parametrize("has_indexed_classes", [False, True])
def test_custom_task_stores_class_indexing(has_indexed_classes):
    task = Task("tickets", "", ("text",), ("text",), GLUE["sst2"].objective, has_indexed_classes)
    stored = json.loads(json.dumps(task.serialize()))
    assert stored.get("indexed_classes", False) == has_indexed_classes
    assert Task.deserialize(stored).has_indexed_classes == has_indexed_classes


@pytest.mark.parametrize("method", TRAINED_METHODS)
def test_every_trainable_attribute_is_in_weight_schema(tiny_v11_model, method):
    network, _ = build_network(method, tiny_v11_model, ("card_arrival", "card_linking"))
    for path in (path for path, parameter in network.named_parameters() if parameter.requires_grad):
        module = network
        for attribute in path.split("."):
            assert type(module).__module__.startswith("torch.") or find_declared_key(module, attribute), path
            module = getattr(module, attribute)


def test_renamed_attribute_keeps_stored_key():
    class Renamed(torch.nn.Module):
        weight_schema = Schema(("bodies", "sublayers"))

        def __init__(self):
            super().__init__()
            self.sublayers = torch.nn.ModuleList([torch.nn.Linear(1, 1)])

    module = Renamed()
    assert get_weight_key(module, "sublayers.0.weight") == "bodies.0.weight"
    assert Renamed.weight_schema.serialize(module) == {"bodies": module.sublayers}
    assert Renamed.weight_schema.deserialize({"bodies": 1}) == {"sublayers": 1}
    assert Renamed.weight_schema.format_fields("Old", SimpleNamespace(sublayers="a")) == "Old(bodies='a')"
