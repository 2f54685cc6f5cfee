"""Training and eval splits of GLUE's tasks."""

import numpy as np
import pytest
import torch
from support.task_files import ALL_SPLITS, get_split_texts

from dist_glue.data.splits import load_task
from dist_glue.errors import UserError


@pytest.fixture(scope="module")
def glue_directory(tmp_path_factory):
    """Each row's first text is its file's name and its index."""
    directory = tmp_path_factory.mktemp("glue")
    for task, header, label, sizes in [
        ("RTE", "sentence1\tsentence2\tlabel", "entailment", {"train": 50, "dev": 277}),
        ("SST-2", "sentence\tunused\tlabel", "1", {"train": 67_349, "dev": 30}),
        ("QNLI", "question\tsentence\tlabel", "entailment", {"train": 40, "dev": 30}),
        ("MNLI", "sentence2\tsentence1\tgold_label", "neutral", {"train": 9, "dev_matched": 4, "dev_mismatched": 3}),
    ]:
        (directory / task).mkdir()
        for part, size in sizes.items():
            rows = [f"{part} {row}\tsecond\t{label}" for row in range(size)]
            (directory / task / f"{part}.tsv").write_text("\n".join([header, *rows]))
    return str(directory)


def get_paper_texts(part, size, row_slice):
    shuffled = torch.randperm(size, generator=torch.Generator().manual_seed(42))
    return [f"{part} {row}" for row in sorted(shuffled[row_slice].tolist())]


def test_small_tasks_use_published_dev_halves(glue_directory):
    data = load_task("rte", glue_directory, ALL_SPLITS, None, None)
    assert get_split_texts(data, "selection") == get_paper_texts("dev", 277, slice(138))
    assert get_split_texts(data, "paper_test") == get_paper_texts("dev", 277, slice(138, None))
    assert get_split_texts(data, "dev") == data.eval_examples.texts[0] == [f"dev {row}" for row in range(277)]
    assert data.full_sizes == {"train": 2490, "dev": 277, "selection": 138, "paper_test": 139}
    assert len(load_task("rte", glue_directory, ("paper_test",), None, None).eval_examples) == 139


def test_selection_rows_are_removed_from_training_only_when_requested(glue_directory):
    data = load_task("sst2", glue_directory, ("selection", "paper_test"), None, None)
    assert get_split_texts(data, "selection") == get_paper_texts("train", 67_349, slice(1000))
    assert data.train.texts[0] == get_paper_texts("train", 67_349, slice(1000, None))
    assert len(data.train) == data.full_sizes["train"] == 66_349
    assert get_split_texts(data, "paper_test") == [f"dev {row}" for row in range(30)]
    assert len(load_task("sst2", glue_directory, ("dev", "paper_test"), None, None).train) == 67_349


def test_selection_uses_one_fifth_of_small_training_file(glue_directory):
    data = load_task("qnli", glue_directory, ("selection",), None, None)
    assert (len(data.train), len(data.eval_examples)) == (32, 8)
    assert data.full_sizes == {"train": 103_743, "selection": 1000}


def test_mnli_has_two_dev_splits_and_stores_each_row_once(glue_directory):
    data = load_task("mnli", glue_directory, ALL_SPLITS, None, None)
    assert (
        get_split_texts(data, "dev")
        == get_split_texts(data, "paper_test")
        == [f"dev_matched {row}" for row in range(4)]
    )
    assert (
        get_split_texts(data, "dev_mismatched")
        == get_split_texts(data, "selection")
        == [f"dev_mismatched {row}" for row in range(3)]
    )
    assert data.eval_examples.source_indices.tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert list(load_task("mnli", glue_directory, ("paper_test",), None, None).splits) == ["paper_test"]


def test_samples_are_fixed_and_nested(glue_directory):
    small, large = (load_task("rte", glue_directory, ALL_SPLITS, size, size) for size in (4, 20))
    assert small.train.source_indices.tolist() == [4, 34, 46, 47]
    assert set(small.train.texts[0]) < set(large.train.texts[0])
    assert all(set(get_split_texts(small, split)) <= set(get_split_texts(large, split)) for split in ALL_SPLITS)
    assert (len(large.train), len(large.eval_examples)) == (20, 20)
    assert sorted(get_split_texts(large, "selection") + get_split_texts(large, "paper_test")) == sorted(
        get_split_texts(large, "dev")
    )
    assert large.full_sizes == {"train": 2490, "dev": 277, "selection": 138, "paper_test": 139}


@pytest.mark.parametrize("limit", [1, 2, 25])
@pytest.mark.parametrize("name", ["rte", "qnli", "mnli", "sample"])
def test_sampled_split_is_nonempty_and_independent_of_other_splits(glue_directory, name, limit):
    combined = load_task(name, glue_directory, ALL_SPLITS, None, limit)
    assert set(np.concatenate(list(combined.splits.values()))) == set(range(len(combined.eval_examples)))
    for split in ALL_SPLITS:
        assert 1 <= len(get_split_texts(combined, split)) <= limit
        assert get_split_texts(combined, split) == get_split_texts(
            load_task(name, glue_directory, (split,), None, limit), split
        )


def test_unknown_task_error_suggests_closest_name(glue_directory):
    with pytest.raises(UserError, match="Did you mean 'sst2'"):
        load_task("sst-2", glue_directory, ALL_SPLITS, None, None)
