"""Parsers from a flag's text to its value. Each raises UserError for invalid text."""

import codecs
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dist_glue.errors import UserError, create_unknown_name_error

Parser = Callable[[str], Any]


def create_choice_parser(kind: str, *choices: Any) -> Parser:
    def parse_choice(text: str) -> Any:
        choice_by_text = {str(choice).lower(): choice for choice in choices}
        if text.lower() not in choice_by_text:
            raise create_unknown_name_error(kind, text, map(str, choices))
        return choice_by_text[text.lower()]

    return parse_choice


def create_number_parser(number_type: type, minimum: float = -math.inf, maximum: float = math.inf) -> Parser:
    def parse_number(text: str) -> Any:
        try:
            value = number_type(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and minimum <= value <= maximum):
            bounds = f" from {minimum}" * (minimum > -math.inf) + f" to {maximum}" * (maximum < math.inf)
            raise UserError(f"expected {'an integer' if number_type is int else 'a number'}{bounds}, not {text!r}")
        return value

    return parse_number


def create_list_parser(parse_item: Parser, removes_duplicates: bool = True) -> Parser:
    def parse_list(text: str) -> tuple:
        items = [parse_item(item.strip()) for item in text.split(",")]
        return tuple(dict.fromkeys(items) if removes_duplicates else items)

    return parse_list


parse_count = create_number_parser(int, 1)


def parse_bool(text: str) -> bool:
    return create_choice_parser("value", "true", "false")(text) == "true"


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_precision(text: str) -> str:
    if text.lower() in ("fp16", "float16"):
        raise UserError("T5's activations overflow fp16. Use bf16, fp32 or auto")
    return create_choice_parser("precision", "auto", "fp32", "bf16", "int8")(text)


def parse_method_name(text: str) -> str:
    """An import path is case-sensitive. The registry validates the name."""
    return text if ":" in text else text.lower()


def parse_encoding(text: str) -> str:
    try:
        "".encode(name := codecs.lookup(text).name)  # rejects codecs that are not text encodings
    except LookupError:
        raise UserError(f"unknown encoding {text!r}. Use a Python codec's name, such as cp1252 or utf-16") from None
    return name


def parse_delimiter(text: str) -> str:
    delimiter = "\t" if text.lower() in ("tab", "\\t") else text
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(f"expected one character other than a quote or a newline, or the word tab, not {text!r}")
    return delimiter


def format_value(value: Any) -> str:
    """Return the text of a flag whose value came from Python or YAML."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def parse_separator(text: str) -> str:
    """Whitespace within a label cell is collapsed to one space before the cell is split."""
    if text != " " and not text.strip():
        raise UserError(f"{text!r} can't separate labels. Use a space or a visible character")
    return text
