"""Fine-tune a text model on GLUE or on a custom file. Lists are separated by commas."""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dist_glue.cli import Parser, handle_user_errors, request_huge_pages
from dist_glue.config.settings import Settings, add_training_flags
from dist_glue.distributed.accelerate_settings import (
    find_accelerate_launcher,
    read_accelerate_settings,
)
from dist_glue.distributed.launch import detect_rank_info, is_first_rank
from dist_glue.distributed.signals import exit_with_launcher
from dist_glue.distributed.variants import resolve_variants
from dist_glue.errors import UserError
from dist_glue.methods.registry import METHODS_HELP
from dist_glue.runs.trackers import check_trackers_installed
from dist_glue.runtime.generator_lock import generator_lock
from dist_glue.utils.imports import pause_garbage_collection

# A launcher kills every rank when one exits, so the other ranks wait until the first has printed their common error.
ERROR_DELAY_SECONDS = 3
ACCELERATE_ERROR_DELAY_SECONDS = 60  # its settings are checked after torch is imported, which takes ranks unequal time


def run(settings: Settings) -> list[Path]:
    """On rank 0, return the directories of the job's finished runs. Calls from several threads are serialized."""
    with generator_lock:  # it also guards the process group
        variants = _resolve_launch_settings(settings)
        if read_accelerate_settings().use_cpu:
            os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed reads it on import

        with pause_garbage_collection():
            import torch  # only once the flags are known to be valid
            import torch._dynamo  # every optimizer imports it

            from dist_glue.distributed.context import initialize_distributed
            from dist_glue.training.sweep import run_sweep

        device = initialize_distributed(settings.timeout).device
        with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            return run_sweep(variants)


def _resolve_launch_settings(settings: Settings) -> list[Settings]:
    variants = resolve_variants(settings)
    detect_rank_info()  # rejects a launch that would train alone
    check_trackers_installed(settings.report_to)
    return variants


@handle_user_errors
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("train", __doc__, epilog=METHODS_HELP)
    add_training_flags(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it, beside LOCAL_RANK
    try:
        settings = Settings.from_values(vars(parser.parse_args(argv)) | {"local_rank": None})
        command = shlex.join(["dist-glue", "train", *(sys.argv[1:] if argv is None else argv)])
        settings = replace(settings, command=command)
        request_huge_pages(settings)
        _resolve_launch_settings(settings)
    except UserError:
        if is_first_rank():
            raise
        if os.environ.get("LOCAL_RANK") == "0":
            time.sleep(ERROR_DELAY_SECONDS)
            raise  # another node, which may lack a file that the first has
        time.sleep(ACCELERATE_ERROR_DELAY_SECONDS if find_accelerate_launcher() else ERROR_DELAY_SECONDS)
        sys.exit(2)
    exit_with_launcher()
    run(settings)


if __name__ == "__main__":
    main(None)
