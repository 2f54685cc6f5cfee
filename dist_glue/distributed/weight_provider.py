"""Weights that ZeRO-3 shards across the ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import nn

from dist_glue.distributed.zero import ZeroStrategy, gather_parameters
from dist_glue.models.streaming import create_local_provider
from dist_glue.models.weight_provider import WeightProvider


class ShardedWeightProvider(WeightProvider):
    is_resident = False

    def __init__(self, zero: ZeroStrategy) -> None:
        super().__init__(zero.distributed.device)
        self.zero = zero

    def build_block[M: nn.Module](self, create_module: Callable[[], M]) -> M:
        """It is sharded at once, so that a rank holds at most one unsharded block."""
        self.zero.shard_module(module := super().build_block(create_module))
        return module

    def gather_parameters(self, module: nn.Module) -> AbstractContextManager:
        return gather_parameters(module.parameters())

    def requires_forward(self, has_rows: bool) -> bool:
        return self.zero.distributed.reduce_any(has_rows)


def create_weight_provider(zero: ZeroStrategy, streams_backbone: bool) -> WeightProvider:
    """Each rank streams from its own files, so a streamed backbone is not sharded at any stage."""
    if zero.stage == 3 and not streams_backbone:
        return ShardedWeightProvider(zero)
    return create_local_provider(zero.distributed.device, streams_backbone)
