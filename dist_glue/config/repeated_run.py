"""The settings that `--config run.json` takes from a stored run of any format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dist_glue.data.task_names import GLUE_TASK_NAMES, SAMPLE
from dist_glue.errors import UserError

RECORD_FILE = "run.json"
RECORD_FORMAT = 6
GLUE_DATA = "nyu-mll/glue"


@dataclass(frozen=True, eq=False)
class RepeatedRun:
    path: Path
    stored: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """`path` is a run's record or directory. Return None for any other file."""
        path = path / RECORD_FILE if path.is_dir() else path
        if path.suffix != ".json":
            return None
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UserError(f"--config {path}: {error}") from None
        if not (isinstance(stored, dict) and "run" in stored):
            return None
        if isinstance(stored.get("format"), int) and stored["format"] > RECORD_FORMAT:
            raise UserError(f"{path} has format {stored['format']}, from a newer dist_glue: upgrade to open it")
        return cls(path, stored)

    def get_flags(self) -> dict[str, Any]:
        """Return the flags that the run was given, and the choices that its device made."""
        try:
            return self._get_requested_flags() | self._get_execution_flags()
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"--config {self.path} is damaged: {error!r}") from None

    def find_missing_flag(self, given_names: set[str]) -> str | None:
        """Return a message if the run needs a flag that only the user can give."""
        stored, flags = self.stored, self._get_requested_flags()
        if ":" in stored["method"] and "method" not in given_names:
            return f"{stored['method']!r} is imported only if you name it. If you trust that code, give it as --method"
        if not {"tasks", "train_file"} & (flags.keys() | given_names):
            return "the record has no path of its rows. Give --train-file"
        if "init_from" in stored["overrides"] and "init_from" not in flags.keys() | given_names:
            return f"the record has no path of the run {stored['overrides']['init_from']}. Give --init-from"
        return None

    def _get_requested_flags(self) -> dict[str, Any]:
        stored, config = self.stored, self.stored.get("config", {})
        flags = {name: stored.get(name) for name in ("model", "revision", "run_name")}
        flags |= {"method": stored["method"], "seeds": stored["seed"], "recipe": stored["recipe"]}
        flags |= {"set" if name == "options" else name: value for name, value in stored["overrides"].items()}
        flags["init_from"] = config.get("init_from")
        if data_files := stored.get("data_files"):
            flags |= {f"{part}_file": path for part, path in data_files.items()}
        elif stored["task"] in (*GLUE_TASK_NAMES, SAMPLE):
            flags |= {"tasks": stored["task"], "data": GLUE_DATA}
        return {name: value for name, value in (flags | stored.get("data_flags", {})).items() if value is not None}

    def _get_execution_flags(self) -> dict[str, Any]:
        execution, config = self.stored.get("execution", {}), self.stored.get("config", {})
        flags = {name: execution.get(name) for name in ("max_tokens", "checkpointing", "stream_backbone")}
        flags |= {name: config.get(name) for name in ("device_gb", "ds_config")}
        flags |= {"zero": self.stored["zero_stage"], "shuffle_by_seed": config.get("shuffle_by_seed", False)}
        flags["cache_gb"] = 0 if execution.get("cache") == "off" else config.get("cache_gb")
        return {name: value for name, value in flags.items() if value is not None}
