"""The tasks that a job's settings name."""

from collections.abc import Hashable
from dataclasses import replace

from dist_glue.config.recipes import get_max_length, get_reported_splits
from dist_glue.config.settings import FILE_FLAGS, Settings
from dist_glue.data.custom_rows import CustomFiles
from dist_glue.data.examples import TaskData
from dist_glue.data.split_v1 import load_custom_task_v1
from dist_glue.data.splits import load_custom_task, load_task

SPLIT_VERSION = 2


def create_data_key(settings: Settings) -> Hashable:
    """Equal for settings whose tasks have the same rows."""
    names = ("tasks", "data", "train_file", "eval_file", *FILE_FLAGS, "max_train_examples", "max_eval_examples")
    max_length = get_max_length(settings) if settings.train_file else None
    return (*(getattr(settings, name) for name in names), get_reported_splits(settings), max_length)


def load_tasks(settings: Settings, split_version: int = SPLIT_VERSION) -> list[TaskData]:
    """`split_version` selects the rule that splits a custom task. GLUE's splits have one version."""
    sampling = (get_reported_splits(settings), settings.max_train_examples, settings.max_eval_examples)
    if settings.train_file is None:
        return [load_task(name, settings.data, *sampling) for name in settings.tasks]
    columns = (settings.text_columns, settings.label_column, settings.label_kind)
    files = CustomFiles(
        settings.train_file, settings.eval_file, *columns, settings.read_options, settings.label_separator
    )
    if split_version == 1:
        return [load_custom_task_v1(files, *sampling)]
    return [replace(load_custom_task(files, *sampling, get_max_length(settings)), split_version=SPLIT_VERSION)]
