"""The bytes that each ZeRO stage stores on a device, and sends in a step. docs/sharding.md derives these."""

from dataclasses import dataclass

# Up to this fraction of the backbone's parameters, the trainable tensors are one flat parameter at every stage.
MAX_FLAT_FRACTION = 0.1


@dataclass(frozen=True)
class ParameterSizes:
    """In bytes, before sharding."""

    trainable: int
    frozen: int  # that stage 3 shards
    replicated: int  # frozen, and unsharded at every stage
    is_flat: bool  # whether the trainable tensors form one flat parameter, unsharded like its gradient


@dataclass(frozen=True)
class Sharding:
    stage: int
    world_size: int
    offload_optimizer: bool = False
    offload_parameters: bool = False

    def count_weight_bytes(self, sizes: ParameterSizes) -> float:
        if self.stage < 3:
            return sizes.trainable + sizes.frozen + sizes.replicated
        shard_bytes = 0 if self.offload_parameters else (sizes.trainable + sizes.frozen) / self.world_size
        return shard_bytes + sizes.replicated + sizes.trainable * sizes.is_flat

    def count_training_state_bytes(self, sizes: ParameterSizes) -> float:
        """Gradients, Adam's two state tensors, and from stage 1 on the optimizer's master copy of its shard."""
        if self.stage == 0:
            return 3 * sizes.trainable
        shard_bytes = 0 if self.offload_optimizer else 4 * sizes.trainable / self.world_size
        return shard_bytes + sizes.trainable * (self.stage == 1 or sizes.is_flat)

    def count_sent_bytes(self, sizes: ParameterSizes, micro_batch_count: int, backbone_gather_count: float) -> float:
        """A gather or a reduce-scatter sends (ranks - 1) / ranks of a tensor, and an all-reduce twice that."""
        reduction_count = 1 if sizes.is_flat else micro_batch_count
        if self.stage == 3:
            gather_count = 1 if sizes.is_flat else backbone_gather_count
            payload_bytes = (reduction_count + gather_count) * sizes.trainable + backbone_gather_count * sizes.frozen
        else:
            payload_bytes = (2, 3, 2 * reduction_count + 1)[self.stage] * sizes.trainable
        return payload_bytes * (self.world_size - 1) / self.world_size


def choose_stage(sizes: ParameterSizes, rank_count: int, device_bytes: int) -> tuple[int, str]:
    """Return the lowest stage that leaves half of `device_bytes` to activations, and the reason for it."""
    if rank_count == 1:
        return 0, "one rank has nothing to shard"
    needed_bytes = [
        sharding.count_weight_bytes(sizes) + sharding.count_training_state_bytes(sizes)
        for sharding in (Sharding(stage, rank_count) for stage in range(3))
    ]
    limit = f"half of a device's {device_bytes / 2**30:.3g} GiB"
    for stage, size in enumerate(needed_bytes):
        if size <= device_bytes / 2:
            return stage, f"the fastest stage whose weights and optimizer state, {size / 2**30:.3g} GiB, fit {limit}"
    return 3, f"at lower stages, weights and optimizer state of {min(needed_bytes) / 2**30:.3g} GiB exceed {limit}"
