"""Writes a finished and a stopped run of each case, in the current format:

    PYTHONPATH=tests python tests/formats/create_fixtures.py /tmp/dist-glue-fixtures

Stored fixtures are never regenerated: a new format gets a new directory, with cases for what it adds. Each directory's
`cases.json` has its settings.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from support.driver import run_case

from dist_glue.api import load

TEXTS = ["the film was good", "not a bit of it", "I was in the room and it was not the best of the day"]
COMMON = {"model": "backbone", "max_steps": 5, "batch_size": 4, "lr": 0.01, "dropout": 0, "precision": "fp32"}
SAMPLE = COMMON | {"tasks": "sample", "max_train_examples": 8, "splits": "dev"}
PAPER = SAMPLE | {"recipe": "paper", "warmup_steps": 1, "set": "width=4"}
JOBS = {
    "normalized-unipt": PAPER | {"method": "unipt"},
    "chained-lst": PAPER | {"method": "lst"},
    "prompt-head": SAMPLE | {"method": "prompt", "set": "length=3"},
}
T5_DIRECTORY = Path(__file__).absolute().parent / "2/methods/backbone"
STOP_STEP = 3


def main():
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    shutil.copytree(T5_DIRECTORY, "backbone")
    cases = {}
    for name, job in JOBS.items():
        job = job | {"max_eval_examples": 4, "cache_dir": "cache"}
        (finished,) = run_case(job | {"output": "finished", "cache_gb": 0})
        run_case(job | {"output": "stopped", "cache_gb": 0, "fault": ["stop", 0, STOP_STEP]})
        run = load(finished)
        dataset = run.encode_rows([(text,) for text in TEXTS])
        dataset.unreadable_rows[:] = False  # the backbone's small vocabulary lacks most characters
        columns = run.predict_dataset(dataset)
        predictions = list(zip(columns["prediction"], map(float, columns["probability"]), strict=True))
        cases[name] = {"settings": job, "run": finished.name, "predictions": predictions}
    Path("cases.json").write_text(json.dumps({"texts": TEXTS, "stop_step": STOP_STEP, "cases": cases}, indent=1))
    for pattern in ("*.lock", "events.*"):
        for path in Path().rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    main()
