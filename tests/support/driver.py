"""Runs a list of jobs on this rank, in one launch. A job's `fault` is [name, rank, step], injected before that step."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from unittest.mock import patch

import torch

from dist_glue import train
from dist_glue.config.settings import Settings
from dist_glue.distributed.signals import StopRequested
from dist_glue.training.trainer import Trainer

SPIKE_BYTES = 400 * 2**20


def raise_error(error):
    raise error


def fill_with_nan(group):
    next(iter(group.engines[0].trainable_tensors.values())).data.fill_(torch.nan)


FAULTS = {
    "spike": lambda _: torch.ones(SPIKE_BYTES, dtype=torch.uint8),
    "stop": lambda _: os.kill(os.getpid(), signal.SIGTERM),
    "die": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
    "stall": lambda _: time.sleep(600),
    "raise": lambda _: raise_error(ZeroDivisionError("a bug")),
    "out_of_memory": lambda _: raise_error(torch.OutOfMemoryError("CUDA out of memory")),
    "nan": fill_with_nan,
    "infinite_gradient": lambda group: group.engines[0].flat.gradients[:1].fill_(torch.inf),
}


def inject_fault(name, rank, step):
    run_step = Trainer._run_step

    def run_faulty_step(self):
        if (self.distributed.rank, self.step + 1) == (rank, step):
            FAULTS[name](self.group)
        return run_step(self)

    return patch.object(Trainer, "_run_step", run_faulty_step)


def run_case(case):
    """Return the directories of the job's finished runs, or None if a signal stopped it."""
    with ExitStack() as stack, suppress(StopRequested):
        if "fault" in case:
            stack.enter_context(inject_fault(*case.pop("fault")))
        return train.run(Settings.from_values(case))


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        run_case(case)
