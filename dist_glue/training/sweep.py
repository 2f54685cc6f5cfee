"""A sweep: the grid of tasks, methods, settings and seeds that one command requests."""

import gc
import socket
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from dist_glue.config.settings import Settings
from dist_glue.data.encoding import TokenizedDataset, describe_unreadable
from dist_glue.distributed.context import DistributedContext, initialize_distributed
from dist_glue.distributed.signals import StopRequested, defer_signals
from dist_glue.distributed.watchdog import watch_ranks
from dist_glue.distributed.zero import ZeroStrategy
from dist_glue.errors import DivergenceError, UserError
from dist_glue.models.int8_format import has_int8_kernels
from dist_glue.runs.execution import get_execution_settings
from dist_glue.runs.memory import MemoryMeter
from dist_glue.runs.prediction_files import update_row_indices
from dist_glue.runs.records import RunRecord
from dist_glue.runs.resident_memory import resident_baseline
from dist_glue.runs.stored_runs import StoredRuns
from dist_glue.runs.summaries import SummaryWriter, check_summaries_replaceable
from dist_glue.runtime import hardware
from dist_glue.runtime.device_memory import limit_allocator
from dist_glue.training.context import TrainingContext
from dist_glue.training.execution_plan import ExecutionPlan
from dist_glue.training.experiment import Experiment
from dist_glue.training.feature_preparation import CorruptCacheError
from dist_glue.training.job_messages import (
    describe_grid,
    describe_inputs,
    describe_plans,
    describe_repetition,
    describe_results,
)
from dist_glue.training.job_planner import JobPlanner
from dist_glue.training.precision_choice import PrecisionChooser
from dist_glue.training.procedure import train_and_evaluate
from dist_glue.training.run import ClaimResult, Run, find_run_directories
from dist_glue.training.run_groups import assign_row_order, caches_all_features, create_group_key
from dist_glue.utils.collections import group_by
from dist_glue.utils.console import Console

LOCK_TIMEOUT_SECONDS = 15  # longer than the ranks of a killed launcher live


def run_sweep(variants: list[Settings]) -> list[Path]:
    """On rank 0, return the directories of the sweep's finished runs."""
    distributed = initialize_distributed(variants[0].timeout)
    with watch_ranks(distributed, variants[0].timeout):
        return Sweep(variants, distributed).run()


class Sweep:
    def __init__(self, variants: list[Settings], distributed: DistributedContext) -> None:
        """Read and validate every input, before any weights are loaded."""
        self.settings, self.distributed = variants[0], distributed  # for the settings of the whole job
        self.console = Console(is_enabled=distributed.is_main_process)
        caches = distributed.all_gather((socket.gethostname(), str(self.settings.cache_directory.resolve())))
        self.cache_groups = tuple(map(caches.index, caches))
        self.stored_runs = StoredRuns.load(self.settings.output) if distributed.is_main_process else StoredRuns({})
        self._check_device(variants)
        planner = JobPlanner(variants, distributed, self.stored_runs, self.console)
        self.planned, self.reading_bytes = planner.plan_experiments(), planner.reading_bytes
        resident_baseline.initialize(planner.data_bytes)
        self.runs, self.groups = self._create_runs()
        self.precision_chooser = PrecisionChooser(distributed, self.console)
        self.summary_writer = SummaryWriter(self.settings.output)
        self._datasets: dict[Hashable, tuple[TokenizedDataset, TokenizedDataset]] = {}
        self._divergences: list[DivergenceError] = []

    def run(self) -> list[Path]:
        settings, is_main = self.settings, self.distributed.is_main_process
        experiments = [each.experiment for each in self.planned]
        for message in (
            *describe_inputs(experiments, self.stored_runs),
            *describe_plans(self.planned, self.distributed),
            *describe_grid(self.runs),
        ):
            self.console.log_info(message)
        for warning in dict.fromkeys(each.plan.warning for each in self.planned if each.plan.warning):
            self.console.log_warning(warning)
        if is_main:
            settings.output.mkdir(parents=True, exist_ok=True)
            check_summaries_replaceable(settings.output, {run.record.run_id for run in self.runs})
        gc.freeze()  # collections between runs then skip the libraries' million objects
        try:
            with defer_signals():
                self._run_grid()
        except StopRequested:
            self.console.log_info("Stopped. The same command resumes.")
            raise
        finally:
            gc.unfreeze()
            if is_main and any(settings.output.glob("*/")):
                self.summary_writer.write()
        for message in describe_results(settings, experiments, [run.record for run in self.runs]):
            self.console.log_info(message)
        if self._divergences:
            raise UserError(
                f"{len(self._divergences)} of {len(self.runs)} runs diverged. First, {self._divergences[0]}"
            )
        return [run.directory for run in self.runs if run.record.is_finished]

    def _check_device(self, variants: list[Settings]) -> None:
        """Planning hashes the model's files, which may first need a download, so these are checked before it."""
        distributed = self.distributed
        for precision in dict.fromkeys(variant.precision for variant in variants):
            hardware.resolve_compute_dtype(precision, distributed.device)  # rejects an unsupported precision
            if precision == "int8" and not has_int8_kernels(distributed.device):
                raise UserError("--precision int8 trains only on an x86 CPU with AVX2. Use auto, fp32 or bf16")
        for config in {repr(each.deepspeed_config): each.deepspeed_config for each in variants}.values():
            if config is not None:
                ZeroStrategy(distributed, config)  # rejects a configuration that DeepSpeed can't parse
        if distributed.is_main_process and self.settings.output.is_file():
            raise UserError(f"--output {self.settings.output} is a file. Name a directory")

    def _create_runs(self) -> tuple[list[Run], list[tuple[ExecutionPlan, list[Run]]]]:
        """Return the distinct runs, and the same in groups that can train together."""
        records = [
            (each, each.experiment.create_record(seed))
            for each in self.planned
            for seed in each.experiment.settings.seeds
        ]
        identities = self.distributed.all_gather(
            [(record.run_id, record.tokenizer_fingerprint) for _, record in records]
        )
        if mismatched := [rank for rank, identity in enumerate(identities) if identity != identities[0]]:
            raise UserError(f"rank {mismatched[0]} has other flags, model files or data than rank 0")
        # A swept setting that a method lacks gives it the same run several times.
        records = [copies[0] for copies in group_by(records, lambda pair: pair[1].run_id).values()]
        directories = find_run_directories(self.settings.output, [record for _, record in records])
        runs = []
        for (each, record), directory in zip(records, directories, strict=True):
            each.plan.add_to_record(record, each.experiment)
            runs.append((each.plan, Run(each.experiment, record, directory, self.distributed, self.console)))
        groups = group_by(runs, lambda pair: create_group_key(pair[1].experiment, pair[0])).values()
        return [run for _, run in runs], [(group[0][0], [run for _, run in group]) for group in groups]

    def _run_grid(self) -> None:
        """Runs that another job has locked are retried after the others, until LOCK_TIMEOUT_SECONDS."""
        groups = self.groups
        for attempt in range(1 + LOCK_TIMEOUT_SECONDS):
            if attempt and groups:
                time.sleep(1)
            groups = [(plan, locked) for plan, runs in groups if (locked := self._run_group(plan, runs))]
        for run in (run for _, runs in groups for run in runs):
            self.console.log_info(f"Left to the job that is running it: {run.directory}")

    def _run_group(self, plan: ExecutionPlan, runs: list[Run]) -> list[Run]:
        """Return the runs that another job has locked."""
        pending, corruption_count = deque(runs), 0
        locked: list[Run] = []
        while pending:
            acquired: list[Run] = []
            try:
                self._claim_runs(plan, pending, acquired, locked)
                for members in group_by(acquired, Run.get_resume_state).values():
                    self._train_runs(plan, members)
            except CorruptCacheError:
                # The corrupt files are deleted. A second failure means that the disk is unreliable.
                corruption_count += 1
                for run in runs if corruption_count > 1 else ():
                    run.experiment = replace(run.experiment, settings=replace(run.experiment.settings, cache_gb=0))
                outcome = "are recomputed" if corruption_count == 1 else "are no longer cached"
                self.console.log_warning(
                    f"features in {self.settings.cache_directory} failed their checksums, and {outcome}"
                )
                pending.extendleft(reversed(self._list_unfinished(acquired)))
            except DivergenceError as error:
                if not (
                    diverged := [
                        run for run in acquired if run.record.run_id == error.run_id and run.record.swept_names
                    ]
                ):
                    raise
                self._divergences.append(error)
                self.console.log_warning(f"{error}. The sweep continues without that run")
                pending.extendleft(run for run in reversed(self._list_unfinished(acquired)) if run is not diverged[0])
            finally:
                for run in acquired:
                    run.release()
        return locked

    def _claim_runs(self, plan: ExecutionPlan, pending: deque[Run], acquired: list[Run], locked: list[Run]) -> None:
        """Move runs from `pending`, until `acquired` has as many as train together."""
        while pending:
            run = pending.popleft()
            requested_record, result = run.record, run.claim()
            if result == ClaimResult.FINISHED:
                self._skip_finished_run(run, requested_record)
            elif result == ClaimResult.LOCKED:
                locked.append(run)
            else:
                acquired.append(run)
                experiment, group_count = run.experiment, len(set(self.cache_groups))
                is_cached = caches_all_features(
                    experiment, plan, self._get_datasets(experiment), self.distributed, group_count
                )
                assign_row_order(run, is_cached)
                # Runs that read a cache gain nothing from training together, and alone each has its own peak and time.
                if (
                    is_cached
                    or not experiment.seeds_share_backbone
                    or len(acquired) == experiment.settings.seeds_together
                ):
                    return

    def _list_unfinished(self, runs: list[Run]) -> list[Run]:
        return [run for run in runs if not self.distributed.broadcast(run.record.is_finished)]

    def _skip_finished_run(self, run: Run, requested_record: RunRecord) -> None:
        log_info, data = self.console.log_info, run.experiment.data
        log_info(f"Already finished: {run.directory}")
        stored, requested = get_execution_settings(run.record), get_execution_settings(requested_record)
        if differences := [f"{key}={value}" for key, value in stored.items() if requested.get(key) != value]:
            log_info(f"Its memory was measured with {', '.join(differences)}. To measure again, use a new --output")
        if requested_record.run_name not in (None, run.record.run_name):
            run.record.run_name = requested_record.run_name
            run.save_record()
        run.record.swept_names = requested_record.swept_names  # for this job's summary
        if self.distributed.is_main_process and run.experiment.settings.train_file:
            indices = {split: data.eval_examples.source_indices[rows].tolist() for split, rows in data.splits.items()}
            if sum(update_row_indices(run.directory, split, indices[split]) for split in indices):
                log_info("The file's rows have moved, so the `row` column of its predictions was updated")

    def _train_runs(self, plan: ExecutionPlan, runs: list[Run]) -> None:
        distributed, experiment = self.distributed, runs[0].experiment
        datasets = self._get_datasets(experiment)
        data_bytes = experiment.data.count_bytes() + sum(dataset.input_ids.nbytes for dataset in datasets)
        uses_deepspeed = experiment.recipe.step_count > 0 or plan.zero.stage == 3
        with (
            limit_allocator(distributed.device, plan.memory.allocator_limit_bytes),
            resident_baseline.measure_inherited_bytes(data_bytes, uses_deepspeed) as inherited_bytes,
        ):
            meter = MemoryMeter(distributed.device, distributed.rank, inherited_bytes)
            if distributed.device.type == "cpu":
                meter.include_peak("load", meter.read_current_bytes() + self.reading_bytes)
            compute_dtype, uses_int8 = self.precision_chooser.resolve_precision(runs, plan.compute_dtype)
            for run in runs:
                run.record.truncated_examples = sum(dataset.truncated_row_count for dataset in datasets)
                self._announce_run(run, len(runs))
            context = TrainingContext(
                experiment,
                distributed,
                plan.zero,
                self.console,
                meter,
                self.cache_groups,
                *datasets,
                experiment.encode_class_names(),
                compute_dtype,
                plan.memory,
                plan.uses_graphs,
                uses_int8,
            )
            context.raise_if_stop_requested()
            probabilities = train_and_evaluate(context, runs)
            for run, run_probabilities in zip(runs, probabilities, strict=True):
                run.record.hardware["device_cache_bytes"] = str(meter.max_cache_bytes)
                run.finish(run_probabilities)
            if distributed.is_main_process:
                self.summary_writer.write_if_due()
            gc.collect()

    def _announce_run(self, run: Run, group_size: int) -> None:
        run.record.hardware["seeds_together"] = str(group_size)
        run.save_record()
        step = run.state.step
        for message in (
            [f"Resuming at step {step}: {run.directory}"] if step else self.stored_runs.describe_changes(run.record)
        ):
            self.console.log_info(message)
        if warning := describe_repetition(run):
            self.console.log_warning(warning)

    def _get_datasets(self, experiment: Experiment) -> tuple[TokenizedDataset, TokenizedDataset]:
        """Return the training and held-out rows. Only the current task's are kept, for all of its methods."""
        data, name, recipe = experiment.data, experiment.task.name, experiment.recipe
        key = (experiment.pretrained, experiment.data_fingerprint, recipe.max_length, recipe.truncation)
        if key not in self._datasets:
            datasets = (experiment.encode_examples(data.train), experiment.encode_examples(data.eval_examples))
            self._datasets = {key: datasets}
            truncated_count = sum(dataset.truncated_row_count for dataset in datasets)
            self.console.log_info(
                f"{name}: {len(data.train):,} training rows, {len(data.eval_examples):,} held out, "
                f"{truncated_count:,} truncated to {recipe.max_length} tokens"
            )
            if message := describe_unreadable(name, datasets):
                self.console.log_warning(message)
        return self._datasets[key]
