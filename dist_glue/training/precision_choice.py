"""What `--precision` resolves to for a run: its compute dtype, and whether its frozen backbone is in int8."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch

from dist_glue.distributed.context import DistributedContext
from dist_glue.errors import UserError
from dist_glue.methods.registry import is_custom_method
from dist_glue.models import int8_check
from dist_glue.models.int8_format import has_int8_kernels
from dist_glue.runs.records import BACKBONE_PRECISION_KEY, COMPUTE_DTYPE_KEY
from dist_glue.runtime import hardware
from dist_glue.training.experiment import Experiment
from dist_glue.training.run import Run
from dist_glue.utils.console import Console

MIN_ROW_COUNT = 64  # on fewer rows, the check takes longer than int8 saves


@dataclass
class PrecisionChooser:
    distributed: DistributedContext
    console: Console
    _results_by_fingerprint: dict[Hashable, bool] = field(default_factory=dict)

    def resolve_precision(self, runs: list[Run], default_dtype: torch.dtype) -> tuple[torch.dtype, bool]:
        """A collective. `runs` are in the same state. If they are resumed, they keep their precision."""
        first = runs[0]
        if not first.state.step and self._selects_int8(first.experiment):
            for run in runs:
                run.record.hardware[BACKBONE_PRECISION_KEY] = "int8"
        if first.record.uses_int8 and not has_int8_kernels(self.distributed.device):
            raise UserError(
                f"{first.directory} trains in int8, which needs an x86 CPU with AVX2. Resume it on one, or start a "
                "new run in another --output"
            )
        return self._resolve_compute_dtype(first, default_dtype), first.record.uses_int8

    def _resolve_compute_dtype(self, run: Run, default_dtype: torch.dtype) -> torch.dtype:
        """Return rank 0's, or the one with which `run` started."""
        device = self.distributed.device
        precision = "bf16" if run.record.hardware[COMPUTE_DTYPE_KEY] == str(torch.bfloat16) else "fp32"
        try:
            compute_dtype = hardware.resolve_compute_dtype(precision, device)
        except UserError:
            raise UserError(
                f"{run.directory} trains in bf16, which {hardware.get_device_name(device)} lacks. Resume it on "
                "another device, or start a new run with --precision fp32"
            ) from None
        if compute_dtype != default_dtype:
            self.console.log_info(f"Keeping the {precision} matmuls that the run started with")
        return compute_dtype

    def _selects_int8(self, experiment: Experiment) -> bool:
        """The backbone is checked once for each task."""
        recipe, data, distributed = experiment.recipe, experiment.data, self.distributed
        if recipe.precision != "auto":
            return recipe.precision == "int8"
        # A custom method may read the frozen weights as floats, and other sizes of weight are an explicit choice.
        if is_custom_method(experiment.method_name) or recipe.backbone_bits != 16:
            return False
        is_slower = not int8_check.is_int8_faster(experiment.pretrained.backbone, distributed.device)
        if len(data.train) + len(data.eval_examples) < MIN_ROW_COUNT or distributed.reduce_any(is_slower):
            return False
        if (key := (experiment.pretrained, experiment.data_fingerprint)) not in self._results_by_fingerprint:
            is_accurate = distributed.is_main_process and self._check_accuracy(experiment)
            self._results_by_fingerprint[key] = distributed.broadcast(is_accurate)
        return self._results_by_fingerprint[key]

    def _check_accuracy(self, experiment: Experiment) -> bool:
        train, pretrained = experiment.data.train, experiment.pretrained
        sample = train.select_rows(np.random.RandomState(0).permutation(len(train))[: int8_check.ROW_COUNT])
        dataset = pretrained.encode_texts(experiment.task, sample.texts, int8_check.MAX_LENGTH, "longest")
        error = int8_check.compute_int8_error(pretrained, dataset)
        is_accurate = error <= int8_check.MAX_ERROR  # false for NaN, which identical rows give
        self.console.log_info(
            f"{experiment.task.name}: the frozen backbone {'runs' if is_accurate else 'does not run'} in int8, which "
            f"changes its outputs on {len(dataset)} training rows by {error:.0%} of their spread "
            f"(the limit is {int8_check.MAX_ERROR:.0%})"
        )
        return is_accurate
