"""The files of a submission to the GLUE leaderboard."""

import re
import zipfile
from pathlib import Path

import numpy as np

from dist_glue.data.glue import DIAGNOSTIC, GlueSource
from dist_glue.data.glue_layout import OFFICIAL_TASKS
from dist_glue.data.tasks import Task
from dist_glue.utils.files import reject_foreign_output, replace_atomically

# By task and part. The leaderboard requires all of them, though no task here predicts WNLI.
SUBMISSION_FILES = {
    **{(name, "test"): f"{official.directory}.tsv" for name, official in OFFICIAL_TASKS.items()},
    ("mnli", "test"): "MNLI-m.tsv",
    ("mnli", "test_mismatched"): "MNLI-mm.tsv",
    ("mnli", DIAGNOSTIC): "AX.tsv",
    ("wnli", "test"): "WNLI.tsv",
}
ARCHIVE_FILE = "submission.zip"
_FILE_SIGNATURE = re.compile("index\tprediction\n")
# A zip file whose first member is one of those files.
_ARCHIVE_SIGNATURE = re.compile(
    rf"PK\x03\x04.{{1,26}}({'|'.join(map(re.escape, SUBMISSION_FILES.values()))})", re.DOTALL
)


def list_submission_parts(task: Task) -> list[str]:
    """Return the parts that a run of `task` can predict, or [] if it is not a GLUE task."""
    return [part for name, part in SUBMISSION_FILES if name == task.name == task.prefix]


def load_test_texts(task: Task, source: str, part: str) -> tuple[list[str], ...]:
    """Return a list for each prompt, in file order. Raise `MissingPartError` if a local `source` lacks `part`."""
    return GlueSource(source).load_texts(task, part)


def write_submission_file(directory: Path, task: Task, part: str, predictions: np.ndarray) -> Path:
    """`predictions` contains a class index, or STS-B's similarity, for each row of `load_test_texts`."""
    cells = task.objective.format_glue_labels(predictions, OFFICIAL_TASKS[task.name].labels)
    lines = ["index\tprediction", *(f"{index}\t{value}" for index, value in enumerate(cells))]
    path = directory / SUBMISSION_FILES[task.name, part]
    directory.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
    return path


def check_submission_replaceable(directory: Path) -> None:
    for name in SUBMISSION_FILES.values():
        reject_foreign_output(directory / name, _FILE_SIGNATURE, "predict")
    reject_foreign_output(directory / ARCHIVE_FILE, _ARCHIVE_SIGNATURE, "predict")


def write_submission_archive(directory: Path) -> Path:
    """Zip the submission files in `directory`, as the leaderboard requires."""
    with (
        replace_atomically(directory / ARCHIVE_FILE) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in SUBMISSION_FILES.values():
            if (directory / name).is_file():
                archive.write(directory / name, name)
    return directory / ARCHIVE_FILE
