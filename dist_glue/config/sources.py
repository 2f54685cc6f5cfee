"""Reads the unparsed values of YAML files, stored runs, flags and keywords."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dist_glue.config.parsers import format_value, parse_bool, parse_path
from dist_glue.config.repeated_run import RepeatedRun
from dist_glue.errors import UserError

OPTION_PREFIX = "set."
NULL_VALUES = (None, "", "null", "~")
LIST_SETTINGS = ("method", "tasks", "seeds")  # a job already runs each of their elements

# The values of each setting, or of each `set.NAME`. More than one is a sweep, in which None is the default.
Axes = dict[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Source:
    axes: Axes
    per_method: dict[str, Axes] = field(default_factory=dict)
    repeated_run: RepeatedRun | None = None


def read_sources(values: Mapping[str, Any], boolean_names: Collection[str]) -> list[Source]:
    """Return the `config` files and then `values`. A later source overrides an earlier one."""
    explicit = {name: value for name, value in values.items() if value is not None}
    sources = []
    for path in (parse_path(format_value(name)) for name in _convert_to_list(explicit.pop("config", []))):
        if repeated_run := RepeatedRun.load(path):
            sources.append(Source(_read_axes(repeated_run.get_flags(), boolean_names), repeated_run=repeated_run))
        else:
            sources.append(_create_source(_read_yaml(path), boolean_names))
    return [*sources, _create_source(explicit, boolean_names)]


def normalize_name(name: object) -> str:
    return str(name).strip().replace("-", "_")


def _create_source(values: dict[str, Any], boolean_names: Collection[str]) -> Source:
    per_method = {
        method: _read_axes(_read_mapping(section, f"per_method's {method}"), boolean_names)
        for method, section in _read_mapping(values.pop("per_method", {}), "per_method").items()
    }
    return Source(_read_axes(values, boolean_names), per_method)


def _read_axes(values: dict[str, Any], boolean_names: Collection[str]) -> Axes:
    sweep, options = _read_mapping(values.pop("sweep", {}), "sweep"), _split_options(values.pop("set", {}))
    values = {name: value for name, value in values.items() if value is not None}
    sweep |= {OPTION_PREFIX + name: items for name, items in _read_mapping(sweep.pop("set", {}), "sweep's set").items()}
    pairs: list[tuple[str, tuple]] = [
        (name, (value,)) for name, value in _resolve_negations(values, boolean_names).items() if name != "lr"
    ]
    pairs += [(OPTION_PREFIX + name, (value,)) for name, value in options.items()]
    if "lr" in values:
        pairs.append(("lr", tuple(item.strip() for item in format_value(values["lr"]).split(","))))
    for name, items in sweep.items():
        if not (isinstance(items, list | tuple) and items):
            raise UserError(f"sweep's {name} must be a list of values, such as [A, B]")
        items = tuple(None if isinstance(item, str) and item in NULL_VALUES else item for item in items)
        pairs.append((name, (items,) if name in LIST_SETTINGS else items))
    return _normalize_keys(pairs, "the configuration, with its sweep,")


def _read_mapping(section: Any, description: str) -> dict[str, Any]:
    if not isinstance(section, Mapping):
        raise UserError(f"{description} must contain `name: value` lines")
    return _normalize_keys(section.items(), description)


def _convert_to_list(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [value]


def _normalize_keys(pairs: Iterable[tuple[str, Any]], origin: str) -> dict[str, Any]:
    """Reject a repeated key, as one of its values would be dropped."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if (key := normalize_name(name)) in values:
            raise UserError(f"{origin} sets {key} twice. Keep one value")
        values[key] = value
    return values


def _split_options(options: Any) -> dict[str, str]:
    if isinstance(options, Mapping):
        pairs = [(str(name), format_value(value)) for name, value in options.items()]
    else:
        pairs = [str(option).partition("=")[::2] for option in _convert_to_list(options)]
    if invalid_names := [name for name, value in pairs if not value]:
        raise UserError(f"--set expects NAME=VALUE, not {invalid_names[0]!r}")
    return _normalize_keys(pairs, "--set")


def _resolve_negations(values: dict[str, Any], boolean_names: Collection[str]) -> dict[str, Any]:
    """As a key, `no_header: true` is equivalent to the flag `--no-header`."""
    name_by_negation = {f"no_{name}": name for name in boolean_names}
    pairs = [
        (name_by_negation[key], not parse_bool(format_value(value))) if key in name_by_negation else (key, value)
        for key, value in values.items()
    ]
    return _normalize_keys(pairs, "the configuration")


class _YamlLoader(yaml.BaseLoader):
    """Leaves every value as text, so that `1e-3`, `no` and `007` are parsed as they are in flags."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        pairs = ((str(self.construct_object(key)), self.construct_object(value, deep)) for key, value in node.value)
        return _normalize_keys(pairs, "the file")


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_text(encoding="utf-8-sig"), _YamlLoader) or {}
    except (OSError, UnicodeError, UserError, yaml.YAMLError) as error:
        raise UserError(f"--config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise UserError(f"--config {path} must contain `name: value` lines")
    return {name: value for name, value in content.items() if value not in NULL_VALUES}
