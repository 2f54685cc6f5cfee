"""`sweep`, `per_method` and lists of learning rates, and the schedules."""

from dataclasses import replace

import pytest
import torch
import transformers

from dist_glue.config.recipes import Recipe
from dist_glue.config.schedules import DECAY_FUNCTIONS
from dist_glue.config.settings import Settings
from dist_glue.errors import UserError

GRID = """
method: [sherl, mp-ismoe-sherl, lora]
epochs: 2
sweep:
  lr: [0.1, ~]
  set: {taps: [[1, 3], "5,7"]}
per_method:
  mp-ismoe-sherl: {lr: 0.5, set: {taps: 2}, max-tokens: 64}
  lora: {lr: "0.2, 0.3", sweep: {set.taps: [1]}, epochs: 1}
"""


@pytest.fixture
def load_yaml(tmp_path):
    def load(text, **flags):
        (tmp_path / "job.yaml").write_text(text)
        return Settings.from_values({"config": tmp_path / "job.yaml"} | flags)

    return load


def test_each_method_gets_its_own_grid(load_yaml):
    assert [(each.method[0], each.lr, each.options["taps"], each.epochs) for each in load_yaml(GRID).variants] == [
        *(("sherl", rate, taps, 2) for rate in (0.1, None) for taps in ("1,3", "5,7")),
        ("mp-ismoe-sherl", 0.5, "2", 2),
        *(("lora", rate, "1", 1) for rate in (0.2, 0.3)),
    ]


def test_flags_override_sweeps_and_methods_own_settings(load_yaml):
    variants = load_yaml(GRID, method="lora,sherl", lr="1e-3,0.001,2e-3", set="taps=4", epochs=9).variants
    assert [(each.method[0], each.lr) for each in variants] == [
        (method, rate) for method in ("lora", "sherl") for rate in (1e-3, 2e-3)
    ]
    assert {(each.epochs, each.options["taps"], each.swept_names) for each in variants} == {(9, "4", ("lr",))}


def test_swept_seeds_are_the_job_s_seeds(load_yaml):
    assert load_yaml("sweep: {seeds: [1, 2]}") == Settings(seeds=(1, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sweep: {lrate: [1, 2]}", "unknown setting 'lrate'"),
        ("sweep: {lr: [1, fast]}", "--lr: expected a number"),
        ("sweep: {lr: 1}", "must be a list"),
        ("sweep: {lr: []}", "must be a list"),
        ("sweep: [lr]", "name: value"),
        ("lr: 1\nsweep: {lr: [1, 2]}", "lr twice"),
        ("sweep: {max-tokens: [64, 128]}", "max_tokens doesn't change a run's id"),
        ("method: lora\nper_method: {lorra: {lr: 1}}", "Did you mean 'lora'"),
        ("per_method: {sherl: {output: x}}", "output applies to the whole job"),
        ("sweep: {epochs: RANGE, batch_size: RANGE, warmup_steps: RANGE}", "8,000,000,000 runs"),
    ],
)
def test_invalid_grid_is_rejected(load_yaml, text, message):
    with pytest.raises(UserError, match=message):
        load_yaml(text.replace("RANGE", str(list(range(1, 1001)))))


@pytest.mark.parametrize("name", DECAY_FUNCTIONS)
@pytest.mark.parametrize("warmup_steps", [0, 4])
def test_schedule_equals_transformers_after_the_warmup(name, warmup_steps):
    recipe = Recipe("words", False, 8, "end", 1, 20, 5, 0, 0.5, 0.0, False, 16, "auto", False)
    recipe = replace(recipe, lr_scheduler=name, warmup_steps=warmup_steps)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    (compute_factor,) = transformers.get_scheduler(name, optimizer, warmup_steps, 20).lr_lambdas
    steps = range(warmup_steps, 20)
    assert [*map(recipe.compute_learning_rate, steps)] == pytest.approx([0.5 * compute_factor(step) for step in steps])
