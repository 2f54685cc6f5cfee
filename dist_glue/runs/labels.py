"""The settings by which runs are labelled, as text."""

import json
import math
import re
from pathlib import Path
from typing import Any

from dist_glue.config.parsers import format_value
from dist_glue.runs.records import RunRecord

OPTION_LABEL_PREFIX = "options."
# These appear in a table's title or in a cell's mark, not in a row's label.
UNLABELED_SETTINGS = ("seed", "model", "max_train_examples", "max_eval_examples", "splits")


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    pairs: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            pairs |= flatten_settings(value, f"{prefix}{name}.")
        elif name not in UNLABELED_SETTINGS:
            pairs[prefix + name] = json.dumps(value) if isinstance(value, bool | None) else format_value(value)
    return pairs


def get_resolved_settings(record: RunRecord) -> dict[str, str]:
    """Formats 1 to 4 have no `config`, and so no value for some defaults."""
    config = {"options" if name == "set" else name: value for name, value in record.config.items() if value is not None}
    if steps_per_epoch := record.settings.get("steps_per_epoch"):
        config |= {
            "max_steps": record.settings["steps"],
            "epochs": math.ceil(record.settings["steps"] / steps_per_epoch),
        }
    return {name: text for name, text in (flatten_settings(record.settings) | flatten_settings(config)).items() if text}


def get_overrides(record: RunRecord) -> dict[str, str]:
    """Return the settings that the user specified. An option has its resolved value, however it was spelled."""
    resolved, overrides = get_resolved_settings(record), flatten_settings(record.overrides)
    return {
        name: resolved.get(name, text) if name.startswith(OPTION_LABEL_PREFIX) else text
        for name, text in overrides.items()
    }


def format_run_label(record: RunRecord) -> str:
    """The run's name or its method, with the settings that its job swept. It has no local path."""
    resolved, names = (
        get_resolved_settings(record),
        (name.replace("set.", OPTION_LABEL_PREFIX) for name in record.swept_names),
    )
    resolved["model"] = record.model
    resolved = {name: Path(text).name if text.startswith("/") else text for name, text in resolved.items()}
    values = ", ".join(
        f"{name.removeprefix(OPTION_LABEL_PREFIX)}={resolved[name]}" for name in names if name in resolved
    )
    return (record.run_name or record.method) + f" ({values})" * bool(values)


def create_sort_key(text: str) -> tuple:
    """Order numbers, and lists of them, by value."""
    parts = re.split("[,/]", text)
    if all(re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", part) for part in parts):
        return 0, tuple(map(float, parts)), ""
    return 1, (), text
