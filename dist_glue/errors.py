"""Errors that commands report in one line, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can correct. The message names the cause and, if there is one, the remedy."""


class MemoryLimitError(UserError):
    """A job can't keep to --device-gb."""

    def __init__(self, message: str, required_bytes: float = 0.0) -> None:
        super().__init__(message)
        self.required_bytes = required_bytes


class DivergenceError(UserError):
    """A run's loss, gradient or weights are not finite. Every rank raises it."""

    def __init__(self, message: str, run_id: str | None = None) -> None:
        super().__init__(f"{message}. Lower --lr")
        self.cause, self.run_id = message, run_id


class CorruptFileError(UserError):
    """A file that this package wrote is corrupt. Not raised for I/O errors or for a newer format version."""


def create_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> UserError:
    choices = list(valid_names)
    close_matches = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return UserError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}")
