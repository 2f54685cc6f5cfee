"""Loads and resamples the stored predictions of a report's runs."""

from pathlib import Path

from dist_glue.reporting.bootstrap import Resamples, resample_scores
from dist_glue.reporting.grouping import Result
from dist_glue.reporting.stored_predictions import StoredPredictions, load_stored_predictions
from dist_glue.utils.collections import group_by


def load_predictions(results: list[Result], run_directories: dict[str, Path]) -> dict[str, StoredPredictions]:
    """By run id."""
    loaded = {
        result.record.run_id: load_stored_predictions(
            result.record, run_directories.get(result.record.run_id), result.score.split
        )
        for result in results
    }
    return {run_id: predictions for run_id, predictions in loaded.items() if predictions}


def resample_results(results: list[Result], predictions: dict[str, StoredPredictions]) -> dict[str, Resamples]:
    """By run id."""
    resamples: dict[str, Resamples] = {}
    for column, members in group_by(results, lambda result: result.column).items():
        run_ids = [result.record.run_id for result in members]
        resamples |= resample_scores(
            {run_id: predictions[run_id] for run_id in run_ids if run_id in predictions}, column
        )
    return resamples
