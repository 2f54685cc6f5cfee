"""The options for reading a table. Imports only the standard library, so that flags are validated quickly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    delimiter: str | None = None  # None: detected
    has_header: bool | None = None  # None: expected, and checked. False: the columns are named 1, 2 and so on
