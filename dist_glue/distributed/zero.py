"""Every call into DeepSpeed, its private names included."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from torch import Tensor, nn

from dist_glue.distributed.accelerator import prepare_engine
from dist_glue.distributed.context import DistributedContext
from dist_glue.distributed.ds_config import get_offloaded
from dist_glue.distributed.flat_parameters import FlatParameters
from dist_glue.errors import DivergenceError, UserError
from dist_glue.methods.base import OptimizerFactory
from dist_glue.models.backbone import Block
from dist_glue.runtime.hardware import MAX_BUCKET_SIZE, MAX_SMALL_TENSOR_SIZE
from dist_glue.utils.collections import group_by

OPTIMIZER_STATE_KEYS = ("exp_avg", "exp_avg_sq")


def count_local_bytes(module: nn.Module) -> int:
    """Return the bytes of this rank's shards and unsharded tensors."""
    tensors: list[Any] = [*module.parameters(), *module.buffers()]
    shards = [tensor.ds_tensor for tensor in tensors if is_sharded(tensor)]
    return sum(tensor.numel() * tensor.element_size() for tensor in (*tensors, *shards))


def get_unsharded_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def get_unsharded_numel(parameter: Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


@contextmanager
def gather_parameters(parameters: Iterable[Any]) -> Iterator[None]:
    """Changes to the gathered values are discarded."""
    sharded = [parameter for parameter in parameters if is_sharded(parameter)]
    if sharded and sharded[0].is_cuda:
        sharded[0].all_gather_coalesced(sharded).wait()  # one collective, which only the stream waits for
    elif sharded:
        sharded[0].all_gather(sharded)  # synchronizes, but saves two copies of each tensor
    yield
    if sharded:
        sharded[0].partition(sharded)


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


class ZeroStrategy:
    def __init__(self, distributed: DistributedContext, config: dict[str, Any]) -> None:
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's calls
        # ZeRO never uses this operator, and building it needs a compiler and most of a minute.
        # Reading the attribute would probe every operator.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
        # DeepSpeed's copy of this group would have the backend's default timeout, and a second communicator.
        utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
        self.distributed, self._base_config = distributed, config
        self.stage: int = config["zero_optimization"]["stage"]
        try:
            deepspeed.DeepSpeedConfig(self.create_config())
        except (ValueError, AssertionError, TypeError) as error:
            raise UserError(f"DeepSpeed rejects its file: {' '.join(str(error).split())}") from None

    @property
    def offloaded(self) -> tuple[str, ...]:
        """Which of "optimizer" and "parameters" DeepSpeed keeps off the device."""
        return get_offloaded(self._base_config)

    def create_config(
        self, trainable_count: int = 0, max_grad_norm: float = 0.0, keep_gathered: bool = False
    ) -> dict[str, Any]:
        """Return the complete configuration. The trainer splits the batches, so DeepSpeed's batch size is 1."""
        overridden_keys = ("train_batch_size", "fp16", "bf16")
        config = {key: copy.deepcopy(value) for key, value in self._base_config.items() if key not in overridden_keys}
        config |= {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": max_grad_norm,
        }
        config |= {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
        config.setdefault("timers", {"throughput": {"enabled": False}})  # they synchronize the GPU
        zero = config["zero_optimization"]
        defaults = {
            "reduce_bucket_size": min(trainable_count + 10_000, MAX_BUCKET_SIZE),
            "stage3_param_persistence_threshold": MAX_SMALL_TENSOR_SIZE,
            "stage3_prefetch_bucket_size": MAX_BUCKET_SIZE,
        }
        zero |= {key: value for key, value in defaults.items() if zero.get(key, "auto") == "auto"}
        if keep_gathered:
            zero |= dict.fromkeys(
                ("stage3_param_persistence_threshold", "stage3_model_persistence_threshold"), trainable_count
            )
        zero["memory_efficient_linear"] = (
            False  # it replaces F.linear process-wide; our linears already save that memory
        )
        if self.distributed.device.type == "cpu":
            for offload in ("offload_param", "offload_optimizer"):
                zero.get(offload, {}).pop("pin_memory", None)
        return config

    def shard_module(self, module: nn.Module) -> None:
        if self.stage == 3:
            _make_contiguous(module)
            deepspeed.zero.Init(module=module, config_dict_or_path=self.create_config(), dtype=torch.float32)

    def assign_parameter(self, parameter: nn.Parameter, value: Tensor) -> None:
        """For use before an engine exists: afterwards its master copy of the weight would stay stale."""
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0), torch.no_grad():
            parameter.copy_(value)

    def install_gather_hooks(self, network: nn.Module) -> Any:
        """For a sharded network without trainable parameters. Return the engine that owns the hooks."""
        _make_contiguous(network)
        _gather_by_block(network)
        return prepare_engine(self.distributed.process_state, self.create_config(), network)


def _make_contiguous(module: nn.Module) -> None:
    """DeepSpeed can't broadcast a column-major weight."""
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()


def _gather_by_block(network: nn.Module) -> None:
    """One collective for each block. Its layers' weights are used in one matmul, outside their modules' hooks."""
    utils.set_z3_leaf_modules(network, [Block], raise_if_not_found=False)


class ZeroOptimizer:
    """The DeepSpeed engine that reduces, clips and applies the gradients of `module`."""

    def __init__(
        self,
        zero: ZeroStrategy,
        module: nn.Module,
        parameters: list[nn.Parameter],
        create_optimizer: OptimizerFactory,
        max_grad_norm: float,
        weight_decays: Sequence[float] = (),
    ) -> None:
        """`weight_decays` has a value for each of `parameters`, if any is nonzero."""
        self.distributed, self.stage, self.parameters = zero.distributed, zero.stage, parameters
        _make_contiguous(module)
        by_decay = group_by(range(len(weight_decays)), weight_decays.__getitem__)
        groups = [
            {"params": [parameters[index] for index in indices], "weight_decay": decay}
            for decay, indices in by_decay.items()
        ]
        self.optimizer = create_optimizer(groups or parameters)
        config = zero.create_config(
            sum(map(get_unsharded_numel, parameters)), max_grad_norm, keep_gathered=isinstance(module, FlatParameters)
        )
        if self.stage == 3:
            _gather_by_block(module)
        self.engine = prepare_engine(self.distributed.process_state, config, module, self.optimizer)
        self.engine.enable_backward_allreduce = self.stage > 0 or self.distributed.world_size > 1
        if len(groups) > 1:  # stages 1 and 2 look up every group's state once the first group has stepped
            self.initialize_state(0)

    def step(self, learning_rate: float | None, is_accumulation_boundary: bool) -> None:
        if learning_rate is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
        self.engine.step()
        if is_accumulation_boundary and not self.engine.was_step_applied():  # from stage 1 on, DeepSpeed skips it
            raise DivergenceError("the gradient is not finite")

    def gather_weight(self, parameter: nn.Parameter) -> Tensor:
        return utils.safe_get_full_fp32_param(parameter) if self.stage else parameter

    def gather_state(self, parameter: nn.Parameter, state_key: str) -> Tensor:
        if self.stage:
            return utils.safe_get_full_optimizer_state(parameter, state_key)
        state = self.optimizer.state[parameter]
        return state[state_key] if state_key in state else torch.zeros_like(parameter)

    def initialize_state(self, step: int) -> None:
        """A new optimizer has no state for `set_state` to write to."""
        wrapper = self.engine.optimizer
        if self.stage == 3:
            master_tensors = wrapper.fp32_partitioned_groups_flat
        else:
            master_tensors = wrapper.single_partition_of_fp32_groups if self.stage else self.parameters
        for tensor in master_tensors:
            state = {state_key: torch.zeros_like(tensor) for state_key in OPTIMIZER_STATE_KEYS}
            self.optimizer.state[tensor] = state | {"step": torch.tensor(float(step), device=tensor.device)}
        if self.stage in (1, 2):
            wrapper._hp_optimizer_states_linked = False
            wrapper._lazy_init_hp_params_optimizer_state()

    def set_state(self, parameter: nn.Parameter, state_key: str, value: Tensor) -> None:
        if self.stage == 0:
            self.optimizer.state[parameter][state_key].copy_(value)
        elif self.stage < 3:
            utils.safe_set_full_optimizer_state(parameter, value.to(self.distributed.device), state_key)
        else:
            utils.safe_set_local_optimizer_state(parameter, self._select_shard(value), state_key)

    @torch.no_grad()
    def set_master_weight(self, parameter: nn.Parameter, value: Tensor) -> None:
        """The next step starts from `value`."""
        if self.stage == 0:
            parameter.copy_(value)
        elif self.stage < 3:
            utils.safe_set_full_fp32_param(parameter, value)
        else:
            utils.safe_set_local_fp32_param(parameter, self._select_shard(value))

    def _select_shard(self, value: Tensor) -> Tensor:
        """Stage 3's setters of unsharded tensors fail on those that don't divide evenly."""
        padded = nn.functional.pad(value.flatten(), (0, -value.numel() % self.distributed.world_size))
        return padded.chunk(self.distributed.world_size)[self.distributed.rank].to(self.distributed.device)
