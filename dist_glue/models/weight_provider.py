"""Where a block's weights are between its uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from dist_glue.models.weight_formats import StoredWeight

if TYPE_CHECKING:
    from dist_glue.models.weight_loader import WeightLoader


class DeferredWeight(Protocol):
    """A frozen weight that is loaded onto the device when it is used."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def load_weight(self) -> StoredWeight: ...

    def select_rows(self, indices: Tensor) -> tuple[StoredWeight, Tensor]:
        """Return the distinct rows at `indices`, and each index's position among them."""


class WeightProvider:
    """The interface, and its implementation for weights that stay resident on `device`."""

    is_resident = True  # whether weights keep their addresses, as a CUDA graph requires
    deferred_bytes = 0  # of all the weights that `defer_weight` has accepted
    buffer_bytes = 0  # the most of them that is on the device at once

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")

    def build_block[M: nn.Module](self, create_module: Callable[[], M]) -> M:
        """Build a block or the embedding, whose weights need to be on the device only while it runs."""
        return self.move_module(create_module())

    def move_module[M: nn.Module](self, module: M) -> M:
        """For a module that stays on the device."""
        return module if self.device.type == "cpu" else module.to(self.device)

    def defer_weight(self, loader: "WeightLoader", name: str) -> DeferredWeight | None:
        """Return None if the caller is to load the frozen weight `name` now."""
        return None

    def gather_parameters(self, module: nn.Module) -> AbstractContextManager:
        """Make the weights of `module` readable within the context, and release them after it."""
        return nullcontext()

    def requires_forward(self, has_rows: bool) -> bool:
        """Return whether this rank must run the backbone. A sharded backbone runs on all ranks or on none."""
        return has_rows
