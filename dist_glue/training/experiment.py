"""One method on one task: everything that its seeds have in common."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from dist_glue.config.parsers import format_value
from dist_glue.config.recipes import Recipe, get_reported_splits
from dist_glue.config.settings import FLAGS, Settings
from dist_glue.data.encoding import TokenizedDataset
from dist_glue.data.examples import Examples, TaskData
from dist_glue.data.folds import select_calibration_rows
from dist_glue.data.tables.memory_table import MemoryTable
from dist_glue.data.tasks import Task
from dist_glue.methods.base import Method
from dist_glue.methods.loading import compute_source_hash
from dist_glue.methods.registry import is_custom_method
from dist_glue.methods.resolution import create_recipe
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runs.records import METHOD_SOURCE_KEY, RunRecord
from dist_glue.training.warm_start import InitialRun

RUN_ID_LENGTH = 12


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    pretrained: PretrainedWeights
    data: TaskData
    data_fingerprint: str
    method_name: str
    method: Method
    feature_method: Method  # whose taps are extracted: those of all variants that share the features
    recipe: Recipe
    predicts_labels: bool  # what `recipe` assumes of the frozen model
    # Set if the output directory has this run with another tokenizer. Other ids are the same in every stored format.
    hashes_tokenizer: bool = False
    held_out_rows: np.ndarray = field(default_factory=lambda: np.arange(0))  # of the training set, for calibration
    calibration_folds: tuple[np.ndarray, ...] = ()  # what additional runs hold out, if this one holds out nothing
    model_choice: str | None = None
    initial_run: InitialRun | None = None
    stored_learning_rate: float | None = None  # the default with which this command's stored run started

    def with_calibration_rows(self) -> Self:
        if not (self.recipe.calibrate and self.recipe.step_count):
            return self
        held_out_rows, folds = select_calibration_rows(self.data.train_quantiles)
        return replace(self, calibration_folds=tuple(folds)) if folds else self.hold_out_rows(held_out_rows)

    def hold_out_rows(self, rows: np.ndarray) -> Self:
        """Return a copy that trains on the other rows, with the recipe for their number."""
        row_counts = (len(self.data.train) - len(rows), self.data.full_sizes["train"])
        settings = replace(self.settings, lr=self.settings.lr or self.stored_learning_rate)
        arguments = (settings, self.method_name, self.method, self.pretrained.backbone, self.task.objective)
        recipe = create_recipe(*arguments, *row_counts, predicts_labels=self.predicts_labels)
        return replace(self, recipe=recipe, held_out_rows=rows, calibration_folds=())

    @cached_property
    def trained_rows(self) -> np.ndarray:
        return np.delete(np.arange(len(self.data.train)), self.held_out_rows)

    @cached_property
    def class_name_examples(self) -> Examples:
        return self.data.create_class_name_examples()

    def compute_targets(self, labels: np.ndarray) -> np.ndarray:
        """Return the objective's targets, with the class weights."""
        return self.task.objective.compute_targets(labels) * self._class_weights

    @cached_property
    def _class_weights(self) -> np.ndarray | int:
        return self.task.objective.compute_balancing_weights(self.data.train.labels) if self.recipe.is_balanced else 1

    @cached_property
    def task(self) -> Task:
        task = self.data.task
        return replace(task, objective=task.objective.with_digit_words()) if self.recipe.labels == "digits" else task

    @property
    def description(self) -> str:
        return f"{self.method_name} {self.task.name}"

    @property
    def is_side_method(self) -> bool:
        return self.method.get_taps(self.pretrained.backbone) is not None

    @property
    def uses_cache(self) -> bool:
        has_backbone_dropout = self.recipe.backbone_dropout and self.recipe.dropout > 0
        return self.is_side_method and self.settings.cache_gb != 0 and not has_backbone_dropout

    @property
    def has_pooled_classifier(self) -> bool:
        """It reads every training row, however few the steps are."""
        return self.recipe.ensemble or (self.is_side_method and not self.recipe.step_count)

    @property
    def fills_cache(self) -> bool:
        return self.uses_cache and (self.has_pooled_classifier or self.recipe.step_count >= self.recipe.steps_per_epoch)

    @property
    def requantization_steps(self) -> list[int]:
        return self.method.get_requantization_steps(self.recipe.steps_per_epoch, self.recipe.step_count)

    @property
    def segments(self) -> list[range]:
        """The ranges of steps within which the frozen backbone is constant."""
        return [range(*bounds) for bounds in pairwise([0, *self.requantization_steps, self.recipe.step_count])]

    @property
    def seeds_share_backbone(self) -> bool:
        return self.is_side_method and not self.requantization_steps

    def encode_examples(self, examples: Examples) -> TokenizedDataset:
        return self.pretrained.encode_texts(self.task, examples.texts, self.recipe.max_length, self.recipe.truncation)

    def encode_class_names(self) -> TokenizedDataset | None:
        has_rows = self.recipe.ensemble and len(self.class_name_examples)
        return self.encode_examples(self.class_name_examples) if has_rows else None

    def compute_run_id(self, seed: int) -> str:
        pretrained, settings = self.pretrained, self._resolved_settings
        identity = [pretrained.fingerprint, self.data_fingerprint, self.task.name, self.method_name, seed, settings]
        identity += [pretrained.tokenizer_fingerprint] * self.hashes_tokenizer
        identity += self._method_versions.values()
        identity += [self.initial_run.record.run_id] if self.initial_run else []
        return xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())[:RUN_ID_LENGTH]

    def create_record(self, seed: int) -> RunRecord:
        settings, resolved = self.settings, self._resolved_settings
        overrides = settings.get_overrides()
        config = self._describe_config()
        if options := {name: format_value(config["set"][name]) for name in settings.options if name in config["set"]}:
            overrides["options"] = options
        if self.initial_run:
            overrides["init_from"] = self.initial_run.record.run_id
        paths = {"train": settings.train_file, "eval": settings.eval_file}
        return RunRecord(
            run_id=self.compute_run_id(seed),
            model=self.pretrained.location,
            method=self.method_name,
            task=self.task.name,
            seed=seed,
            recipe=settings.recipe,
            settings=resolved,
            overrides=overrides,
            task_definition=self.task.serialize(),
            backbone_fingerprint=self.pretrained.fingerprint,
            backbone_params=self.pretrained.parameter_count,
            data_fingerprint=self.data_fingerprint,
            train_examples=len(self.data.train),
            full_train_examples=self.data.full_sizes["train"],
            truncated_examples=0,
            versions=dict(self._method_versions),
            revision=self.pretrained.revision,
            tokenizer_fingerprint=self.pretrained.tokenizer_fingerprint,
            data_files={part: str(path.absolute()) for part, path in paths.items() if isinstance(path, Path)},
            data_flags=settings.get_data_flags(),
            split_version=self.data.split_version,
            model_choice=self.model_choice,
            run_name=settings.run_name,
            config=config,
            swept_names=list(settings.swept_names),
            command=settings.command or None,
            baseline_method="probe"
            if Method().has_linear_head(self.pretrained.backbone, self.task.objective)
            else "frozen",
        )

    def _describe_config(self) -> dict[str, Any]:
        """Return every flag's value. The execution plan adds its own choices."""
        settings, recipe = self.settings, self.recipe
        values = {name: getattr(settings, name) for name in FLAGS if name not in ("method", "tasks", "seeds")}
        values |= {name: value for name, value in vars(recipe).items() if name in FLAGS}
        values |= {"model": self.pretrained.location, "revision": self.pretrained.revision, "lr": recipe.learning_rate}
        values |= {"max_steps": recipe.step_count, "epochs": math.ceil(recipe.step_count / recipe.steps_per_epoch)}
        values |= {"splits": get_reported_splits(settings), "cache_dir": settings.cache_directory}
        values["data"] = None if settings.train_file else settings.get_data_flags().get("data", settings.data)
        values["set"] = self.method.describe_options(self.pretrained.backbone)
        return {name: _convert_to_json(value) for name, value in values.items()}

    @cached_property
    def _resolved_settings(self) -> dict[str, Any]:
        return self.recipe.serialize() | {"options": self.method.serialize_options()}

    @cached_property
    def _method_versions(self) -> dict[str, str]:
        """Editing a custom method makes a new run, so that its old result is not reported as finished."""
        return {METHOD_SOURCE_KEY: compute_source_hash(self.method)} if is_custom_method(self.method_name) else {}


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, Path):  # --ds-config may be the name of a packaged file
        return str(value.absolute() if value.exists() else value)
    return str(value) if isinstance(value, MemoryTable) else value
