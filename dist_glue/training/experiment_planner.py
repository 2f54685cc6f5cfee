"""Resolves a variant to an experiment. One with a stored run keeps that run's split, recipe and options."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from dist_glue.config.recipes import pin_recipe
from dist_glue.config.settings import Settings
from dist_glue.config.task_loading import create_data_key, load_tasks
from dist_glue.data.examples import TaskData
from dist_glue.data.fingerprint import compute_data_fingerprint
from dist_glue.distributed.context import DistributedContext
from dist_glue.errors import UserError
from dist_glue.methods.base import Method
from dist_glue.methods.resolution import create_recipe
from dist_glue.models.label_probe import predicts_label_words
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runs.records import CALIBRATED_FORMAT, RunRecord
from dist_glue.runs.stored_runs import DefaultsKey, StoredChoices, StoredRuns
from dist_glue.training.experiment import Experiment
from dist_glue.training.warm_start import InitialRun


class StoredMethod(NamedTuple):
    method: Method  # as it was stored
    resolved: Method  # as it resolves now
    given_names: set[str]  # the options that its user set
    learning_rate: float | None  # None if its user set it


class ExperimentPlanner:
    def __init__(self, distributed: DistributedContext, stored_runs: StoredRuns) -> None:
        """Only rank 0's `stored_runs` are used."""
        self.distributed, self.stored_runs = distributed, stored_runs
        self._predicts_labels_by_task: dict[Hashable, bool] = {}
        self._splits: dict[Hashable, list[tuple[TaskData, str]]] = {}
        self._stored_methods: dict[Hashable, dict[DefaultsKey, list[StoredMethod]]] = {}

    def create_candidates(
        self,
        settings: Settings,
        pretrained: PretrainedWeights,
        data: TaskData,
        method: Method,
        initial_run: InitialRun | None,
    ) -> list[Experiment]:
        """The first two have the current split and options, and the recipes for known and for new labels."""
        (name,), backbone, candidates = settings.method, pretrained.backbone, []
        # Runs of formats 1 to 3 have neither calibration nor an ensemble, and resume as such.
        variants = [settings]
        if self._has_uncalibrated_format and not (settings.calibrate or settings.ensemble):
            variants.append(replace(settings, calibrate=False, ensemble=False))
        forms = dict.fromkeys([(method, None), *self._find_stored_forms(settings, pretrained, data, method)])
        for (form, learning_rate), variant, (split, fingerprint), predicts_labels in product(
            forms, variants, self._get_splits(settings, data), (True, False)
        ):
            arguments = (name, form, backbone, split.task.objective, len(split.train), split.full_sizes["train"])
            recipe = create_recipe(
                replace(variant, lr=learning_rate) if learning_rate else variant, *arguments, predicts_labels
            )
            experiment = Experiment(
                settings,
                pretrained,
                split,
                fingerprint,
                name,
                form,
                form,
                recipe,
                predicts_labels,
                initial_run=initial_run,
                stored_learning_rate=learning_rate,
            )
            candidates.append(experiment.with_calibration_rows())
        if initial_run:
            initial_run.check_compatible(name, method, candidates[0].recipe, pretrained)
        return candidates

    def select_experiment(self, candidates: list[Experiment]) -> Experiment:
        stored_indices = (index for index, candidate in enumerate(candidates) if self._find_records(candidate))
        if (index := self.distributed.broadcast(next(stored_indices, None))) is None:
            known, new = candidates[:2]
            index = 0 if known.recipe == new.recipe or self._predicts_labels(known) else 1
        experiment = candidates[index]
        if experiment.settings.repeated_run:
            settings = pin_recipe(experiment.settings, experiment.recipe)
            if settings != experiment.settings:
                experiment = replace(experiment, settings=settings).hold_out_rows(experiment.held_out_rows[:0])
                experiment = experiment.with_calibration_rows()
        accepted = (None, experiment.pretrained.tokenizer_fingerprint)
        has_other_tokenizer = any(
            record.tokenizer_fingerprint not in accepted for record in self._find_records(experiment)
        )
        return replace(experiment, hashes_tokenizer=self.distributed.broadcast(has_other_tokenizer))

    @cached_property
    def _has_uncalibrated_format(self) -> bool:
        return self.distributed.broadcast(self.stored_runs.has_format_below(CALIBRATED_FORMAT))

    def _get_splits(self, settings: Settings, data: TaskData) -> list[tuple[TaskData, str]]:
        """Return `data`, and the split of a file's stored runs, each with its fingerprint."""
        if (key := (create_data_key(settings), data.task.name)) not in self._splits:
            splits = [data]
            if settings.train_file and self.distributed.broadcast(self.stored_runs.has_split_version(1)):
                with suppress(UserError):  # then no stored run is of this file
                    splits += load_tasks(settings, split_version=1)
            self._splits[key] = [(split, compute_data_fingerprint(split)) for split in splits]
        return self._splits[key]

    def _find_stored_forms(
        self, settings: Settings, pretrained: PretrainedWeights, data: TaskData, method: Method
    ) -> Iterator[tuple[Method, float | None]]:
        """Yield the options and learning rate of runs that this command may have started under earlier defaults."""
        (name,) = settings.method
        if (key := (name, pretrained)) not in self._stored_methods:
            choices = self.distributed.broadcast(self.stored_runs.list_choices(name))
            self._stored_methods[key] = _deserialize_methods(type(method), choices, pretrained)
        if not self._stored_methods[key]:
            return  # the fingerprint reads the weights, which must follow the checks of the flags
        defaults_key = (pretrained.fingerprint, data.task.name, settings.recipe)
        # --init-from and --config run.json determine every option.
        fixed_names = set(vars(method)) if name in settings.base_options else vars(method).keys() & settings.options
        for stored in self._stored_methods[key].get(defaults_key, ()):
            compared_names = fixed_names | stored.given_names
            if all(getattr(stored.resolved, option) == getattr(method, option) for option in compared_names):
                yield stored.method, None if settings.lr or settings.repeated_run else stored.learning_rate

    def _find_records(self, experiment: Experiment) -> list[RunRecord]:
        if not self.stored_runs.records:
            return []
        records = (self.stored_runs.find_record(experiment.compute_run_id(seed)) for seed in experiment.settings.seeds)
        return [record for record in records if record]

    def _predicts_labels(self, experiment: Experiment) -> bool:
        if (key := (experiment.pretrained, experiment.task.name)) not in self._predicts_labels_by_task:
            result = self.distributed.is_main_process and predicts_label_words(experiment.pretrained, experiment.data)
            self._predicts_labels_by_task[key] = self.distributed.broadcast(result)
        return self._predicts_labels_by_task[key]


def _deserialize_methods(
    method_class: type[Method], choices: list[StoredChoices], pretrained: PretrainedWeights
) -> dict[DefaultsKey, list[StoredMethod]]:
    methods: dict[DefaultsKey, list[StoredMethod]] = {}
    for options, given_names, learning_rate, key in choices:
        with suppress(TypeError, UserError):  # another backbone's, or an earlier version's of a custom method
            method = method_class(**method_class.deserialize_options(options))
            resolved = method.resolve_options(pretrained.backbone)
            methods.setdefault(key, []).append(StoredMethod(method, resolved, set(given_names), learning_rate))
    return methods
