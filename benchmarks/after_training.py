"""Times what follows training, through the command and through Python, at two sizes of synthetic rows."""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

from benchmarks.classifier import time_module
from benchmarks.harness import print_table
from dist_glue import api

TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "card refund late account money transfer fee bank lost new pin cash phone app rate limit".split()  # noqa: SIM905
CLASS_COUNT = 77
STEP_COUNT = 20


def create_backbone(directory: Path) -> str:
    """It is tiny, so that the time of everything else shows."""
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    transformers.BertModel(config).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(directory)
    return str(directory)


def create_rows(row_count: int, seed: int) -> pd.DataFrame:
    indices = np.random.default_rng(seed).integers(len(WORDS), size=(row_count, 10))
    texts = [" ".join(row) for row in np.array(WORDS)[indices]]
    return pd.DataFrame({"text": texts, "label": [f"class {row % CLASS_COUNT}" for row in range(row_count)]})


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        function()
    return time.perf_counter() - start_time


def measure_size(model: str, directory: Path, row_count: int) -> dict[str, float]:
    """Return the seconds of each operation."""
    frame, path, runs = create_rows(row_count, seed=1), directory / "rows.csv", directory / "runs"
    frame.to_csv(path, index=False)
    # Two short runs on a fixed file, scored on `row_count` rows.
    settings = {"model": model, "max_steps": STEP_COUNT, "calibrate": False, "cache_gb": 0, "output": runs}
    time_call(lambda: api.train(train_file=create_rows(1000, seed=0), eval_file=path, method="probe,sherl", **settings))
    run = api.load(next(runs.glob("*_sherl_*")))
    run.predict(["card"])

    def time_command(*arguments: object) -> float:
        return time_module("dist_glue", *arguments)[0]

    continued = {"init_from": run.folder, "max_steps": STEP_COUNT, "cache_gb": 0}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in continued.items()]
    predict_flags = ["--input", path, "--output", directory / "out.csv", "--all-probabilities"]
    return {
        "`evaluate`": time_command("evaluate", run.folder, "--input", path),
        "`SavedRun.evaluate`, a DataFrame": time_call(lambda: run.evaluate(frame)),
        "`predict --all-probabilities`": time_command("predict", run.folder, *predict_flags),
        "`SavedRun.predict`, the same": time_call(lambda: run.predict(frame, all_probabilities=True)),
        "`train --init-from`": time_command("train", *flags, "--train-file", path, "--output", directory / "command"),
        "`train(init_from=…)`, a DataFrame": time_call(
            lambda: api.train(train_file=frame, output=directory / "api", **continued)
        ),
        "`report`, two runs": time_command("report", runs),
        "`export --format onnx`": time_command("export", run.folder, "--format=onnx", "--output", directory / "onnx"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.after_training", description=__doc__)
    parser.add_argument("row_counts", nargs="*", type=int, default=[1000, 100_000])
    row_counts = parser.parse_args().row_counts
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="dist-glue-benchmark-") as name:
        model = create_backbone(Path(name, "model"))
        results = [measure_size(model, Path(tempfile.mkdtemp(dir=name)), row_count) for row_count in row_counts]
    print_table(
        "Seconds",
        ["", *(f"{row_count:,} rows" for row_count in row_counts), "Ratio"],
        (
            [name, *(f"{each[name]:.2f}" for each in results), f"{results[-1][name] / results[0][name]:.1f}"]
            for name in results[0]
        ),
    )


if __name__ == "__main__":
    main()
