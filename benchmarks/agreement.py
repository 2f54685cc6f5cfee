"""How often `--precision int8` predicts what fp32 does, from the same trained weights."""

import argparse
from pathlib import Path

from benchmarks.harness import print_table
from dist_glue.config.settings import Settings
from dist_glue.config.task_loading import load_tasks
from dist_glue.inference.options import InferenceOptions
from dist_glue.inference.saved_run import SavedRun
from dist_glue.runs.lookup import find_finished_runs


def compare_precisions(run_directory: Path, data: str) -> list[str]:
    record = SavedRun(run_directory).record
    files = {f"{part}_file": path for part, path in record.data_files.items()}
    (task_data,) = load_tasks(Settings.from_values(files or {"tasks": record.task, "data": data}))
    texts = task_data.eval_examples.select_rows(task_data.splits["dev"]).texts
    expected, actual = (
        SavedRun(run_directory, options=InferenceOptions(precision)).compute_probabilities(texts)
        for precision in ("fp32", "int8")
    )
    agreement, difference = (expected.argmax(1) == actual.argmax(1)).mean(), abs(expected - actual).max(1).mean()
    return [
        Path(record.model).name,
        record.method,
        record.task,
        f"{len(actual):,}",
        f"{agreement:.1%}",
        f"{difference:.4f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="finished runs with classes, or their output directories")
    parser.add_argument("--data", default=Settings.from_values({}).data)
    arguments = parser.parse_args()
    directories = [directory for path in arguments.runs for directory in find_finished_runs(path)]
    header = ["Backbone", "Method", "Task", "Rows of dev", "Equal predictions", "Mean change of probability"]
    print_table(
        "int8 beside fp32", header, (compare_precisions(directory, arguments.data) for directory in directories)
    )


if __name__ == "__main__":
    main()
