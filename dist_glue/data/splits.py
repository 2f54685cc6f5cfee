"""A run's training and eval splits, and their deterministic samples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dist_glue.data.custom_rows import CustomFiles
from dist_glue.data.custom_task import read_custom_task
from dist_glue.data.eval_split import compute_sampling_keys, select_eval_rows
from dist_glue.data.examples import Examples, TaskData
from dist_glue.data.glue import SAMPLE_TASK, GlueSource
from dist_glue.data.glue_layout import OFFICIAL_TASKS
from dist_glue.data.task_names import SAMPLE
from dist_glue.data.tasks import GLUE, Task
from dist_glue.errors import UserError, create_unknown_name_error

_PAPER_SEED = 42
_SAMPLING_SEED = 0
_TASKS_WITH_SELECTION_IN_TRAIN = ("sst2", "qqp", "qnli")
_SELECTION_ROW_COUNT = 1000


@dataclass(frozen=True)
class Split:
    part: str  # the file that contains it
    rows: np.ndarray  # ascending
    full_size: int


def draw_sampling_keys(row_count: int) -> np.ndarray:
    """Return a fixed permutation. Unlike `default_rng`, `RandomState` is the same in every numpy."""
    return np.random.RandomState(_SAMPLING_SEED).permutation(row_count)


def sample_rows(rows: np.ndarray, sampling_keys: np.ndarray, limit: int | None) -> np.ndarray:
    """Return the `limit` elements of `rows` with the lowest keys, so a larger sample contains every smaller one."""
    if limit is None:
        return rows
    return np.sort(rows[sampling_keys[rows].argsort(kind="stable")[:limit]])


def _draw_paper_permutation(row_count: int) -> np.ndarray:
    import torch  # the published splits are defined by its generator

    return torch.randperm(row_count, generator=torch.Generator().manual_seed(_PAPER_SEED)).numpy()


def _select_dev_half(name: str, dev: Split, row_count: int) -> Split:
    """Intersect the half with `dev.rows`, so that it adds no rows to evaluate. If that is empty, sample one row."""
    permutation, is_first_half = _draw_paper_permutation(row_count), name == "selection"
    half = permutation[: row_count // 2] if is_first_half else permutation[row_count // 2 :]
    rows = np.intersect1d(half, dev.rows)
    full_size = dev.full_size // 2 if is_first_half else dev.full_size - dev.full_size // 2
    return Split(dev.part, rows if len(rows) else sample_rows(half, draw_sampling_keys(row_count), 1), full_size)


def assemble_task_data(task: Task, parts: Mapping[str, Examples], train: Split, splits: dict[str, Split]) -> TaskData:
    subsets = [parts[train.part].select_rows(train.rows[:0])]  # defines the dtypes if `splits` is empty
    indices_by_split: dict[str, np.ndarray] = {}
    for part, examples in parts.items():
        rows_by_split = {name: split.rows for name, split in splits.items() if split.part == part}
        if rows_by_split:
            used_rows, offset = np.unique(np.concatenate(list(rows_by_split.values()))), sum(map(len, subsets))
            indices_by_split |= {name: offset + used_rows.searchsorted(rows) for name, rows in rows_by_split.items()}
            subsets.append(examples.select_rows(used_rows))
    eval_examples = Examples(
        tuple([text for subset in subsets for text in subset.texts[column]] for column in range(len(task.prompts))),
        np.concatenate([subset.labels for subset in subsets]),
        np.concatenate([subset.source_indices for subset in subsets]),
    )
    full_sizes = {"train": train.full_size} | {name: split.full_size for name, split in splits.items()}
    ordered_indices = {name: indices_by_split[name] for name in splits}
    return TaskData(task, parts[train.part].select_rows(train.rows), eval_examples, ordered_indices, full_sizes)


def load_task(
    name: str, source: str, splits: tuple[str, ...], max_train_examples: int | None, max_eval_examples: int | None
) -> TaskData:
    """Load a GLUE task or the built-in sample. `splits` is any of dev, selection and paper_test."""
    if name not in GLUE and name != SAMPLE:
        raise create_unknown_name_error("task", name, [*GLUE, SAMPLE])
    task, glue = GLUE.get(name, SAMPLE_TASK), GlueSource(source)
    official_sizes = OFFICIAL_TASKS[name].sizes if name in OFFICIAL_TASKS else {}
    parts: dict[str, Examples] = {}

    def load_part(part: str, limit: int | None) -> Split:
        if part not in parts:
            parts[part] = glue.load_examples(task, part)
        row_count = len(parts[part])
        rows = sample_rows(np.arange(row_count), draw_sampling_keys(row_count), limit)
        return Split(part, rows, max(row_count, official_sizes.get(part, 0)))

    train = load_part("train", max_train_examples)
    eval_splits: dict[str, Split] = {}
    for split in splits:
        if split not in ("dev", "selection", "paper_test"):
            raise create_unknown_name_error("split", split, ("dev", "selection", "paper_test"))
        if split == "selection" and name in _TASKS_WITH_SELECTION_IN_TRAIN:
            row_count = len(parts["train"])
            keys = draw_sampling_keys(row_count)
            # At most a fifth of a small training file is used for selection.
            selection_indices, train_indices = np.split(
                _draw_paper_permutation(row_count), [min(_SELECTION_ROW_COUNT, -(-row_count // 5))]
            )
            eval_splits[split] = Split(
                "train", sample_rows(np.sort(selection_indices), keys, max_eval_examples), _SELECTION_ROW_COUNT
            )
            train = Split(
                "train",
                sample_rows(np.sort(train_indices), keys, max_train_examples),
                train.full_size - _SELECTION_ROW_COUNT,
            )
        elif split == "selection" and name == "mnli":
            eval_splits[split] = load_part("dev_mismatched", max_eval_examples)
        elif split == "dev" or name == "mnli" or name in _TASKS_WITH_SELECTION_IN_TRAIN:
            eval_splits[split] = load_part("dev", max_eval_examples)
        else:
            eval_splits[split] = _select_dev_half(split, load_part("dev", max_eval_examples), len(parts["dev"]))
        if split == "dev" and name == "mnli":
            eval_splits["dev_mismatched"] = load_part("dev_mismatched", max_eval_examples)
    if not all(len(split.rows) for split in (train, *eval_splits.values())):
        raise UserError(f"{source} has too few rows of {name} for the splits {', '.join(splits)}")
    return assemble_task_data(task, parts, train, eval_splits)


def _describe_split(name: str, split: Split) -> str:
    sample_note = f" (a sample of {len(split.rows):,} is used)" if len(split.rows) < split.full_size else ""
    return f"{split.full_size:,} {name}{sample_note}"


def load_custom_task(
    files: CustomFiles,
    splits: tuple[str, ...],
    max_train_examples: int | None,
    max_eval_examples: int | None,
    max_length: int | None = None,
) -> TaskData:
    """`paper_test` is an alias of `dev`, whose rows are excluded from training even if it is not in `splits`."""
    task, parts = read_custom_task(files, max_length)
    labels, text_hashes = parts["train"].labels, parts["train"].text_hashes
    messages = [
        *(message for part in parts.values() for message in part.messages),
        task.objective.describe_labels(labels),
    ]

    def sample_split(part: str, rows: np.ndarray, limit: int | None) -> Split:
        return Split(part, sample_rows(rows, compute_sampling_keys(parts[part].text_hashes), limit), len(rows))

    eval_splits: dict[str, Split] = {}
    if files.eval_file:
        eval_splits["dev"] = sample_split("dev", np.arange(len(parts["dev"])), max_eval_examples)
        if overlap_count := np.isin(parts["dev"].text_hashes, text_hashes).sum():
            messages.append(
                f"Overlap: {overlap_count:,} of {len(parts['dev']):,} rows of {files.eval_file} have a text that is "
                f"also in {files.train_file}, so the dev score may be too high"
            )
    train_indices = np.arange(len(labels))
    for split in ("dev", "selection") if "selection" in splits else ("dev",):
        if split not in eval_splits:
            hashes = text_hashes if split == "dev" else ~text_hashes  # selection is the other end of the hash range
            is_eval = select_eval_rows(task.objective, labels[train_indices], hashes[train_indices])
            if not is_eval.any():
                remedy = "pass --eval-file" if split == "dev" else "use --recipe default and --splits dev"
                raise UserError(
                    f"{files.train_file} has too few distinct texts for a {split} split. Add rows, or {remedy}"
                )
            eval_splits[split], train_indices = (
                sample_split("train", train_indices[is_eval], max_eval_examples),
                train_indices[~is_eval],
            )
    train = sample_split("train", train_indices, max_train_examples)
    messages.append("Rows: " + ", ".join(_describe_split(*item) for item in {"train": train, **eval_splits}.items()))
    if set(splits) == {"selection"}:
        del eval_splits["dev"]
    task = replace(task, objective=task.objective.fit_training_labels(labels[train_indices]))
    data = assemble_task_data(task, parts, train, eval_splits)
    return replace(data, messages=tuple(messages))
