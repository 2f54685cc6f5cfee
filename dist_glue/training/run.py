"""One run and its directory. Every rank holds a `Run`, and only rank 0's accesses the disk."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum, auto
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from dist_glue.distributed.accelerator import use_process_state
from dist_glue.distributed.context import DistributedContext
from dist_glue.errors import CorruptFileError, UserError
from dist_glue.runs.checkpoints import (
    TrainerState,
    load_checkpoint,
    load_tensors,
    remove_checkpoints,
    save_checkpoint,
    save_tensors,
)
from dist_glue.runs.execution import get_execution_settings
from dist_glue.runs.labels import format_run_label
from dist_glue.runs.memory import merge_peaks
from dist_glue.runs.metrics_logger import MetricsLogger
from dist_glue.runs.prediction_files import write_predictions
from dist_glue.runs.records import (
    BACKBONE_PRECISION_KEY,
    COMPUTE_DTYPE_KEY,
    RECORD_FILE,
    WEIGHTS_FILE,
    Evaluation,
    MemoryPeak,
    Metric,
    RunRecord,
)
from dist_glue.runs.trackers import Trackers
from dist_glue.training.experiment import Experiment
from dist_glue.utils.console import Console

MAX_NAME_LENGTH = 100


class ClaimResult(StrEnum):
    ACQUIRED = auto()
    LOCKED = auto()  # by another job
    FINISHED = auto()


def find_run_directories(output_directory: Path, records: list[RunRecord]) -> list[Path]:
    """An existing directory is found by the run's id, as the model may have had another name when it was created."""
    existing = {path.name.rpartition("_")[2]: path for path in output_directory.glob("*_*")}

    def format_name(record: RunRecord) -> str:
        name = re.sub(r"[^\w.-]+", "-", f"{Path(record.model).name}_{record.method}_{record.task}").lstrip(".")
        return f"{name[:MAX_NAME_LENGTH]}_seed{record.seed}_{record.run_id}"

    return [existing.get(record.run_id) or output_directory / format_name(record) for record in records]


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Run:
    experiment: Experiment
    record: RunRecord
    directory: Path
    distributed: DistributedContext
    console: Console
    state: TrainerState = field(default_factory=TrainerState)
    _lock: FileLock | None = None
    _logger: MetricsLogger | None = None
    _trackers: Trackers | None = None

    @property
    def seed(self) -> int:
        return self.record.seed

    @property
    def shuffle_seed(self) -> int:
        return self.seed if self.record.config["shuffle_by_seed"] else 0

    @property
    def description(self) -> str:
        return f"{format_run_label(self.record)} {self.record.task}"

    def get_resume_state(self) -> Hashable:
        """Runs can train together only if it is equal."""
        return self.state.step, self.record.hardware[COMPUTE_DTYPE_KEY], self.record.uses_int8, self.shuffle_seed

    @property
    def final_weights(self) -> dict[str, Tensor]:
        return self.state.best_weights or self.state.weights | self.state.mean_weights

    def claim(self) -> ClaimResult:
        """Lock the run and load its state. A collective."""
        broadcast = self.distributed.broadcast
        result = ClaimResult(broadcast(self._acquire().value if self.distributed.is_main_process else ""))
        if result == ClaimResult.ACQUIRED:
            state, record = self.state, self.record
            shared = (state.step, state.last_requantization_step, record.hardware, record.config["shuffle_by_seed"])
            state.step, state.last_requantization_step, record.hardware, record.config["shuffle_by_seed"] = broadcast(
                shared
            )
        return result

    def release(self) -> None:
        self.state = TrainerState()
        if self._logger:
            self._logger.close()
            self._logger = None
        if self._trackers:
            self._trackers.close(self.record.is_finished)
            self._trackers = None
        if self._lock:
            self._lock.release()

    def open_logger(self) -> None:
        if self.distributed.is_main_process and self._logger is None:
            state, trackers = self.state, self._open_trackers()
            self._logger = MetricsLogger(
                self.directory, self.record.task, state.history, state.evaluations, trackers=trackers
            )

    def _open_trackers(self) -> Trackers:
        if self._trackers is None:
            names, use_state = (
                self.experiment.settings.report_to,
                partial(use_process_state, self.distributed.process_state),
            )
            self._trackers = Trackers(names, self.record, self.directory, self.console.log_warning, use_state)
        return self._trackers

    def log_step(self, row: tuple[float, ...]) -> None:
        if self._logger:
            self.state.history.append(row)
            self._logger.add_step(row)

    def log_evaluation(self, evaluation: Evaluation) -> None:
        if self._logger:
            self.state.evaluations.append(evaluation)
            self._logger.add_evaluation(evaluation)

    def add_usage(self, seconds: float, peaks: list[MemoryPeak]) -> None:
        self.state.memory = merge_peaks([*self.state.memory, *peaks])
        self.state.seconds += seconds

    def save_record(self) -> None:
        if self.distributed.is_main_process:
            self.record.save(self.directory)

    def save_checkpoint(self) -> None:
        if self.distributed.is_main_process:
            try:
                save_checkpoint(self.directory, self.state)
            except OSError as error:
                self.console.log_warning(f"no checkpoint at step {self.state.step}, but training continues: {error}")

    def finish(self, probabilities: np.ndarray) -> None:
        """The record is saved last, so a run counts as finished only once all its files are complete."""
        if not self.distributed.is_main_process:
            return
        record, state, experiment = self.record, self.state, self.experiment
        record.seconds, record.memory, record.best_epoch = state.seconds, state.memory, state.best_epoch
        for split, rows in experiment.data.splits.items():
            self._score_split(experiment, split, probabilities[rows])
        save_tensors(self.directory / WEIGHTS_FILE, self.final_weights)
        if self._logger:
            self._logger.close()
        MetricsLogger.write_final(self.directory, state.history, state.evaluations, record)
        record.status, record.finished_at = "finished", _format_current_time()
        record.save(self.directory)
        remove_checkpoints(self.directory)
        self._open_trackers().log_results(record, len(state.history))

    def _score_split(self, experiment: Experiment, split: str, probabilities: np.ndarray) -> None:
        objective, data = experiment.task.objective.with_calibration(self.record.calibration), experiment.data
        rows, probabilities = data.splits[split], objective.calibrate(probabilities)
        labels, predictions = data.eval_examples.labels[rows], objective.decode_predictions(probabilities)
        values = objective.compute_metrics(labels, predictions)
        if (
            self.record.calibration
            and (error := objective.compute_calibration_error(labels, probabilities)) is not None
        ):
            values["calibration_error"] = error
        for name, value in values.items():
            self.record.metrics.append(Metric(split, name, value, len(rows), data.full_sizes[split]))
        if confusion_matrix := objective.compute_confusion_matrix(labels, predictions):
            self.record.confusion[split] = confusion_matrix
        columns = {
            "row": data.eval_examples.source_indices[rows].tolist(),
            "label": objective.format_labels(labels),
            **objective.create_prediction_columns(probabilities),
        }
        write_predictions(self.directory, split, columns)
        if (only_class := objective.find_collapsed_class(columns["prediction"])) and len(set(columns["label"])) > 1:
            label = format_run_label(self.record)
            self.console.log_warning(
                f"{label} predicts {only_class!r} for every row of {experiment.task.name}'s {split}"
            )

    def _acquire(self) -> ClaimResult:
        if self._load_finished_record():
            return ClaimResult.FINISHED
        self.directory.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.directory / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return ClaimResult.LOCKED
        if self._load_finished_record(logs_damage=True):  # another job finished it before the lock was acquired
            self._lock.release()
            return ClaimResult.FINISHED
        self.state = load_checkpoint(self.directory, self.console.log_warning)
        self.record.started_at = _format_current_time()
        if self.state.step:
            self._apply_stored_record()
        self.record.save(self.directory)
        return ClaimResult.ACQUIRED

    def _apply_stored_record(self) -> None:
        """A resumed run keeps its precision, row order and calibration, and peaks whose settings are equal."""
        try:
            stored = RunRecord.load(self.directory)
        except UserError:  # the checkpoint alone is enough to resume
            self.state.memory = []
            return
        self.record.hardware[COMPUTE_DTYPE_KEY] = stored.hardware[COMPUTE_DTYPE_KEY]
        if stored.uses_int8:
            self.record.hardware[BACKBONE_PRECISION_KEY] = "int8"
        self.record.config["shuffle_by_seed"] = stored.config.get("shuffle_by_seed", False)
        self.record.started_at, self.record.run_name = stored.started_at, self.record.run_name or stored.run_name
        self.record.calibration, self.record.calibration_examples = stored.calibration, stored.calibration_examples
        if get_execution_settings(stored) != get_execution_settings(self.record):
            self.state.memory = []

    def _load_finished_record(self, logs_damage: bool = False) -> bool:
        """Return whether the run is finished. A run whose record or weights are missing or damaged trains again."""
        try:
            stored = RunRecord.load(self.directory) if (self.directory / RECORD_FILE).exists() else None
            if stored and stored.is_finished:
                load_tensors(self.directory / WEIGHTS_FILE)
                self.record = stored
                remove_checkpoints(self.directory)  # its job may have been killed before it removed them
        except (CorruptFileError, FileNotFoundError) as error:
            if logs_damage:
                self.console.log_warning(f"{error}. The run trains again")
        return self.record.is_finished


class FoldRun(Run):
    """A copy of a run that trains without a calibration fold. It writes nothing."""

    def open_logger(self) -> None:
        pass

    def save_checkpoint(self) -> None:
        pass
