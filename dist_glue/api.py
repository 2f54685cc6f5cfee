"""Train, load and predict from Python."""

import json
import os
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from dist_glue.config.settings import Settings, parse_flags
from dist_glue.errors import UserError
from dist_glue.inference.options import InferenceOptions
from dist_glue.inference.saved_run import Prediction, SavedRun
from dist_glue.runs.records import RunRecord
from dist_glue.train import run

__all__ = ["Prediction", "SavedRun", "UserError", "load", "train"]


def train(**settings: Any) -> list[SavedRun]:
    """Train with the training flags as keywords, such as `train_file="reviews.csv"`, and return the finished runs.

    `train_file` and `eval_file` may be a pandas DataFrame or a datasets.Dataset. Under a launcher,
    rank 0 returns the runs, and the other ranks return an empty list.
    """
    environment = dict(os.environ)
    try:
        directories = run(replace(Settings.from_values(settings), command=_format_call(settings)))
    finally:  # DeepSpeed and the process group read variables that a later launcher must not inherit
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
    # The caller named each run's method, so a custom one may be imported.
    return [SavedRun(directory, method=RunRecord.load(directory).method) for directory in directories]


def _format_call(keywords: dict[str, Any]) -> str:
    """A table is named by its type, so that a run's record has none of its rows."""
    arguments = json.dumps(
        keywords, default=lambda value: os.fspath(value) if isinstance(value, PathLike) else f"<{type(value).__name__}>"
    )
    return f"dist_glue.api.train(**{json.loads(arguments)!r})"


def load(
    folder: str | PathLike[str],
    model: str | None = None,
    method: str | None = None,
    *,
    device_gb: float | None = None,
    stream_backbone: bool | None = None,
) -> SavedRun:
    """Open a finished run.

    `model` is the backbone's new location, if it has moved. `method` is the import path of the run's custom method.
    `device_gb` and `stream_backbone` are the flags of `predict`.
    """
    settings = Settings(**parse_flags({"device_gb": device_gb, "stream_backbone": stream_backbone}))
    return SavedRun(Path(folder), model, method, InferenceOptions.from_settings(settings))
