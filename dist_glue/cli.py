"""Argument parsing and error handling for all commands."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import NoReturn

from dist_glue.config.settings import FLAGS, Settings, add_flags, parse_flags
from dist_glue.errors import UserError

Command = Callable[[Sequence[str] | None], None]


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None, epilog: str | None = None) -> None:
        super().__init__(prog=f"dist-glue {name}".strip(), description=description, epilog=epilog, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def add_inference_flags(parser: Parser, *training_flags: str) -> None:
    """Add the flags that load a run and read its input."""
    add_flags(parser, ("text_columns", *training_flags, "encoding", "delimiter", "header"))
    add_flags(parser, ("max_tokens", "device_gb", "stream_backbone", "cuda_graphs"))
    add_run_flags(parser)
    parser.add_argument("--precision", help="auto, fp32, bf16 or int8 (default: as in training)")


def add_run_flags(parser: Parser) -> None:
    parser.add_argument("--model", help="the backbone's new location, if it has moved")
    parser.add_argument(
        "--method", metavar="MODULE:CLASS", help="the run's custom method, which is imported only if named"
    )


def parse_inference_flags(arguments: argparse.Namespace) -> Settings:
    """`--output`, `--model` and `--method` have other meanings than in training."""
    names = (FLAGS.keys() & vars(arguments).keys()) - {"output", "model", "method"}
    settings = Settings(**parse_flags({name: getattr(arguments, name) for name in sorted(names)}))
    request_huge_pages(settings)
    return settings


def request_huge_pages(settings: Settings) -> None:
    """Under a limit each large tensor is mapped anew, which huge pages make faster. torch reads this on import."""
    if settings.device_gb:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def handle_user_errors(main: Command) -> Command:
    """Decorate a `main` to print a UserError or OSError as one line on standard error, and exit with status 2."""

    @wraps(main)
    def run_command(argv: Sequence[str] | None) -> None:
        try:
            main(argv)
        except (UserError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)

    return run_command
