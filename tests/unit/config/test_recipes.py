"""The hyperparameters to which each recipe resolves the flags."""

from dataclasses import replace

import pytest
from support.networks import SIDE_METHODS

from dist_glue.config.settings import Settings
from dist_glue.data.tasks import GLUE
from dist_glue.methods.registry import METHODS
from dist_glue.methods.resolution import create_method, create_recipe
from dist_glue.models.loading import PretrainedWeights
from dist_glue.models.t5.backbone import T5Backbone


@pytest.fixture(scope="module")
def resolve_flags():
    t5_small = PretrainedWeights("google-t5/t5-small").backbone

    def resolve_flags(method="sherl", row_count=8551, full_row_count=None, hidden_size=512, **flags):
        settings = Settings.from_values({"method": method} | flags)
        backbone = T5Backbone(replace(t5_small.config, hidden_size=hidden_size))
        methods = {each.method[0]: create_method(each, backbone) for each in settings.split_methods()}
        return create_recipe(
            settings, method, methods[method], backbone, GLUE["cola"].objective, row_count, full_row_count or row_count
        )

    return resolve_flags


def test_paper_recipe_has_published_schedule(resolve_flags):
    recipe = resolve_flags(recipe="paper")
    assert (recipe.step_count, recipe.max_length, recipe.labels) == (20 * 86, 128, "digits")
    assert [recipe.compute_learning_rate(step) for step in (249, 499, 1110)] == pytest.approx([1.5e-3, 3e-3, 1.5e-3])
    assert resolve_flags("lora", 4000, 67349, recipe="paper").step_count == 10 * 40


@pytest.mark.parametrize(("row_count", "epoch_count"), [(100, 8), (2490, 6), (8551, 4), (67349, 2), (20_000_000, 1)])
def test_default_epoch_count_decreases_with_row_count(resolve_flags, row_count, epoch_count):
    recipe = resolve_flags(row_count=row_count)
    assert (recipe.step_count, recipe.warmup_steps) == (epoch_count * recipe.steps_per_epoch, recipe.step_count // 10)


def test_side_methods_average_weights_for_known_labels(resolve_flags):
    assert {method for method in METHODS if resolve_flags(method).average_weights} == set(SIDE_METHODS)
    for flags in ({"labels": "digits"}, {"train_file": "a.csv"}, {"recipe": "paper"}, {"average_weights": False}):
        assert resolve_flags(**flags).averaged_steps == []


def test_learning_rate_is_independent_of_hidden_size(resolve_flags):
    assert [resolve_flags(hidden_size=size).learning_rate for size in (512, 768, 1024)] == [3e-3] * 3


@pytest.mark.parametrize(
    ("flags", "batch_size", "epoch_count"),
    [
        ({"labels": "digits"}, 20, 5),
        ({"labels": "digits", "set": "head_lr=0"}, 100, 13),
        ({}, 100, 5),
        ({"recipe": "paper"}, 100, 20),
    ],
)
def test_prompt_takes_small_batches_for_new_labels(resolve_flags, flags, batch_size, epoch_count):
    recipe = resolve_flags("prompt", 4000, **flags)
    assert (recipe.batch_size, recipe.step_count) == (batch_size, epoch_count * 4000 // batch_size)


def test_requested_averaging_disables_keep_best(resolve_flags):
    recipe = resolve_flags("lora", recipe="paper", average_weights=True)
    assert recipe.averaged_steps == list(range(86, 1721, 86)) and not recipe.keep_best
    assert resolve_flags("frozen", average_weights=True) == resolve_flags("frozen")


@pytest.mark.parametrize("step_count", [1, 7, 20, 21, 39, 344])
def test_averaged_steps_are_distinct_and_include_last_step(resolve_flags, step_count):
    steps = resolve_flags(max_steps=step_count).averaged_steps
    assert len(set(steps)) == len(steps) == min(step_count, 20) and steps[0] >= 1 and steps[-1] == step_count
