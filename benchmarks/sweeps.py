"""The cost of a sweep's variants, and of planning a large grid."""

import shutil
from functools import partial
from unittest.mock import patch

from benchmarks.harness import Harness, print_table
from dist_glue.training.sweep import Sweep


def measure_variants(harness: Harness) -> None:
    job = {"method": "sherl", "tasks": harness.task, "epochs": 1, "max_train_examples": 1000, "max_eval_examples": 200}

    def measure_job(**grid: object) -> float:
        shutil.rmtree(harness.cache_directory, ignore_errors=True)
        return harness.measure_seconds(partial(harness.run_job, **job, **grid))

    harness.run_job(**job | {"max_train_examples": 4, "max_eval_examples": 4})  # imports, and reads the weights once
    one, six = measure_job(), measure_job(lr="1e-3,3e-3", sweep={"set.width": [48, 96, 192]})
    row = [f"{one:.1f}", f"{six:.1f}", f"{six / one:.2f}x"]
    print_table(f"SHERL for an epoch of 1,000 rows of {harness.task}", ["One variant, s", "Six", "Ratio"], [row])


def measure_grid(harness: Harness) -> None:
    """From the settings to the list of runs, with reading the tasks and hashing the model."""

    def measure_planning(rate_count: int) -> list[str]:
        job = {"method": "sherl,adapter", "tasks": "cola,mrpc,rte,stsb", "seeds": list(range(5))}
        sweep = {"lr": [1e-4 * (1 + index) for index in range(rate_count)], "set.width": [16, 32, 48, 96, 192]}
        with patch.object(Sweep, "run", lambda sweep: [run_counts.append(len(sweep.runs))]):
            seconds = harness.measure_seconds(partial(harness.run_job, **job, sweep=sweep))
        return [f"{run_counts[-1]:,}", f"{seconds:.1f}"]

    run_counts: list[int] = []
    measure_planning(1)  # imports the libraries
    print_table("Planning a grid", ["Runs", "Seconds"], map(measure_planning, (5, 50)))
