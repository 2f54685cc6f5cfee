"""Merges the DeepSpeed file with Accelerate's settings, and checks the result against the flags."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_glue.config.recipes import DEFAULT_BATCH_SIZE, OPTIONAL_KEYS, Recipe
from dist_glue.config.settings import Settings, format_flag_name, parse_flags
from dist_glue.distributed.accelerate_settings import AccelerateSettings
from dist_glue.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the directory inside the package; a checkout has it next to the package.
CONFIG_DIRECTORY = next(
    directory for root in (_PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.parent) if (directory := root / "ds_configs").is_dir()
)
# For each offloadable component, its section of `zero_optimization` and the lowest stage that offloads it.
_OFFLOAD_SECTIONS = {"optimizer": ("offload_optimizer", 1), "parameters": ("offload_param", 3)}
# DeepSpeed features that the networks don't support, and that exchange pickles between ranks.
_UNSUPPORTED_SECTIONS = ("tensor_parallel", "sequence_parallel_size", "reflow")
_SETTING_BY_PARAMETER = {
    "lr": "lr",
    "warmup_max_lr": "lr",
    "weight_decay": "weight_decay",
    "warmup_num_steps": "warmup_steps",
}
_SCHEDULER_BY_TYPE = {"WarmupDecayLR": "linear", "WarmupCosineLR": "cosine", "WarmupLR": "constant_with_warmup"}


def apply_ds_config(settings: Settings, accelerate_settings: AccelerateSettings) -> Settings:
    """Return `settings` with their `deepspeed_config`, and with the values of the file and of Accelerate."""
    if (max_norm := accelerate_settings.gradient_clipping) is not None:
        settings = _apply_value(settings, "max_grad_norm", max_norm, "accelerate's gradient_clipping")
    stage = accelerate_settings.zero_stage if settings.zero is None else settings.zero
    if stage is None and (accelerate_settings.offload_optimizer_device or accelerate_settings.offload_param_device):
        stage = 3
    if file_name := settings.ds_config or accelerate_settings.deepspeed_config_file:
        source = f"the DeepSpeed file {file_name}"
    elif stage is None:
        return settings
    else:
        source = "accelerate's configuration"
    try:
        config = _read_file(file_name) if file_name else {}
        zero = config.setdefault("zero_optimization", {})
        if zero.get("stage", "auto") == "auto":
            stage = stage or 0
            defaults = load_stage_config(stage)["zero_optimization"] if stage in range(4) else {}
            config["zero_optimization"] = defaults | zero | {"stage": stage}
        _merge_offload_devices(config["zero_optimization"], accelerate_settings)
        for name, key, value in _list_training_values(config):
            settings = _apply_value(settings, name, value, f"{key} in {source}")
        conflict = next(_find_conflicts(config, settings, accelerate_settings), None)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(f"can't read {source}: {error}") from None
    if conflict:
        raise UserError(f"{source} {conflict}")
    config = _remove_unset_values(
        {key: value for key, value in config.items() if key not in ("optimizer", "scheduler")}
    )
    if isinstance(batch_size := config.get("train_batch_size"), int):
        settings = replace(settings, batch_size=batch_size)  # the recipe would otherwise scale it by the rows
    return replace(settings, deepspeed_config=config)


def _list_training_values(config: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield each setting that the file has a key for, that key, and its value."""
    yield "max_grad_norm", "gradient_clipping", config.get("gradient_clipping")
    for section in ("optimizer", "scheduler"):
        for key, value in config.get(section, {}).get("params", {}).items():
            if key in _SETTING_BY_PARAMETER:
                yield _SETTING_BY_PARAMETER[key], f"the {section}'s {key}", value
    if "scheduler" in config:
        scheduler_type = str(config["scheduler"].get("type")).lower()
        schedulers = {name.lower(): scheduler for name, scheduler in _SCHEDULER_BY_TYPE.items()}
        yield "lr_scheduler", "the scheduler", schedulers.get(scheduler_type)


def _apply_value(settings: Settings, name: str, value: Any, origin: str) -> Settings:
    if value in (None, "auto"):
        return settings
    try:
        value = parse_flags({name: value})[name]
    except UserError as error:
        raise UserError(f"{origin} is not a valid {error}") from None
    if (flag_value := getattr(settings, name)) not in (None, value):
        raise UserError(f'{origin} is {value}, but {format_flag_name(name)} is {flag_value}. Remove one, or use "auto"')
    # A file that spells out a default overrides nothing.
    is_default = flag_value is None and name in OPTIONAL_KEYS and value == getattr(Recipe, name)
    return settings if is_default else replace(settings, **{name: value})


def load_stage_config(stage: int) -> dict[str, Any]:
    return _read_file(CONFIG_DIRECTORY / f"zero{stage}.json")


def get_offloaded(config: dict[str, Any]) -> tuple[str, ...]:
    """Return which of "optimizer" and "parameters" `config` keeps in host memory."""
    zero = config["zero_optimization"]
    return tuple(name for name, (key, _) in _OFFLOAD_SECTIONS.items() if _get_offload_device(zero, key) == "cpu")


def _read_file(name: str | Path) -> dict[str, Any]:
    """`name` is a path, or the name of a file in `CONFIG_DIRECTORY`."""
    packaged_path = CONFIG_DIRECTORY / f"{str(name).removesuffix('.json').removeprefix('ds_configs/')}.json"
    path = packaged_path if not Path(name).exists() and packaged_path.exists() else Path(name)
    return json.loads(path.read_text(encoding="utf-8-sig"))


def _get_offload_device(zero: dict[str, Any], key: str) -> str:
    device = (zero.get(key) or {}).get("device")
    return "none" if device in (None, "auto") else device


def _merge_offload_devices(zero: dict[str, Any], accelerate_settings: AccelerateSettings) -> None:
    for key, _ in _OFFLOAD_SECTIONS.values():
        if device := getattr(accelerate_settings, f"{key}_device"):
            zero[key] = {"pin_memory": True} | (zero.get(key) or {}) | {"device": device}


def _remove_unset_values(section: dict[str, Any]) -> dict[str, Any]:
    """`ZeroStrategy.create_config` or DeepSpeed's default then supplies each value that was "auto" or null."""
    return {
        key: _remove_unset_values(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value not in ("auto", None)
    }


def _find_conflicts(
    config: dict[str, Any], settings: Settings, accelerate_settings: AccelerateSettings
) -> Iterator[str]:
    def differs_from(key: str, *allowed_values: object) -> bool:
        return config.get(key, "auto") not in ("auto", *allowed_values)

    def is_enabled(key: str) -> bool:
        return config.get(key, {}).get("enabled", False) not in (False, "auto")

    zero = config["zero_optimization"]
    if (stage := zero["stage"]) not in (0, 1, 2, 3):
        yield f"has the stage {stage!r}, not one of 0 to 3"
    if settings.zero not in (None, stage):
        yield f"is for stage {stage}, but --zero is {settings.zero}"
    if settings.zero is None and settings.ds_config is None and accelerate_settings.zero_stage not in (None, stage):
        yield f"is for stage {stage}, but accelerate's zero_stage is {accelerate_settings.zero_stage}"
    for key, min_stage in _OFFLOAD_SECTIONS.values():
        device = _get_offload_device(zero, key)
        if device not in ("none", "cpu"):
            yield f"sets the {key} device to {device}, which is not supported. Use cpu or none"
        if device == "cpu" and stage < min_stage:
            yield f"sets {key}_device to cpu, which needs at least stage {min_stage}, but the stage is {stage}"
    if is_enabled("fp16"):
        yield "enables fp16, which T5's activations overflow. Remove it"
    for key in filter(is_enabled, ("bf16", "torch_autocast", "amp")):
        yield f"enables {key}. Remove it, and use --precision"
    if differs_from("train_batch_size", batch_size := settings.batch_size or DEFAULT_BATCH_SIZE):
        yield f"has a train_batch_size other than --batch-size {batch_size}"
    if differs_from("gradient_accumulation_steps", 1):
        yield "sets gradient_accumulation_steps. Remove it, and use --max-tokens"
    if differs_from("train_micro_batch_size_per_gpu"):
        yield "sets train_micro_batch_size_per_gpu. Remove it, and use --max-tokens"
    for key in _UNSUPPORTED_SECTIONS:
        if key in config or key in zero:
            yield f"sets {key}, which is not supported. Remove it"
    yield from _find_recipe_conflicts(config)


def _find_recipe_conflicts(config: dict[str, Any]) -> Iterator[str]:
    """`optimizer` and `scheduler` are accepted if they describe those that the trainer builds."""
    optimizer_parameters = {"betas": [0.9, 0.999], "eps": 1e-8, "torch_adam": True, "adam_w_mode": True}
    scheduler_parameters = {"warmup_min_lr": 0, "warmup_min_ratio": 0, "cos_min_ratio": 0, "warmup_type": "linear"}
    sections: dict[str, tuple[tuple[str, ...], str, dict[str, Any]]] = {
        "optimizer": (("AdamW", "Adam"), "lr", optimizer_parameters),
        "scheduler": (tuple(_SCHEDULER_BY_TYPE), "warmup_max_lr", scheduler_parameters),
    }
    for key, (types, learning_rate_name, expected_parameters) in sections.items():
        if key not in config:
            continue
        if (section_type := str(config[key].get("type"))).lower() not in map(str.lower, types):
            yield f"defines its {key} as {section_type}, but training uses {' or '.join(types)}. Remove it"
        parameters = config[key].get("params", {})
        if learning_rate_name not in parameters and section_type.lower() != "warmupcosinelr":
            yield f'defines its {key}, whose {learning_rate_name} is DeepSpeed\'s default. Give a value, or "auto"'
        for name, value in parameters.items():
            if name not in _SETTING_BY_PARAMETER and value not in ("auto", expected_parameters.get(name, "auto")):
                yield f'defines its {key}, whose {name} is {value}, but the recipe and the flags set that. Use "auto"'
