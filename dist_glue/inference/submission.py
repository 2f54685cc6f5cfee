"""Predicts GLUE's test sets with saved runs, for a leaderboard submission."""

from pathlib import Path

from dist_glue.data.glue import MissingPartError
from dist_glue.data.submission import (
    SUBMISSION_FILES,
    check_submission_replaceable,
    list_submission_parts,
    load_test_texts,
    write_submission_archive,
    write_submission_file,
)
from dist_glue.errors import UserError
from dist_glue.inference.saved_run import SavedRun
from dist_glue.runs.lookup import describe_runs
from dist_glue.utils.console import Console


def write_submission(
    runs: list[SavedRun], data: str, output_directory: Path, console: Console, overwrite: bool = False
) -> None:
    """The leaderboard requires a label for every row, so unreadable rows get one too."""
    run_by_task: dict[str, SavedRun] = {}
    for run in runs:
        if (other_run := run_by_task.setdefault(run.task.name, run)) is not run:
            listing = describe_runs([other_run.folder, run.folder])
            raise UserError(f"two runs are for {run.task.name}. Specify one run for each task:\n{listing}")
    if not overwrite:
        check_submission_replaceable(output_directory)
    runs.clear()  # so that each backbone is freed when its task is done
    missing_reasons = {key: f"no run of {key[0]} was specified" for key in SUBMISSION_FILES}
    missing_reasons["wnli", "test"] = "WNLI is not among the eight tasks"
    while run_by_task:
        task_name, run = run_by_task.popitem()
        for part in list_submission_parts(run.task):
            try:
                texts = load_test_texts(run.task, data, part)
            except MissingPartError as error:
                missing_reasons[task_name, part] = str(error)
                continue
            predictions = run.task.objective.decode_predictions(run.compute_probabilities(texts))
            console.log_info(f"Wrote {write_submission_file(output_directory, run.task, part, predictions)}")
            del missing_reasons[task_name, part]
    for key, reason in missing_reasons.items():
        console.log_info(f"Not written: {SUBMISSION_FILES[key]}: {reason}")
    if len(missing_reasons) == len(SUBMISSION_FILES):
        raise UserError("none of the submission's files could be written")
    console.log_info(f"Wrote {write_submission_archive(output_directory)}")
