"""Times the default for --train-file beside sentence-transformers with scikit-learn, each in a new process."""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

PEER_MODEL = "sentence-transformers/all-mpnet-base-v2"
PEER_INVERSE_PENALTY = 30  # about what cross-validation chooses for intents; the peer is spared the search


def read_columns(path: Path) -> tuple[list[str], list[str]]:
    with path.open(encoding="utf-8", newline="") as stream:
        texts, labels = zip(*list(csv.reader(stream))[1:], strict=True)
    return list(texts), list(labels)


def run_peer(arguments: argparse.Namespace) -> None:
    """Print the accuracy."""
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    model = SentenceTransformer(arguments.model or PEER_MODEL, model_kwargs={"dtype": arguments.peer_dtype})
    train_texts, train_labels = read_columns(arguments.train_file)
    eval_texts, eval_labels = read_columns(arguments.eval_file)
    # scikit-learn 1.10 renames `C`, and CUDA hosts have earlier releases.
    warnings.simplefilter("ignore", FutureWarning)
    regression = LogisticRegression(C=PEER_INVERSE_PENALTY, max_iter=1000).fit(model.encode(train_texts), train_labels)
    print(100 * regression.score(model.encode(eval_texts), eval_labels))


def time_module(*arguments: object) -> tuple[float, str]:
    """Return the seconds from start to exit, and the output."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - start_time, output


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classifier", description=__doc__)
    parser.add_argument("train_file", type=Path, help="a CSV file with a header, and the columns text and label")
    parser.add_argument("eval_file", type=Path)
    parser.add_argument("--model", help="for both sides, in place of our choice")
    parser.add_argument("--output", type=Path, help="a new directory that keeps our run")
    parser.add_argument("--peer-dtype", help=argparse.SUPPRESS)  # set in the peer's process
    arguments = parser.parse_args()
    if arguments.peer_dtype:
        return run_peer(arguments)

    import torch

    from benchmarks.harness import print_table
    from dist_glue.runs.records import RunRecord, list_run_directories
    from dist_glue.runtime.hardware import get_device_name, resolve_compute_dtype

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = str(resolve_compute_dtype("auto", device)).removeprefix("torch.")
    model_flags = ["--model", arguments.model] if arguments.model else []
    files = (arguments.train_file, arguments.eval_file)
    peer_seconds, peer_output = time_module("benchmarks.classifier", *files, *model_flags, "--peer-dtype", dtype)
    with tempfile.TemporaryDirectory(prefix="dist-glue-benchmark-") as name:
        output_directory = arguments.output or Path(name, "runs")
        flags = ["--train-file", files[0], "--eval-file", files[1], "--output", output_directory, *model_flags]
        seconds, output = time_module("dist_glue.train", *flags, "--cache-dir", Path(name, "cache"))
        (record,) = map(RunRecord.load, list_run_directories(output_directory))
    print(output, file=sys.stderr)
    score = next(metric.value for metric in record.metrics if metric.metric == "score")
    print_table(
        f"{files[0]} on {get_device_name(device)}, {torch.get_num_threads()} threads, {dtype}",
        ["", "Seconds", "Of the peer's", "Accuracy"],
        [
            ["Peer", f"{peer_seconds:.0f}", "1.00", f"{float(peer_output.split()[-1]):.1f}"],
            [f"Ours, on {record.model}", f"{seconds:.0f}", f"{seconds / peer_seconds:.2f}", f"{score:.1f}"],
        ],
    )


if __name__ == "__main__":
    main()
