"""The resources with which an experiment trains."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_glue.data.encoding import TokenizedDataset
from dist_glue.distributed.context import DistributedContext
from dist_glue.distributed.signals import StopRequested, stop_request
from dist_glue.distributed.zero import ZeroStrategy
from dist_glue.errors import UserError
from dist_glue.planning.memory_choice import MemoryChoice
from dist_glue.runs.memory import MemoryMeter
from dist_glue.training.experiment import Experiment
from dist_glue.utils.console import Console


@dataclass(frozen=True)
class TrainingContext:
    experiment: Experiment
    distributed: DistributedContext
    zero: ZeroStrategy
    console: Console
    meter: MemoryMeter
    cache_groups: tuple[int, ...]  # of each rank
    train_dataset: TokenizedDataset
    eval_dataset: TokenizedDataset
    class_name_dataset: TokenizedDataset | None  # for an ensemble
    compute_dtype: torch.dtype
    memory: MemoryChoice
    uses_graphs: bool
    uses_int8: bool

    @property
    def max_tokens(self) -> int:
        return self.memory.plan.max_tokens

    def raise_if_stop_requested(self) -> None:
        """A collective."""
        if signal_number := int(self.distributed.all_gather_scalars(stop_request.signal_number).max()):
            raise StopRequested(signal_number)

    def require_keys(self, tensors: Mapping[str, Tensor], keys: Iterable[str]) -> None:
        """`tensors` is a group of rank 0's checkpoint."""
        if self.distributed.is_main_process and (missing := [key for key in keys if key not in tensors]):
            raise UserError(
                f"the checkpoint of {self.experiment.method_name} on {self.experiment.task.name} lacks the key "
                f"{missing[0]!r}. Delete it to resume from the one before"
            )
