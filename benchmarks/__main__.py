"""Runs ours and the peer in turn on the same rows, on this machine's GPU or on one of its cores. Prints Markdown."""

import argparse
import os
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

MODULE_BY_SECTION = {
    **dict.fromkeys(("steps", "peaks", "epochs", "features", "seeds"), "speed"),
    **dict.fromkeys(("prediction", "encoder"), "prediction"),
    **dict.fromkeys(("ranks", "cached_ranks", "gathers", "traffic"), "ranks"),
    **dict.fromkeys(("overheads", "checksums", "long_files"), "overheads"),
    **dict.fromkeys(("variants", "grid"), "sweeps"),
    "memory": "memory",
    **dict.fromkeys(("streamed_memory", "streamed_time", "resident"), "streaming"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(MODULE_BY_SECTION)} (default: all)")
    parser.add_argument("--model", default="google-t5/t5-base")
    parser.add_argument("--large-model", default="google-t5/t5-large", help="of `memory` and the streamed sections")
    parser.add_argument("--data", default=os.environ.get("DIST_GLUE_DATA", "nyu-mll/glue"))
    parser.add_argument("--methods", help="separated by commas (default: all that train)")
    parser.add_argument("--task", help="of the comparisons with a peer (default: qqp, or mnli if synthetic)")
    parser.add_argument("--precision", default="auto", help="of our trainer")
    parser.add_argument("--cores", type=int, default=1, help="CPU cores for each side (default: 1)")
    parser.add_argument("--random-models", type=Path, metavar="DIR", help="keeps `resident`'s 28 GB of random weights")
    parser.add_argument("--synthetic", action="store_true", help="random weights and rows; downloads nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(MODULE_BY_SECTION):
        parser.error(f"unknown section {unknown.pop()}")
    os.environ.setdefault("OMP_NUM_THREADS", str(arguments.cores))

    import torch
    import transformers

    from benchmarks.harness import PEFT_METHODS, SIDE_METHODS, Harness
    from benchmarks.synthetic import create_random_glue, create_random_model
    from dist_glue.runtime.hardware import get_device_name

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cores = tuple(sorted(os.sched_getaffinity(0)))
    if not torch.cuda.is_available():
        os.sched_setaffinity(0, cores[-arguments.cores :])
    sections = arguments.sections or list(MODULE_BY_SECTION)
    with tempfile.TemporaryDirectory(prefix="dist-glue-benchmark-") as name:
        scratch_directory, models, data = Path(name), [arguments.model, arguments.large_model], arguments.data
        if arguments.synthetic:
            models = models if {"memory", "streamed_memory", "streamed_time"} & set(sections) else models[:1] * 2
            models = [create_random_model(model, scratch_directory) for model in models]
            data = create_random_glue(scratch_directory / "glue")
        methods = arguments.methods.split(",") if arguments.methods else (*SIDE_METHODS, *PEFT_METHODS)
        harness = Harness(*models, data, scratch_directory, arguments.precision, tuple(methods), cores)
        harness.task = arguments.task or ("mnli" if arguments.synthetic else "qqp")
        harness.model_directory = arguments.random_models
        print(
            f"{Path(arguments.model).name} on {get_device_name(harness.device)}, "
            f"torch {torch.__version__}, {harness.compute_dtype}, ours with --precision {harness.precision}"
        )
        for section in sections:
            if MODULE_BY_SECTION[section] == "ranks" and torch.cuda.device_count() == 1:
                print(f"\n`{section}` needs two GPUs.")
                continue
            getattr(import_module(f"benchmarks.{MODULE_BY_SECTION[section]}"), f"measure_{section}")(harness)


main()
