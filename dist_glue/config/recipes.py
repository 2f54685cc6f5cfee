"""The two recipes, and the hyperparameters to which they resolve a run's settings."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dist_glue.config.schedules import DECAY_FUNCTIONS, DEFAULT_SCHEDULER
from dist_glue.config.settings import FLAGS, Settings
from dist_glue.utils.schema import Schema

MAX_GRAD_NORM = 1.0
DEFAULT_BATCH_SIZE = 100
LABEL_SMOOTHING = 0.1  # of a network in an ensemble
PAPER_WARMUP_STEPS = 500
PAPER_SMALL_TASK_ROW_COUNT = 10_000
AVERAGED_SNAPSHOT_COUNT = 20
# Omitted at their defaults, so that a run without them has the same id in every stored format.
OPTIONAL_KEYS = (
    "average_weights",
    "calibrate",
    "ensemble",
    "class_weights",
    "lr_scheduler",
    "weight_decay",
    "max_grad_norm",
)
RECIPE_SCHEMA = Schema(
    "labels",
    ("paper_start", "paper_init"),
    "max_length",
    ("cut", "truncation"),
    "batch_size",
    ("steps", "step_count"),
    "steps_per_epoch",
    "warmup_steps",
    ("lr", "learning_rate"),
    "dropout",
    "backbone_dropout",
    "backbone_bits",
    "precision",
    "keep_best",
    *OPTIONAL_KEYS,
)


@dataclass(frozen=True)
class LearningRates:
    """A method's peak learning rates."""

    paper: float
    known_labels: float  # default recipe, if the frozen model already predicts the task's label words
    new_labels: float  # default recipe, for all other labels
    other_backbones: float | None = None  # both recipes, on any backbone but T5; by default as on T5


@dataclass(frozen=True)
class RunTraits:
    """What a recipe depends on, of a run's method, backbone and objective."""

    is_side_method: bool
    backbone_bits: int
    predicts_labels: bool  # whether the frozen model outputs the label words for GLUE's prompts
    has_language_head: bool
    has_linear_head: bool
    has_classes: bool
    max_length: int
    prefers_small_batches: bool = False


@dataclass(frozen=True)
class Recipe:
    """A run's resolved hyperparameters. All of them are hashed into its id."""

    labels: str
    paper_init: bool
    max_length: int
    truncation: str
    batch_size: int
    step_count: int
    steps_per_epoch: int
    warmup_steps: int
    learning_rate: float
    dropout: float
    backbone_dropout: bool
    backbone_bits: int
    precision: str
    keep_best: bool
    average_weights: bool = False
    calibrate: bool = False
    ensemble: bool = False
    class_weights: str | None = None
    lr_scheduler: str = DEFAULT_SCHEDULER
    weight_decay: float = 0.0
    max_grad_norm: float = MAX_GRAD_NORM

    def serialize(self) -> dict[str, Any]:
        values = RECIPE_SCHEMA.serialize(self).items()
        return {key: value for key, value in values if key not in OPTIONAL_KEYS or value != getattr(Recipe, key)}

    @classmethod
    def deserialize(cls, stored_settings: dict[str, Any]) -> "Recipe":
        return cls(
            **RECIPE_SCHEMA.deserialize({key: value for key, value in stored_settings.items() if key != "options"})
        )

    @property
    def is_balanced(self) -> bool:
        return self.class_weights == "balanced"

    @property
    def averaged_steps(self) -> list[int]:
        """The evenly spaced steps, up to the last, whose weights are averaged."""
        snapshot_count = min(AVERAGED_SNAPSHOT_COUNT, self.step_count) * self.average_weights
        return [self.step_count * (index + 1) // snapshot_count for index in range(snapshot_count)]

    @property
    def keeps_last_weights(self) -> bool:
        return not (self.keep_best or self.average_weights)

    def compute_learning_rate(self, step: int) -> float:
        """Linear warm-up, then the scheduler's decay. Steps count from 0."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        return self.learning_rate * DECAY_FUNCTIONS[self.lr_scheduler](step, self.warmup_steps, self.step_count)


def pin_recipe(settings: Settings, recipe: Recipe) -> Settings:
    """Return `settings` with a flag for each default that has changed since its repeated run was stored."""
    assert settings.repeated_run is not None
    stored = Recipe.deserialize(settings.repeated_run.stored["settings"])
    changes = {attribute: value for attribute, value in vars(stored).items() if value != getattr(recipe, attribute)}
    flag_by_attribute = {"learning_rate": "lr", "step_count": "max_steps"}
    flags = {flag_by_attribute.get(attribute, attribute): value for attribute, value in changes.items()}
    return replace(settings, **{name: value for name, value in flags.items() if name in FLAGS})


def get_reported_splits(settings: Settings) -> tuple[str, ...]:
    if settings.recipe == "paper":
        return tuple(dict.fromkeys(("selection", *(settings.splits or ("paper_test",)))))
    return settings.splits or ("dev", "paper_test")


def get_max_length(settings: Settings) -> int:
    return settings.max_length or (128 if settings.recipe == "paper" else 512)


def _compute_default_epoch_count(row_count: int, base_count: int) -> int:
    """`base_count` is for 10,000 rows, and is scaled by `row_count ** -0.25`."""
    return min(max(round(base_count * (10_000 / row_count) ** 0.25), 1), 2 * base_count)


def _compute_default_batch_size(row_count: int, ensemble: bool, uses_small_batches: bool) -> int:
    """Few rows get small batches, so that the few epochs of a new head or an ensemble have enough steps."""
    if not (uses_small_batches or ensemble):
        return DEFAULT_BATCH_SIZE
    size = 32 * (row_count / 10_000) ** 0.5 if uses_small_batches else row_count / 50
    return min(max(round(size), 16), DEFAULT_BATCH_SIZE)


def resolve_recipe(
    settings: Settings, learning_rates: LearningRates | None, traits: RunTraits, row_count: int, full_row_count: int
) -> Recipe:
    """`row_count` rows are trained on, of the `full_row_count` in the complete training set."""
    is_paper, is_side_method = settings.recipe == "paper", traits.is_side_method
    is_tuned_for_file = settings.train_file is not None and not is_paper
    labels = settings.labels or ("digits" if is_paper and traits.has_language_head else "words")
    answers_with_words = labels == "words" and not traits.has_linear_head
    has_known_labels = traits.predicts_labels and answers_with_words and settings.train_file is None and not is_paper
    can_ensemble = is_side_method and learning_rates is not None
    ensemble = can_ensemble and (is_tuned_for_file if settings.ensemble is None else settings.ensemble)
    # An ensemble's weight is fitted with the calibration, so a regression has one too.
    can_calibrate = ensemble or (traits.has_classes and (learning_rates is not None or traits.has_linear_head))
    calibrate = can_calibrate and (is_tuned_for_file if settings.calibrate is None else settings.calibrate)
    has_short_schedule = traits.prefers_small_batches and traits.has_language_head and not has_known_labels
    uses_small_batches = has_short_schedule or not traits.has_language_head
    batch_size = settings.batch_size or (
        DEFAULT_BATCH_SIZE if is_paper else _compute_default_batch_size(row_count, ensemble, uses_small_batches)
    )
    steps_per_epoch = math.ceil(row_count / batch_size)
    step_count, warmup_steps, learning_rate, average_weights = 0, PAPER_WARMUP_STEPS * is_paper, 0.0, False
    optimizer: dict[str, Any] = {}
    if learning_rates:
        if is_paper:
            epoch_count, learning_rate = 20 if full_row_count < PAPER_SMALL_TASK_ROW_COUNT else 10, learning_rates.paper
        else:
            base_count = 4 if has_known_labels or has_short_schedule else 10
            if ensemble:  # its classifier is already trained, and a longer run would only overfit
                base_count = 4 if traits.has_language_head else 2
            epoch_count = _compute_default_epoch_count(row_count, base_count)
            learning_rate = learning_rates.known_labels if has_known_labels else learning_rates.new_labels
        if not traits.has_language_head:
            learning_rate = learning_rates.other_backbones or learning_rate
        limits = [limit for limit in (settings.max_steps, steps_per_epoch * (settings.epochs or 0)) if limit]
        step_count = min(limits, default=epoch_count * steps_per_epoch)
        # A side network that is initialized to accurate predictions overfits late in the run, which averaging reduces.
        average_weights = is_side_method and has_known_labels
        learning_rate = settings.lr or learning_rate
        warmup_steps = warmup_steps or step_count // 10
        if settings.warmup_steps is not None:
            warmup_steps = settings.warmup_steps
        if settings.lr_scheduler == "constant":
            warmup_steps = 0
        optimizer = {
            name: value
            for name in ("lr_scheduler", "weight_decay", "max_grad_norm")
            if (value := getattr(settings, name)) is not None
        }
        if settings.average_weights is not None:
            average_weights = settings.average_weights
    return Recipe(
        labels=labels,
        paper_init=is_paper,
        max_length=traits.max_length,
        truncation="end" if is_paper else "longest",
        batch_size=batch_size,
        step_count=step_count,
        steps_per_epoch=steps_per_epoch,
        warmup_steps=warmup_steps,
        learning_rate=learning_rate,
        dropout=settings.dropout if learning_rates else 0.0,
        backbone_dropout=settings.backbone_dropout,
        backbone_bits=traits.backbone_bits,
        precision=settings.precision,
        keep_best=is_paper and learning_rates is not None and not average_weights,
        average_weights=average_weights,
        calibrate=calibrate,
        ensemble=ensemble,
        class_weights=settings.class_weights,
        **optimizer,
    )
