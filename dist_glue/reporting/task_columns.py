"""A column for each custom data set. A custom task is named after its file, so task names are not unique."""

from dataclasses import replace
from pathlib import PurePath

from dist_glue.data.task_names import GLUE_TASK_NAMES, SAMPLE
from dist_glue.reporting.grouping import Result
from dist_glue.utils.collections import group_by


def is_custom_task(task: str) -> bool:
    return task not in GLUE_TASK_NAMES and task != SAMPLE


def assign_columns(results: list[Result]) -> list[Result]:
    assigned = []
    for task, task_results in group_by(results, lambda result: result.record.task).items():
        data_sets = _group_by_data_set(task_results) if is_custom_task(task) else [task_results]
        names = _name_data_sets(task, data_sets) if len(data_sets) > 1 else [task]
        for name, members in zip(names, data_sets, strict=True):
            assigned += [replace(result, column=name) for result in members]
    return assigned


def get_data_path(results: list[Result], part: str) -> str:
    """Return the path of the `train` or `eval` file, or an empty string if no record has one."""
    return min(filter(None, (result.record.data_files.get(part) for result in results)), default="")


def _group_by_data_set(results: list[Result]) -> list[list[Result]]:
    """Each fingerprint is a data set, except that a sample joins the only data set with its paths and full sizes."""

    def get_sample_sizes(members: list[Result]) -> tuple[int, int]:
        return members[0].record.train_examples, max(result.score.examples for result in members)

    def get_source(members: list[Result]) -> tuple[str, str, int]:
        return get_data_path(members, "train"), get_data_path(members, "eval"), members[0].record.full_train_examples

    by_fingerprint = group_by(results, lambda result: result.record.data_fingerprint)
    data_sets = []
    for candidates in group_by((by_fingerprint[key] for key in sorted(by_fingerprint)), get_source).values():
        # Samples are deterministic, so two fingerprints with equal sample sizes have different contents.
        if len(set(map(get_sample_sizes, candidates))) < len(candidates) or not _have_equal_split_sizes(candidates):
            data_sets += candidates
        else:
            data_sets.append([result for members in candidates for result in members])
    return data_sets


def _have_equal_split_sizes(candidates: list[list[Result]]) -> bool:
    sizes = {(result.score.split, result.score.full_examples) for members in candidates for result in members}
    return len(sizes) == len(dict(sizes))


def _name_data_sets(task: str, data_sets: list[list[Result]]) -> list[str]:
    """Return each training path's shortest distinct suffix, with the fingerprint if paths are equal or missing."""
    paths = [PurePath(get_data_path(members, "train") or task) for members in data_sets]
    for part_count in range(1, max(len(path.parts) for path in paths) + 1):
        names = [str(PurePath(*path.parts[-part_count:])) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    fingerprints = [min(result.record.data_fingerprint for result in members) for members in data_sets]
    return [
        name if names.count(name) == 1 else f"{name} (data {fingerprint[:8]})"
        for name, fingerprint in zip(names, fingerprints, strict=True)
    ]
