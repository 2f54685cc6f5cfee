"""Runs jobs on this rank's GPU, real or simulated, and writes `observations<rank>.json` to each output directory.

Beside its settings a case may have a `defect` to inject, and for the simulated device `computes_values`.
"""

import json
import os
import sys
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from support import simulated_cuda

IS_SIMULATED = not torch.cuda.is_available()
if IS_SIMULATED:
    simulated_cuda.install()

from benchmarks.harness import Harness  # noqa: E402
from benchmarks.operations import OperationCounter  # noqa: E402
from benchmarks.peer import Peer  # noqa: E402
from dist_glue.data.packing import SequenceLayout  # noqa: E402
from dist_glue.distributed.flat_parameters import FlatParameters  # noqa: E402
from dist_glue.features.collation import Collator  # noqa: E402
from dist_glue.inference.export import export_run  # noqa: E402
from dist_glue.inference.options import InferenceOptions  # noqa: E402
from dist_glue.inference.saved_run import SavedRun  # noqa: E402
from dist_glue.methods.base import Network  # noqa: E402
from dist_glue.runtime.executors import CapturedCall, GraphExecutor  # noqa: E402
from dist_glue.training.trainer import Trainer  # noqa: E402
from support.driver import run_case  # noqa: E402

WORDS = ("the", "house", "and", "water", "good")


def wrap_attribute(owner, name, wrapper):
    """Patch `owner.name` with `wrapper(original, *args)`."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def inject_stale_mask():
    """Build the masks outside the graph, where a replay doesn't update them."""
    host_lengths = {}

    def collate_batch(original, *args, **kwargs):
        inputs = original(*args, **kwargs)
        host_lengths["latest"] = inputs.tensors["lengths"].to("cuda", non_blocking=True)
        host_lengths[len(host_lengths)] = host_lengths["latest"]  # a graph may still read it
        return inputs

    stack = ExitStack()
    stack.enter_context(wrap_attribute(Collator, "collate_batch", collate_batch))
    stack.enter_context(
        wrap_attribute(
            SequenceLayout, "__init__", lambda init, self, _, shape: init(self, host_lengths["latest"], shape)
        )
    )
    return stack


def inject_in_forward(change_output):
    return lambda: wrap_attribute(Network, "__call__", lambda forward, *args: change_output(forward(*args)))


def invalidate_capture(output):
    """Synchronize in a way that `torch.cuda.set_sync_debug_mode` doesn't detect."""
    event = torch.cuda.Event()
    event.record()
    event.synchronize()
    return output


DEFECTS = {
    "stale_mask": inject_stale_mask,
    "device_mismatch": inject_in_forward(lambda output: output + torch.zeros(output.shape)),
    "synchronization": inject_in_forward(lambda output: output + 0 * output.sum().item()),
    "invalid_capture": inject_in_forward(invalidate_capture),
    "small_device_tier": lambda: patch(
        "dist_glue.training.feature_preparation.compute_device_cache_budget", lambda *_: 60_000
    ),
    "no_device_tier": lambda: patch("dist_glue.training.feature_preparation.compute_device_cache_budget", lambda *_: 0),
    "graph_limit": lambda: patch("dist_glue.runtime.executors.MAX_GRAPHS_PER_FUNCTION", 1),
}


@contextmanager
def count_on_real_device(counts):
    with warnings.catch_warnings(record=True, action="always") as caught, OperationCounter() as counter:
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
    counts["operations"] += counter.counts.total()
    # With the counter active, a synchronization inside an operation is attributed to the counter's file.
    counts["synchronizations"] += sum("called a synchronizing" in str(warning.message) for warning in caught)


@contextmanager
def observe_steps(observations, counted_step):
    """Add each step's counts and gradients to `observations`."""
    counts = simulated_cuda.state.counts

    def count_step(run_step, trainer):
        initial_counts = counts.copy()
        is_counted = not IS_SIMULATED and trainer.step == counted_step
        with count_on_real_device(counts) if is_counted else nullcontext():
            result = run_step(trainer)
        observations["steps"].append(counts - initial_counts)
        return result

    def record_gradients(forward, flat):
        if observations["gradients"] is not None:
            with simulated_cuda.disable_modes() if IS_SIMULATED else nullcontext():
                observations["gradients"].append(flat.gradients.to("cpu", copy=True))
        return forward(flat)

    def count_call(name):
        return lambda original, *args: (original(*args), counts.update([name]))[0]

    with (
        wrap_attribute(Trainer, "_run_step", count_step),
        wrap_attribute(FlatParameters, "forward", record_gradients),
        wrap_attribute(GraphExecutor, "_capture", count_call("captures")),
        wrap_attribute(CapturedCall, "replay", count_call("replays")),
    ):
        initial_counts = counts.copy()
        yield
        observations["totals"] = counts - initial_counts


def predict_repeatedly(run_directory, case):
    """Texts of one batch shape but other lengths, so that the later calls replay; then a larger batch."""
    options = InferenceOptions(cuda_graphs=case.get("cuda_graphs"), stream_backbone=case.get("stream_backbone"))
    run = SavedRun(run_directory, options=options)
    probabilities = []
    for shift, row_count in enumerate((3, 3, 3, 40, 3, 3, 3)):
        texts = [" ".join(WORDS[: 1 + (row + shift) % 5]) for row in range(row_count)]
        probabilities += run.compute_probabilities((texts,) * len(run.task.prompts)).tolist()
        if shift == 5 and run.record.method == "lora":
            export_run(run, run_directory / "export")
    return probabilities


def count_peer_step(case):
    """Count the operations of the peer's second step on a padded batch, as "peer operations"."""
    device = torch.device("cuda", 0)
    peer = Peer(Harness(case["model"], "", "", Path(), "auto", (), (), device), case["method"])
    input_ids = torch.tensor([[5] * 9, [5] * 5 + [0] * 4], device=device)
    peer.train_step(input_ids, (input_ids != 0).long())
    simulated_cuda.state.counts["peer operations"] -= simulated_cuda.state.counts["operations"]
    peer.train_step(input_ids, (input_ids != 0).long())
    simulated_cuda.state.counts["peer operations"] += simulated_cuda.state.counts["operations"]


def run_and_observe(case):
    simulated_cuda.state.computes_values = case.pop("computes_values", True)
    defect, predicts, counted_step = case.pop("defect", None), case.pop("predicts", False), case.pop("counted_step", -1)
    observations = {"steps": [], "totals": Counter(), "gradients": [] if case.pop("records_gradients", False) else None}
    output_directory, log = Path(case["output"]), StringIO()
    try:
        with (
            simulated_cuda.simulate() if IS_SIMULATED else nullcontext(),
            redirect_stdout(log),
            redirect_stderr(log),
            DEFECTS[defect]() if defect else nullcontext(),
            observe_steps(observations, counted_step),
        ):
            if case.pop("counts_peer", False):
                count_peer_step(case)
                run_directories = None
            else:
                run_directories = run_case(case)
            if predicts and run_directories:
                observations["predictions"] = predict_repeatedly(run_directories[0], case)
    except Exception:
        observations["error"] = traceback.format_exc()
    output_directory.mkdir(parents=True, exist_ok=True)
    rank = os.environ.get("RANK", "0")
    if gradients := observations.pop("gradients"):
        save_file({str(step): tensor for step, tensor in enumerate(gradients)}, output_directory / f"gradients{rank}")
    (output_directory / f"observations{rank}.json").write_text(json.dumps(observations | {"log": log.getvalue()}))


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        run_and_observe(case)
