"""Warnings about stored files, whose paths and contents may contain terminal control characters."""

import sys

from dist_glue.utils.text import replace_control_characters


def log_warning(message: str) -> None:
    print(f"warning: {replace_control_characters(message)}", file=sys.stderr)
