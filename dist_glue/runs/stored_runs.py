"""The existing runs in an output directory, and how a job's runs differ from them."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dist_glue.config.settings import DEFAULT_MODEL, Settings
from dist_glue.errors import UserError
from dist_glue.runs.records import CALIBRATED_FORMAT, METHOD_SOURCE_KEY, RunRecord, list_run_directories

# What a run's defaults were resolved for: the backbone's fingerprint, the task's name and the recipe's name.
DefaultsKey = tuple[str, str, str]
# A run's options, the names of those that its user set, its learning rate unless its user set it, and its key.
StoredChoices = tuple[dict[str, Any], list[str], float | None, DefaultsKey]


@dataclass(frozen=True)
class StoredRuns:
    records: dict[Path, RunRecord]

    @classmethod
    def load(cls, output_directory: Path) -> "StoredRuns":
        records = {}
        for directory in list_run_directories(output_directory):
            with suppress(UserError):  # reported if the job claims that run
                records[directory] = RunRecord.load(directory)
        return cls(records)

    def find_record(self, run_id: str) -> RunRecord | None:
        return self._records_by_id.get(run_id)

    @cached_property
    def _records_by_id(self) -> dict[str, RunRecord]:
        return {record.run_id: record for record in self.records.values()}

    def list_choices(self, method_name: str) -> list[StoredChoices]:
        """Return the method's distinct ones."""
        entries = (
            (
                record.settings.get("options", {}),
                list(record.overrides.get("options", ())),
                None if "lr" in record.overrides else record.settings["lr"],
                (record.backbone_fingerprint, record.task, record.recipe),
            )
            for record in self.records.values()
            if record.method == method_name
        )
        return list({repr(entry): entry for entry in entries}.values())

    def find_unfinished_revision(self, settings: Settings, methods: Collection[str]) -> str | None:
        """Return the hub commit that this job's unfinished runs started from. The hub may have a newer one."""
        for record in self.records.values():
            is_requested = record.method in methods and record.seed in settings.seeds
            has_same_data = record.split_version > 1 if settings.train_file else record.task in settings.tasks
            if record.model == settings.model_name and is_requested and has_same_data and not record.is_finished:
                return record.revision
        return None

    def find_model_choice(self, data_fingerprint: str, task_name: str) -> tuple[str, str | None] | None:
        """Return the model that an earlier job without --model used for this task, and the reason that it gave."""
        for record in self.records.values():
            # Those formats had one default, and may have another split of the same file.
            is_earlier_default = record.format < CALIBRATED_FORMAT and record.model == DEFAULT_MODEL
            has_same_rows = record.data_fingerprint == data_fingerprint
            if (record.model_choice and has_same_rows) or (is_earlier_default and record.task == task_name):
                return record.model, record.model_choice
        return None

    def has_split_version(self, split_version: int) -> bool:
        return any(record.split_version == split_version for record in self.records.values())

    def has_format_below(self, format_version: int) -> bool:
        return any(record.format < format_version for record in self.records.values())

    def describe_changes(self, record: RunRecord) -> list[str]:
        """Return messages that explain why `record` is a new run, although a stored run has the same flags."""
        messages = []
        for directory, stored in self.records.items():
            if stored.run_id == record.run_id or _get_requested_settings(stored) != _get_requested_settings(record):
                continue
            changes = []
            if stored.data_fingerprint != record.data_fingerprint:
                row_counts = f"{stored.train_examples:,} training rows then, and {record.train_examples:,} now"
                changes.append(f"the data changed ({row_counts})")
            if stored.backbone_fingerprint != record.backbone_fingerprint:
                changes.append("the model's files changed")
            elif stored.tokenizer_fingerprint not in (None, record.tokenizer_fingerprint):
                changes.append("the tokenizer changed")
            if stored.versions.get(METHOD_SOURCE_KEY) != record.versions.get(METHOD_SOURCE_KEY):
                changes.append("the method's source changed")
            if changes:
                messages.append(f"Starting a new run, as {' and '.join(changes)} since {directory}")
        return messages


def _get_requested_settings(record: RunRecord) -> tuple:
    overrides = {key: list(value) if isinstance(value, tuple) else value for key, value in record.overrides.items()}
    return record.model, record.method, record.task, record.seed, record.recipe, overrides
