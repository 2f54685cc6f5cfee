"""Predict labels for a file with a finished run, or write a GLUE leaderboard submission from several."""

from collections.abc import Sequence
from pathlib import Path

from dist_glue.cli import Parser, add_inference_flags, handle_user_errors, parse_inference_flags
from dist_glue.errors import UserError
from dist_glue.utils.imports import pause_garbage_collection
from dist_glue.utils.signals import exit_on_termination


def _build_parser() -> Parser:
    parser = Parser("predict", __doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="or an output directory with one run")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--input", type=Path, help="any table that train reads, of any length")
    mode.add_argument("--submission", type=Path, metavar="DIR", help="the output directory for the leaderboard's files")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("predictions.csv"),
        help="a .csv, .tsv, .jsonl or .parquet file (default: %(default)s)",
    )
    parser.add_argument(
        "--all-probabilities", action="store_true", help="add a probability_<class> column for each class"
    )
    add_inference_flags(parser, "data")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not an earlier prediction")
    return parser


@handle_user_errors
@exit_on_termination()
def main(argv: Sequence[str] | None) -> None:
    arguments = _build_parser().parse_args(argv)
    settings = parse_inference_flags(arguments)
    if arguments.input and len(arguments.runs) > 1:
        raise UserError(f"--input takes one run, not {len(arguments.runs)}")

    with pause_garbage_collection():
        from dist_glue.inference.options import InferenceOptions
        from dist_glue.inference.prediction import predict_file
        from dist_glue.inference.saved_run import SavedRun
        from dist_glue.inference.submission import write_submission
        from dist_glue.runs.lookup import find_finished_runs
        from dist_glue.utils.console import Console

    def open_run(directory: Path) -> SavedRun:
        options = InferenceOptions.from_settings(settings, overrides_precision=bool(arguments.precision))
        return SavedRun(directory, arguments.model, arguments.method, options)

    if arguments.submission:
        runs = [open_run(path) for directory in arguments.runs for path in find_finished_runs(directory)]
        write_submission(runs, settings.data, arguments.submission, Console(), arguments.overwrite)
    else:
        run = open_run(arguments.runs[0])
        predict_file(
            run,
            arguments.input,
            arguments.output,
            settings.text_columns,
            settings.read_options,
            Console(),
            arguments.overwrite,
            arguments.all_probabilities,
        )


if __name__ == "__main__":
    main(None)
