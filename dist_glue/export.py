"""Write any run as an ONNX model, a `full` run as a transformers model, or `lora` and `bitfit` as a peft adapter."""

from collections.abc import Sequence
from pathlib import Path

from dist_glue.cli import Parser, add_run_flags, handle_user_errors
from dist_glue.utils.signals import exit_on_termination


@handle_user_errors
@exit_on_termination()
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("export", __doc__)
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="or an output directory with one run")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    parser.add_argument(
        "--format", choices=("transformers", "onnx"), default="transformers", help="default: %(default)s"
    )
    add_run_flags(parser)
    arguments = parser.parse_args(argv)

    from dist_glue.inference.export import export_onnx, export_run
    from dist_glue.inference.options import InferenceOptions
    from dist_glue.inference.saved_run import SavedRun

    options = InferenceOptions("fp32", device="cpu", stream_backbone=False if arguments.format == "onnx" else None)
    run = SavedRun(arguments.run, arguments.model, arguments.method, options)
    (export_onnx if arguments.format == "onnx" else export_run)(run, arguments.output)
    print(f"Wrote {arguments.output}. Its task.json describes the input and the labels")


if __name__ == "__main__":
    main(None)
