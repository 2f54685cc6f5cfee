"""Fine-tune a text model on little memory."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from dist_glue.cli import Parser, handle_user_errors

COMMANDS = {
    "train": "fine-tune on GLUE or on a custom data file",
    "predict": "predict labels for a file with a saved run",
    "evaluate": "score a saved run on a labelled file",
    "report": "generate result tables and an HTML report from output directories",
    "plan": "estimate memory per device, without downloading the weights",
    "export": "export a run as a transformers model, a peft adapter or an ONNX model",
    "cache": "show or clear the feature cache",
}


@handle_user_errors
def _dispatch_command(argv: Sequence[str] | None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = Parser("", __doc__)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=ArgumentParser)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    import_module(f"dist_glue.{parser.parse_args(arguments[:1]).command}").main(arguments[1:])


def main() -> None:
    _dispatch_command(None)


if __name__ == "__main__":
    main()
