"""`steps.csv`, `evaluations.csv` and the TensorBoard events of a run.

All are rewritten from the checkpoint's history when a run resumes or ends, so no step is logged twice, and rows that
were lost to a full disk are restored. Events keep the wall time that the history stores.
"""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dist_glue.runs.curves import EVALUATION_COLUMNS, EVALUATIONS_FILE
from dist_glue.runs.hparams import MEBIBYTE, build_hparams_summary, get_hparams_metrics
from dist_glue.runs.records import STEP_COLUMNS, STEPS_FILE, Evaluation, RunRecord
from dist_glue.runs.trackers import Trackers
from dist_glue.utils.collections import group_by
from dist_glue.utils.spreadsheet import CsvWriter

EVENTS_PREFIX = "events.out.tfevents"
RANK_PEAK_TAG = "memory/peak_MiB_by_rank"
_EVENTS_FILE_NAME = re.compile(rf"{re.escape(EVENTS_PREFIX)}\.\d+\.\d{{6}}")

HistoryRow = Sequence[float]  # step, epoch, loss, lr, seconds, tokens, wall_time


class MetricsLogger:
    """Unless `strict`, an OSError disables logging and is not raised, so that training continues."""

    def __init__(
        self,
        directory: Path,
        task_name: str,
        history: Sequence[HistoryRow],
        evaluations: Sequence[Evaluation],
        strict: bool = False,
        trackers: Trackers | None = None,
    ) -> None:
        self._task_name, self._strict, self._trackers = task_name, strict, trackers
        self._failed, self._files = False, ExitStack()
        with self._handle_write_errors():
            for path in directory.iterdir():
                if _EVENTS_FILE_NAME.fullmatch(path.name):
                    path.unlink()
            self._csv_streams = {
                name: self._files.enter_context((directory / name).open("w", encoding="utf-8", newline=""))
                for name in (STEPS_FILE, EVALUATIONS_FILE)
            }
            # A new name, so that a running TensorBoard reads the file from its start.
            events_path = directory / f"{EVENTS_PREFIX}.{time.time():.6f}"
            self._events = RecordWriter(self._files.enter_context(events_path.open("wb")))
        self._write_row(STEPS_FILE, STEP_COLUMNS)
        self._write_row(EVALUATIONS_FILE, EVALUATION_COLUMNS)
        # TensorBoard takes the first event's time as the run's start.
        self._write_event(Event(wall_time=history[0][-1] if history else time.time(), file_version="brain.Event:2"))
        evaluations_by_step = group_by(evaluations, lambda evaluation: evaluation.step)
        for row in history:  # W&B accepts only ascending steps
            self.add_step(row)
            for evaluation in evaluations_by_step.pop(int(row[0]), ()):
                self.add_evaluation(evaluation)

    @classmethod
    def write_final(
        cls, directory: Path, history: Sequence[HistoryRow], evaluations: Sequence[Evaluation], record: RunRecord
    ) -> None:
        logger = cls(directory, record.task, history, evaluations, strict=True)
        logger._add_results(record, step=len(history))
        logger.close()

    def add_step(self, row: HistoryRow) -> None:
        step, epoch, loss, learning_rate, seconds, tokens, wall_time = row
        scalars = {"loss": loss, "lr": learning_rate, "tokens_per_second": tokens / seconds}
        self._write_curves("train", scalars, int(step), wall_time)
        self._write_row(STEPS_FILE, (int(step), int(epoch), loss, learning_rate, round(seconds, 5), int(tokens)))

    def add_evaluation(self, evaluation: Evaluation) -> None:
        scalars = {"score": evaluation.score} | ({} if evaluation.loss is None else {"loss": evaluation.loss})
        self._write_curves(evaluation.split, scalars, evaluation.step, evaluation.wall_time)
        self._write_row(EVALUATIONS_FILE, (evaluation.step, evaluation.split, evaluation.score, evaluation.loss))

    def close(self) -> None:
        with self._handle_write_errors():
            self._files.close()

    def _add_results(self, record: RunRecord, step: int) -> None:
        now = time.time()
        final_metrics = {f"{metric.split}/{metric.metric}": metric.value for metric in record.metrics}
        self._write_scalars(f"{self._task_name}_final/", final_metrics, step, now)
        # The rank is the step, so that one chart shows any number of ranks.
        for rank in sorted({peak.rank for peak in record.memory}):
            peak_bytes = max(peak.peak_bytes for peak in record.memory if peak.rank == rank)
            self._write_scalars("", {RANK_PEAK_TAG: peak_bytes / MEBIBYTE}, rank, now)
        self._write_event(Event(wall_time=now, summary=build_hparams_summary(record)))
        hparams_metrics = {tag: value for tag, value in get_hparams_metrics(record).items() if value is not None}
        self._write_scalars("", hparams_metrics, step, now)

    def _write_curves(self, group: str, scalars: Mapping[str, float], step: int, wall_time: float) -> None:
        self._write_scalars(f"{self._task_name}/{group}/", scalars, step, wall_time)
        if self._trackers:
            self._trackers.log_scalars({f"{group}/{name}": value for name, value in scalars.items()}, step)

    def _write_scalars(self, tag_prefix: str, scalars: Mapping[str, float], step: int, wall_time: float) -> None:
        values = [Summary.Value(tag=tag_prefix + name, simple_value=value) for name, value in scalars.items()]
        self._write_event(Event(wall_time=wall_time, step=step, summary=Summary(value=values)))

    def _write_event(self, event: Event) -> None:
        if not self._failed:
            with self._handle_write_errors():
                self._events.write(event.SerializeToString())
                self._events.flush()

    def _write_row(self, file_name: str, row: Sequence[object]) -> None:
        if not self._failed:
            with self._handle_write_errors():
                stream = self._csv_streams[file_name]
                CsvWriter(stream).write_rows([row])
                stream.flush()

    @contextmanager
    def _handle_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._failed = True
            with suppress(OSError):
                self._files.close()
            if self._strict:
                raise
