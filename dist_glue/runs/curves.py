"""Reads the learning curves from a run's CSV files."""

import csv
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from dist_glue.runs.records import STEPS_FILE
from dist_glue.runs.warnings import log_warning

EVALUATIONS_FILE = "evaluations.csv"
EVALUATION_COLUMNS = ("step", "split", "score", "loss")
MAX_CURVE_POINTS = 100

Point = tuple[float, float]  # step, value


def read_curves(run_directory: Path) -> dict[str, list[Point]]:
    """Return the curves by title, such as `training loss` or `dev score`."""
    curves = _read_file(run_directory / STEPS_FILE) | _read_file(run_directory / EVALUATIONS_FILE)
    return {title: _downsample(points) for title, points in curves.items()}


def _read_file(path: Path) -> dict[str, list[Point]]:
    curves = defaultdict(list)
    try:
        with path.open(encoding="utf-8", newline="") as stream:
            # A truncated last line has None for its missing cells.
            for row in (row for row in csv.DictReader(stream) if None not in row.values()):
                for column in ("score", "loss"):
                    step, value = float(row["step"]), float(row.get(column) or math.nan)
                    if math.isfinite(step + value):
                        curves[f"{row.get('split', 'training')} {column}"].append((step, value))
    except FileNotFoundError:
        return {}
    except (OSError, KeyError, ValueError, csv.Error) as error:
        log_warning(f"{path} is damaged: {error!r}. Skipping its curves.")
        return {}
    return curves


def _downsample(points: list[Point]) -> list[Point]:
    """Average over windows of equal size, so that the HTML report's size doesn't grow with the number of steps."""
    window_size = math.ceil(len(points) / MAX_CURVE_POINTS)
    windows = (zip(*points[start : start + window_size], strict=True) for start in range(0, len(points), window_size))
    return [(fmean(steps), fmean(values)) for steps, values in windows]
