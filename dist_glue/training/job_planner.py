"""Resolves a job's variants to experiments and their execution plans. All are validated before a weight is read."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

from dist_glue.config.settings import OPTIMIZER_SETTINGS, Settings
from dist_glue.config.task_loading import create_data_key, load_tasks
from dist_glue.data.examples import TaskData
from dist_glue.distributed.context import DistributedContext
from dist_glue.methods.base import Method
from dist_glue.methods.resolution import check_option_names, create_method
from dist_glue.methods.side.base import merge_taps
from dist_glue.models.loading import PretrainedWeights
from dist_glue.runs.resident_memory import read_resident_bytes, read_resident_peak_bytes, reset_resident_peak
from dist_glue.runs.stored_runs import StoredRuns
from dist_glue.training.backbone_choice import choose_backbone
from dist_glue.training.execution_plan import ExecutionPlan, ExecutionPlanner
from dist_glue.training.experiment import Experiment
from dist_glue.training.experiment_planner import ExperimentPlanner
from dist_glue.training.warm_start import InitialRun
from dist_glue.utils.collections import group_by
from dist_glue.utils.console import Console


@dataclass(frozen=True)
class PlannedExperiment:
    experiment: Experiment
    plan: ExecutionPlan


def create_family_key(settings: Settings) -> Hashable:
    """A family's variants read the same batches, so those of a side method can share its features."""
    return settings.create_key(*OPTIMIZER_SETTINGS, "options")


class JobPlanner:
    def __init__(
        self, variants: list[Settings], distributed: DistributedContext, stored_runs: StoredRuns, console: Console
    ) -> None:
        """A collective. It reads the tasks, and chooses the backbone of a file."""
        self.distributed, self.stored_runs, self.console = distributed, stored_runs, console
        self._load_pretrained, self._load_initial_run = cache(PretrainedWeights), cache(InitialRun.load)
        self._execution_planner = ExecutionPlanner(distributed, variants[0].device_bytes)
        check_option_names(variants)
        reset_resident_peak()
        by_data = group_by(variants, create_data_key)
        self._tasks = {key: load_tasks(members[0]) for key, members in by_data.items()}
        self._model_choices: dict[Hashable, tuple[str, str | None]] = {}
        for key, members in group_by(filter(_lacks_model, variants), _create_choice_key).items():
            data, check_model = self._get_tasks(members[0])[0], partial(self._check_model, members)
            self._model_choices[key] = choose_backbone(members, data, distributed, stored_runs, console, check_model)
        # What reading a custom task's files and choosing its backbone took, beyond the rows that were kept.
        reads_files = any(variant.train_file for variant in variants)
        self.reading_bytes = read_resident_peak_bytes() - read_resident_bytes() if reads_files else 0
        self.variants = variants

    @property
    def data_bytes(self) -> int:
        return sum(data.count_bytes() for tasks in self._tasks.values() for data in tasks)

    def plan_experiments(self) -> list[PlannedExperiment]:
        """Return them task by task."""
        planner, pending = ExperimentPlanner(self.distributed, self.stored_runs), []
        for family in group_by(self.variants, create_family_key).values():
            first, model_choice = family[0], None
            if _lacks_model(first):
                model, model_choice = self._model_choices[_create_choice_key(first)]
                family = [replace(variant, model=model) for variant in family]
            initial_run = self._load_initial_run(first.init_from) if first.init_from else None
            pretrained, tasks = self._get_pretrained(family[0], initial_run), self._get_tasks(first)
            methods = [create_method(variant, pretrained.backbone) for variant in family]
            candidates = [
                [planner.create_candidates(variant, pretrained, data, method, initial_run) for data in tasks]
                for variant, method in zip(family, methods, strict=True)
            ]
            for by_task, (feature_method, plan) in zip(
                candidates, self._plan_family(family, methods, pretrained), strict=True
            ):
                fields = {"feature_method": feature_method, "model_choice": model_choice}
                pending += [(task_candidates, fields, plan) for task_candidates in by_task]
        planned = [
            PlannedExperiment(replace(planner.select_experiment(candidates), **fields), plan)  # type: ignore[arg-type]
            for candidates, fields, plan in pending
        ]
        groups = group_by(planned, lambda each: (each.experiment.pretrained, each.experiment.task.name))
        return [each for members in groups.values() for each in members]

    def _plan_family(
        self, family: list[Settings], methods: list[Method], pretrained: PretrainedWeights
    ) -> Iterable[tuple[Method, ExecutionPlan]]:
        """Yield for each variant the method whose taps are extracted, and its plan."""
        tasks, run_count = self._get_tasks(family[0]), sum(len(variant.seeds) for variant in family)
        for variant, method in zip(family, merge_taps(methods, pretrained.backbone), strict=True):
            yield method, self._execution_planner.create_plan(variant, pretrained, tasks, method, run_count)

    def _check_model(self, variants: list[Settings], pretrained: PretrainedWeights) -> None:
        for family in group_by((replace(each, model=pretrained.name) for each in variants), create_family_key).values():
            methods = [create_method(variant, pretrained.backbone) for variant in family]
            list(self._plan_family(family, methods, pretrained))

    def _get_tasks(self, settings: Settings) -> list[TaskData]:
        return self._tasks[create_data_key(settings)]

    def _get_pretrained(self, settings: Settings, initial_run: InitialRun | None) -> PretrainedWeights:
        methods = {variant.method[0] for variant in self.variants}  # they all use one revision of a model
        unfinished_revision = self.distributed.broadcast(self.stored_runs.find_unfinished_revision(settings, methods))
        revision = settings.revision or unfinished_revision
        if initial_run and settings.model == initial_run.record.model and not settings.revision:
            revision = initial_run.record.revision
        return self._load_pretrained(settings.model_name, revision)


def _lacks_model(settings: Settings) -> bool:
    return bool(settings.train_file and not settings.model)


def _create_choice_key(settings: Settings) -> Hashable:
    return create_data_key(settings), settings.recipe
