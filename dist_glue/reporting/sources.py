"""Loads the runs in `report`'s input directories."""

from collections.abc import Sequence
from pathlib import Path

from dist_glue.errors import UserError
from dist_glue.runs.records import RECORD_FILE, RunRecord, list_run_directories
from dist_glue.runs.summaries import RUNS_FILE, load_readable_runs, read_summaries
from dist_glue.runs.warnings import log_warning


def load_finished_runs(output_directories: Sequence[Path]) -> tuple[list[RunRecord], dict[str, Path]]:
    """Return the records, and by run id the directory of each run that has one.

    A run that is in several output directories has a record for each, since their memory settings may differ.
    """
    runs = [run for output_directory in output_directories for run in _load_runs(output_directory)]
    records = [record for _, record in runs if record.is_finished]
    if not records:
        names = ", ".join(map(str, output_directories))
        raise UserError(f"no run in {names} has finished. Run the same train command again to resume them")
    if unfinished_ids := {record.run_id for _, record in runs} - {record.run_id for record in records}:
        log_warning(f"skipped {len(unfinished_ids)} unfinished run(s)")
    return records, {
        record.run_id: directory for directory, record in reversed(runs) if directory and record.is_finished
    }


def _load_runs(output_directory: Path) -> Sequence[tuple[Path | None, RunRecord]]:
    hint = "specify the --output directory of train"
    if not output_directory.is_dir():
        raise UserError(f"{output_directory} is not a directory: {hint}")
    # Run directories take precedence, because the CSV files still list a run that has been deleted.
    is_run_directory = (output_directory / RECORD_FILE).exists()
    if directories := [output_directory] if is_run_directory else list_run_directories(output_directory):
        return list(load_readable_runs(directories))
    if (output_directory / RUNS_FILE).exists():
        return [(None, record) for record in read_summaries(output_directory)]
    raise UserError(f"{output_directory} has neither run directories nor {RUNS_FILE}: {hint}")
