"""Finds the finished runs that a path names."""

from datetime import datetime
from pathlib import Path

from dist_glue.errors import UserError
from dist_glue.runs.records import RECORD_FILE, RunRecord, list_run_directories

MAX_LISTED_RUNS = 20


def find_finished_runs(directory: Path) -> list[Path]:
    """Return `directory` if it is a run directory, or else the finished runs in it."""
    run_directories = [directory] if (directory / RECORD_FILE).exists() else list_run_directories(directory)
    if not run_directories:
        raise UserError(f"{directory} contains no run: neither it nor a subdirectory has a {RECORD_FILE}")
    if finished := [path for path in run_directories if RunRecord.load(path).is_finished]:
        return finished
    raise UserError(f"the run in {directory} has not finished. Run its training command again to resume it")


def describe_runs(run_directories: list[Path]) -> str:
    """Return a line for each run, newest first, with its date and scores."""
    timestamps = {path: (path / RECORD_FILE).stat().st_mtime for path in run_directories}
    lines = []
    for path in sorted(timestamps, key=timestamps.__getitem__, reverse=True)[:MAX_LISTED_RUNS]:
        metrics = RunRecord.load(path).metrics
        scores = ", ".join(f"{metric.split} score {metric.value:.1f}" for metric in metrics if metric.metric == "score")
        lines.append(f"  {datetime.fromtimestamp(timestamps[path]):%Y-%m-%d %H:%M}  {scores}  {path}")
    if len(timestamps) > MAX_LISTED_RUNS:
        lines.append(f"  and {len(timestamps) - MAX_LISTED_RUNS} older runs")
    return "\n".join(lines)


def find_only_run(directory: Path) -> Path:
    run_directories = find_finished_runs(directory)
    if len(run_directories) > 1:
        listing = describe_runs(run_directories)
        raise UserError(f"{directory} contains {len(run_directories)} runs. Specify one of them:\n{listing}")
    return run_directories[0]
