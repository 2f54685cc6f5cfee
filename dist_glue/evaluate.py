"""Score a finished run on a labelled file, and show where it goes wrong."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from dist_glue.cli import Parser, add_inference_flags, handle_user_errors, parse_inference_flags
from dist_glue.errors import UserError
from dist_glue.utils.files import reject_foreign_output, replace_atomically
from dist_glue.utils.imports import pause_garbage_collection
from dist_glue.utils.signals import exit_on_termination

FORMAT = 1
OUTPUT_SIGNATURE = re.compile(r'\{\n "evaluation_format": \d')


@handle_user_errors
@exit_on_termination()
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("evaluate", __doc__)
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="or an output directory with one run")
    parser.add_argument("--input", type=Path, required=True, help="any labelled table that train reads")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write all figures here, as JSON")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not an earlier evaluation")
    add_inference_flags(parser, "label_column")
    arguments = parser.parse_args(argv)
    settings = parse_inference_flags(arguments)
    if output_path := arguments.output:
        if output_path.is_dir() or output_path.resolve() == arguments.input.resolve():
            raise UserError(f"--output {output_path} is a directory, or the input file. Specify another path")
        if not arguments.overwrite:
            reject_foreign_output(output_path, OUTPUT_SIGNATURE, "evaluate")
        output_path.parent.mkdir(parents=True, exist_ok=True)

    with pause_garbage_collection():
        from dist_glue.inference.evaluation import EvaluationInput
        from dist_glue.inference.evaluation_summary import format_evaluation
        from dist_glue.inference.options import InferenceOptions
        from dist_glue.inference.saved_run import SavedRun
        from dist_glue.utils.console import Console

    options = InferenceOptions.from_settings(settings, overrides_precision=bool(arguments.precision))
    run = SavedRun(arguments.run, arguments.model, arguments.method, options)
    table = EvaluationInput(arguments.input, settings.text_columns, settings.label_column, settings.read_options)
    evaluation = run.evaluate_table(table, Console())
    if output_path:  # before printing, which fails on a closed pipe
        with replace_atomically(output_path) as temporary_path:
            content = {"evaluation_format": FORMAT, "run": run.record.run_id} | evaluation
            temporary_path.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")
    print(format_evaluation(evaluation))
    if output_path:
        print(f"\nWrote {output_path}")


if __name__ == "__main__":
    main(None)
