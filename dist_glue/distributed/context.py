"""The job's process group: its initialization, and the control messages between ranks."""

import atexit
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from dist_glue.distributed.accelerate_settings import read_accelerate_settings
from dist_glue.distributed.accelerator import create_process_state
from dist_glue.distributed.launch import RankInfo, detect_rank_info, has_launcher_thread_limit
from dist_glue.distributed.messages import decode_message, encode_message
from dist_glue.distributed.rendezvous import create_store, find_interface
from dist_glue.errors import UserError
from dist_glue.runtime.hardware import check_gpu_architecture

# A collective that times out aborts the healthy rank, so the watchdog gets this long to report the stalled one first.
BACKEND_TIMEOUT_MARGIN = timedelta(seconds=60)


@dataclass(frozen=True)
class DistributedContext:
    rank_info: RankInfo
    process_state: PartialState
    store: dist.Store
    control_group: Any  # a gloo group, so that small messages never wait for a GPU

    @property
    def rank(self) -> int:
        return self.process_state.process_index

    @property
    def world_size(self) -> int:
        return self.process_state.num_processes

    @property
    def device(self) -> torch.device:
        return self.process_state.device

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def count_collectives(self) -> int:
        """Count the collectives that this rank has started. A stalled rank has started fewer than the others."""
        return sum(group._get_sequence_number_for_group() for group in (dist.group.WORLD, self.control_group))  # type: ignore[union-attr]

    def all_gather_scalars(self, *values: float) -> Tensor:
        """Return every rank's `values`, with shape [ranks, values]."""
        table = torch.zeros(self.world_size, len(values), dtype=torch.float64)
        table[self.rank] = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(table, group=self.control_group)
        return table

    def sum_over_ranks(self, vector: Tensor) -> Tensor:
        return self.all_gather_scalars(*vector.tolist()).sum(0)

    def reduce_any(self, condition: bool) -> bool:
        return bool(self.all_gather_scalars(condition).any())

    def barrier(self) -> None:
        self.all_gather_scalars(0)

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, whose type must be one that `encode_message` accepts."""
        if self.world_size == 1:
            return [value]
        message = encode_message(value)
        max_size = int(self.all_gather_scalars(len(message)).max())
        messages = [torch.empty(max_size, dtype=torch.uint8) for _ in range(self.world_size)]
        dist.all_gather(
            messages, torch.nn.functional.pad(message, (0, max_size - len(message))), group=self.control_group
        )
        return [decode_message(message) for message in messages]

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's `value`, whose type must be one that `encode_message` accepts."""
        if self.world_size == 1:
            return value
        if self.is_main_process:
            message = encode_message(value)
            self.all_gather_scalars(len(message))
        else:
            message = torch.empty(int(self.all_gather_scalars(0)[0]), dtype=torch.uint8)
        dist.broadcast(message, 0, group=self.control_group)
        return value if self.is_main_process else decode_message(message)


_contexts: list[DistributedContext] = []


def initialize_distributed(timeout: float) -> DistributedContext:
    """A process joins once, and later jobs in it use the same group."""
    if not _contexts:
        _contexts.append(_create_context(detect_rank_info(), timedelta(seconds=timeout)))
    _export_local_rank(_contexts[0].rank_info, _contexts[0].device)
    if _contexts[0].device.type == "cuda":
        torch.cuda.set_device(_contexts[0].device)  # the current device is thread-local
    return _contexts[0]


def _export_local_rank(rank_info: RankInfo, device: torch.device) -> None:
    os.environ["LOCAL_RANK"] = str(device.index if device.type == "cuda" else rank_info.local_rank)  # for DeepSpeed


def _create_context(rank_info: RankInfo, timeout: timedelta) -> DistributedContext:
    accelerate_settings = read_accelerate_settings()
    device = torch.device("cpu") if accelerate_settings.use_cpu else _select_device(rank_info)
    backend = "nccl" if device.type == "cuda" else "gloo"
    _export_local_rank(rank_info, device)
    try:
        store = create_store(rank_info, timeout)
        if interface := find_interface(rank_info, store):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if rank_info.is_single_host:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        _wait_for_ranks(rank_info, store)
        ranks = {"rank": rank_info.rank, "world_size": rank_info.world_size}
        backend_timeout = timeout + BACKEND_TIMEOUT_MARGIN
        dist.init_process_group(backend, store=dist.PrefixStore("job", store), timeout=backend_timeout, **ranks)  # type: ignore[arg-type]
        control_group = dist.new_group(backend="gloo", timeout=backend_timeout)
    except (OSError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"rank {rank_info.rank} could not join {rank_info.master}:{rank_info.port}: {reason}") from None
    atexit.register(dist.destroy_process_group)  # without it, gloo sometimes aborts at exit
    distributed = DistributedContext(rank_info, create_process_state(device, backend), store, control_group)
    _set_thread_count(distributed, accelerate_settings.num_cpu_threads_per_process)
    return distributed


def _set_thread_count(distributed: DistributedContext, requested_count: int | None) -> None:
    """Without `requested_count` or OMP_NUM_THREADS, ranks that run on the same cores divide them."""
    affinity = sorted(os.sched_getaffinity(0))
    cores = (socket.gethostname(), affinity)
    rank_count = distributed.all_gather(cores).count(cores)
    if requested_count:
        torch.set_num_threads(requested_count)
    elif has_launcher_thread_limit():
        core_count = min(len(affinity), psutil.cpu_count(logical=False) or len(affinity))  # torch's default
        torch.set_num_threads(max(1, core_count // rank_count))
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // rank_count))


def _wait_for_ranks(rank_info: RankInfo, store: dist.Store) -> None:
    """This uses the store's timeout, which is shorter than the backend's."""
    store.set(f"joined{rank_info.rank}", "")
    store.wait([f"joined{rank}" for rank in range(rank_info.world_size)])


def _select_device(rank_info: RankInfo) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Slurm may expose only one GPU to each task.
    has_exclusive_gpu = torch.cuda.device_count() == 1 and "SLURM_LOCALID" in os.environ
    index = 0 if has_exclusive_gpu else rank_info.local_rank
    if index >= torch.cuda.device_count():
        raise UserError(
            f"this host has {torch.cuda.device_count()} GPUs, too few for its ranks. Start one rank for each"
        )
    check_gpu_architecture(torch.device("cuda", index))
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
