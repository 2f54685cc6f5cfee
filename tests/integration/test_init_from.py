"""--init-from. A learning rate near zero leaves the new run at the weights that it started from."""

import shutil

import numpy as np
import pytest
from support.launching import EXACT, launch
from support.outputs import get_only_run, read_losses
from support.task_files import write_topic_file

from dist_glue import api
from dist_glue.errors import UserError

TEXTS = (["the cat runs", "a dog sleeps under the river", "film is green moon"],)
UNCHANGED = {"lr": 1e-12, "max_steps": 1}


@pytest.fixture
def train_animals(tmp_path):
    def train(name, animals, **settings):
        path = write_topic_file(tmp_path / f"{name}.jsonl", 60, animals=animals)
        defaults = EXACT | {"calibrate": False, "ensemble": False, "max_steps": 4, "lr": 0.02}
        return api.train(**defaults | settings, train_file=path, output=tmp_path / name)[0]

    return train


def compute_log_odds(run, first, second):
    probabilities, classes = run.compute_probabilities(TEXTS), run.task.objective.classes
    return np.log(probabilities[:, classes.index(first)] / probabilities[:, classes.index(second)])


@pytest.mark.parametrize(
    ("family", "method", "names"),
    [
        ("bert", "lora", ("cat", "moon", "dog")),
        ("llama", "full", ("cat", "moon", "dog")),
        ("bert", "mp-ismoe-sherl", ("cat", "moon", "dog")),
        ("t5", "sherl", ("cat", "moon", "dog")),  # label tokens
        ("t5", "prompt", ("cat", "moon", "dog")),  # trained rows of label tokens
        ("t5", "lst", ("cat one", "cat two", "cat six")),  # class vectors
        ("t5", "lora", ("cat one", "moon", "cat two")),  # label tokens, then class vectors
    ],
)
def test_known_classes_keep_their_odds_and_the_first_run_is_not_needed(
    train_animals, create_tiny_backbone, tiny_model, family, method, names
):
    model = tiny_model if family == "t5" else create_tiny_backbone(family)
    first = train_animals("first", names[:2], model=model, method=method)
    contents = {path: path.read_bytes() for path in first.folder.iterdir()}
    second = train_animals("second", names, init_from=first.folder.parent, **UNCHANGED)
    fresh = train_animals("fresh", names, model=model, method=method, **UNCHANGED)
    assert (second.record.method, second.record.overrides["init_from"]) == (method, first.record.run_id)
    assert {path: path.read_bytes() for path in first.folder.iterdir()} == contents
    expected = compute_log_odds(first, *names[:2])
    shutil.rmtree(first.folder)
    assert compute_log_odds(second, *names[:2]) == pytest.approx(expected, abs=1e-3)
    assert compute_log_odds(fresh, *names[:2]) != pytest.approx(expected, abs=1e-2)
    assert second.task.objective.classes == tuple(sorted(names))


def test_saved_run_is_accepted_and_its_directory_is_not_written_to(train_animals, create_tiny_backbone, tmp_path):
    first = train_animals("first", ("cat", "dog"), model=create_tiny_backbone("bert"))
    second = train_animals("second", ("cat", "dog"), init_from=first)
    assert second.record.overrides["init_from"] == first.record.run_id
    for output in (first.folder, first.folder / "next"):
        with pytest.raises(UserError, match="is in the run that --init-from reads"):
            api.train(init_from=first, train_file=tmp_path / "second.jsonl", output=output)


def test_ensemble_remembers_rows_that_the_second_file_lacks(create_tiny_backbone, tmp_path):
    files = {count: write_topic_file(tmp_path / f"{count}.jsonl", count, seed=count) for count in (2500, 9, 500)}
    settings = {"eval_file": files[500], "output": tmp_path / "runs", "calibrate": False, "max_steps": 2}
    model = create_tiny_backbone("llama")
    first, fresh = (api.train(model=model, train_file=files[count], **settings)[0] for count in (2500, 9))
    (second,) = api.train(init_from=first.folder, train_file=files[9], **settings)
    assert second.scores["dev"]["score"] > max(first.scores["dev"]["score"] - 5, fresh.scores["dev"]["score"] + 10)


def test_two_sharded_ranks_start_from_the_same_weights(train_animals, create_tiny_backbone, tmp_path):
    first = train_animals("first", ("cat", "dog"), model=create_tiny_backbone("bert"), method="full")
    expected = train_animals("second", ("cat", "dog", "moon"), init_from=first.folder, lr=1e-3)
    case = EXACT | {"calibrate": False, "max_steps": 4, "lr": 1e-3, "zero": 3, "init_from": first.folder}
    launch(2, [case | {"train_file": tmp_path / "second.jsonl", "output": tmp_path / "ranks"}])
    assert read_losses(get_only_run(tmp_path / "ranks")) == pytest.approx(read_losses(expected.folder), rel=1e-3)


def test_incompatible_flags_are_rejected(train_animals, create_tiny_backbone):
    animals = ("cat", "dog")
    first = train_animals("first", animals, model=create_tiny_backbone("bert"), method="lora", set="rank=2")
    for settings, message in (
        ({"method": "adapter", "set": []}, "is a run of lora, so it can't start adapter"),
        ({"set": "rank=4"}, "has rank=2, which --set can't change"),
        ({"recipe": "paper"}, "needs --recipe default"),
        ({"model": create_tiny_backbone("roberta")}, "trained on other weights"),
    ):
        with pytest.raises(UserError, match=message):
            train_animals("second", animals, init_from=first.folder, **settings)
    assert train_animals("second", animals, init_from=first.folder).record.settings["options"]["rank"] == 2
