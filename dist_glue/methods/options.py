"""Parses `--set name=value` by the annotations of a method's fields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from dist_glue.config.parsers import Parser, create_choice_parser, create_list_parser, create_number_parser, parse_bool
from dist_glue.errors import UserError

MAX_OPTION_VALUE = 4096


@dataclass(frozen=True)
class Bounds:
    """`Annotated[int, Bounds(1, 8)]` restricts an option to that inclusive range."""

    minimum: float = -math.inf
    maximum: float = math.inf


PositiveInt = Annotated[int, Bounds(1, MAX_OPTION_VALUE)]
NonNegativeInt = Annotated[int, Bounds(0, MAX_OPTION_VALUE)]
NonNegativeFloat = Annotated[float, Bounds(0, MAX_OPTION_VALUE)]
DropoutProbability = Annotated[float, Bounds(0, 0.9)]


def create_option_parsers(method_class: type) -> dict[str, Parser]:
    try:
        annotations = get_type_hints(method_class, include_extras=True)
    except NameError as error:
        raise UserError(f"can't evaluate the annotations of {method_class.__name__}: {error}") from None
    parsers = {}
    for field in fields(method_class):
        if (parser := _create_parser(annotations[field.name])) is None:
            raise UserError(
                f"the option {method_class.__name__}.{field.name} has the unsupported type {annotations[field.name]}. "
                "Use int, float, bool, str, Literal[…], tuple[X, ...] or X | None"
            )
        parsers[field.name] = parser
    return parsers


def parse_options(parsers: Mapping[str, Parser], options: Mapping[str, str]) -> dict[str, Any]:
    """Options that `parsers` lacks belong to the job's other methods."""
    values = {}
    for name in options.keys() & parsers.keys():
        try:
            values[name] = parsers[name](options[name])
        except UserError as error:
            raise UserError(f"--set {name}: {error}") from None
    return values


def _create_parser(annotation: Any, bounds: Bounds | None = None) -> Parser | None:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _create_parser(arguments[0], next((item for item in arguments if isinstance(item, Bounds)), None))
    if annotation in (int, float):
        bounds = bounds or Bounds()
        return create_number_parser(annotation, bounds.minimum, bounds.maximum)
    if annotation in (bool, str):
        return parse_bool if annotation is bool else str
    if origin is Literal:
        return create_choice_parser("value", *arguments)
    if origin is tuple and arguments[1:] == (...,) and (parse_item := _create_parser(arguments[0])):
        return create_list_parser(parse_item, removes_duplicates=False)
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        parse_value = _create_parser(next(item for item in arguments if item is not NoneType))
        if parse_value:
            return lambda text: None if text.lower() == "none" else parse_value(text)
    return None
