"""`--set` values are parsed by the annotations of a method's fields."""

from dataclasses import make_dataclass
from typing import Annotated, Literal

import pytest

from dist_glue.errors import UserError
from dist_glue.methods.options import Bounds, create_option_parsers, parse_options


def parse_option(annotation, text):
    parsers = create_option_parsers(make_dataclass("Custom", [("option", annotation, None)]))
    return parse_options(parsers, {"option": text, "other": "x"})["option"]


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (int, "-10000", -10000),
        (float, "-1e-3", -0.001),
        ("float", "2", 2.0),
        (bool, "False", False),
        (bool, "true", True),
        (str, "007, A=b", "007, A=b"),
        (Literal["ReLU", "gelu"], "relu", "ReLU"),
        (tuple[int, ...], "4, 4,2", (4, 4, 2)),
        (tuple[str, ...], "q,v", ("q", "v")),
        (int | None, "none", None),
        (int | None, "3", 3),
        (Annotated[int, Bounds(1, 8)], "8", 8),
    ],
)
def test_value_is_parsed_by_annotation(annotation, text, expected):
    actual = parse_option(annotation, text)
    assert actual == expected and type(actual) is type(expected)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [(int, "1.5"), (float, "nan"), (bool, "2"), (Literal["a"], "b"), (Annotated[int, Bounds(1, 8)], "9")],
)
def test_invalid_value_is_rejected_with_option_name(annotation, text):
    with pytest.raises(UserError, match=f"--set option: .*'{text}'"):
        parse_option(annotation, text)
