"""Weights & Biases and MLflow, through Accelerate's trackers. They get no text of the data."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dist_glue.config.settings import TRACKER_NAMES
from dist_glue.errors import UserError
from dist_glue.runs.labels import format_run_label
from dist_glue.runs.records import RunRecord
from dist_glue.utils.collections import group_by

DEFAULT_PROJECT = "dist-glue"
# By default W&B uploads the console, which has class names, and the command, the host and the working copy.
WANDB_PRIVACY_SETTINGS = {"console": "off", "disable_code": True, "disable_git": True, "x_disable_meta": True}


def check_trackers_installed(names: Sequence[str]) -> None:
    for name in names:
        if name in TRACKER_NAMES and find_spec(name) is None:
            raise UserError(f"--report-to {name} needs that extra. In the checkout, run: pip install '.[{name}]'")


class WandbSession:
    def __init__(self, name: str, parameters: dict[str, Any], directory: Path) -> None:
        from accelerate.tracking import WandBTracker

        self._tracker = WandBTracker(
            os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
            name=name,
            config=parameters,
            dir=os.environ.get("WANDB_DIR", directory),
            reinit="create_new",  # runs that share a pass over the backbone log at the same time
            settings=WANDB_PRIVACY_SETTINGS | {"silent": True},
        )
        self._tracker.start()

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._tracker.log(dict(scalars), step)

    def close(self, is_finished: bool) -> None:
        self._tracker.tracker.finish(exit_code=int(not is_finished))


class MlflowSession:
    def __init__(self, name: str, parameters: dict[str, Any], directory: Path) -> None:
        import mlflow
        from accelerate.tracking import MLflowTracker

        self._tracker = MLflowTracker(DEFAULT_PROJECT, run_name=name, nested_run=mlflow.active_run() is not None)
        self._tracker.start()
        try:
            self._tracker.store_init_configuration(parameters)
        finally:
            mlflow.end_run("RUNNING")  # MLflow has one active run, so each call names its own
        self._run_id = self._tracker.tracker.info.run_id

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._tracker.log(dict(scalars), step, run_id=self._run_id, synchronous=False)

    def close(self, is_finished: bool) -> None:
        import mlflow

        mlflow.flush_async_logging()
        mlflow.MlflowClient().set_terminated(self._run_id, "FINISHED" if is_finished else "KILLED")


class Trackers:
    """A tracker that fails is dropped with a warning, so that training continues."""

    def __init__(
        self,
        names: Sequence[str],
        record: RunRecord,
        directory: Path,
        warn: Callable[[str], None],
        use_state: Callable[[], AbstractContextManager],
    ) -> None:
        """`use_state` provides Accelerate's global state, which its trackers read."""
        self._warn, self._use_state = warn, use_state
        self._sessions: dict[str, WandbSession | MlflowSession] = {}
        run_name = f"{format_run_label(record)} {record.task} seed {record.seed}"
        for name, session_class in (("wandb", WandbSession), ("mlflow", MlflowSession)):
            if name in names:
                with self._handle_errors(name):
                    self._sessions[name] = session_class(run_name, _get_parameters(record), directory)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for name, session in list(self._sessions.items()):
            with self._handle_errors(name):
                session.log_scalars(scalars, step)

    def log_results(self, record: RunRecord, step: int) -> None:
        scalars = {f"final/{metric.split}/{metric.metric}": metric.value for metric in record.metrics}
        for rank, peaks in group_by(record.memory, lambda peak: peak.rank).items():
            scalars[f"memory/rank{rank}_peak_MiB"] = max(peak.peak_bytes for peak in peaks) / 2**20
        self.log_scalars(scalars | {"seconds": record.seconds, "trainable_params": record.trainable_params}, step)

    def close(self, is_finished: bool) -> None:
        while self._sessions:
            name, session = self._sessions.popitem()
            with self._handle_errors(name):
                session.close(is_finished)

    @contextmanager
    def _handle_errors(self, name: str) -> Iterator[None]:
        try:
            with self._use_state():
                yield
        except Exception as error:  # each library has its own errors, and those of its HTTP client
            self._sessions.pop(name, None)
            self._warn(f"--report-to {name} failed, and training continues without it: {' '.join(str(error).split())}")


def _get_parameters(record: RunRecord) -> dict[str, Any]:
    identity = {"run": record.run_id, "method": record.method, "task": record.task, "seed": record.seed}
    identity |= {"model": record.public_model_name, "recipe": record.recipe, "world_size": record.world_size}
    settings = {name: value for name, value in record.settings.items() if name != "options"}
    options = {f"set.{name}": value for name, value in record.config["set"].items()}
    return identity | settings | options | record.execution
