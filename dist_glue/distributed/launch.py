"""Determines this process's rank and the rendezvous address from the launcher that started it."""

import json
import os
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import psutil

from dist_glue.distributed.accelerate_settings import find_accelerate_launcher, read_launch_options
from dist_glue.errors import UserError

LOOPBACK = "127.0.0.1"
MAX_ADDRESS_BYTES = 1024
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    is_single_host: bool = True
    master: str = LOOPBACK
    port: int = 0


def is_first_rank() -> bool:
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") == "0"


@cache
def get_launcher_pid() -> int | None:
    """Return the parent's pid if it is a launcher. A job started directly may outlive its shell."""
    has_launcher = any(name in os.environ for name in _RANK_VARIABLES) or find_accelerate_launcher() is not None
    return os.getppid() if has_launcher else None


def has_launcher_thread_limit() -> bool:
    """Whether OMP_NUM_THREADS=1 is the default of accelerate or torchrun, and not the user's setting."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    with suppress(psutil.Error):
        # A process's `environ` is the one that it started with.
        if launcher := find_accelerate_launcher():
            return "OMP_NUM_THREADS" not in launcher[0].environ()
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    return False


@cache
def detect_rank_info() -> RankInfo:
    get_launcher_pid()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank_info = _read_torch_rank_info()
    elif _count_mpi_ranks() > 1:
        rank_info = _read_mpi_rank_info(_count_mpi_ranks())
    elif _count_slurm_tasks() > 1:
        rank_info = _read_slurm_rank_info()
    else:
        rank_info = RankInfo()
    _check_accelerate_launch(rank_info)
    _reject_independent_torchruns()
    return rank_info


def _count_slurm_tasks() -> int:
    """Under `srun --pty bash`, only the first task has a shell, whatever their number."""
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))


def _count_mpi_ranks() -> int:
    """srun may set MPICH's variable too, and then Slurm's variables are used."""
    mpich_rank_count = int(os.environ.get("PMI_SIZE", "1"))
    return int(
        os.environ.get("OMPI_COMM_WORLD_SIZE", 1 if mpich_rank_count == _count_slurm_tasks() else mpich_rank_count)
    )


def _read_torch_rank_info() -> RankInfo:
    environment = os.environ
    world_size = int(environment["WORLD_SIZE"])
    if world_size == 1:
        return RankInfo()
    if missing := [name for name in ("LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in environment]:
        raise UserError(f"WORLD_SIZE is {world_size}, but {' and '.join(missing)} must be set too")
    master = environment["MASTER_ADDR"]
    local_size = environment.get("LOCAL_WORLD_SIZE", environment.get("LOCAL_SIZE"))
    is_single_host = master in (LOOPBACK, "localhost") or local_size == str(world_size)
    rank, local_rank, port = (int(environment[name]) for name in ("RANK", "LOCAL_RANK", "MASTER_PORT"))
    return RankInfo(rank, world_size, local_rank, is_single_host, master, port)


def _read_mpi_rank_info(launched_count: int) -> RankInfo:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != launched_count:
        raise UserError(
            f"mpirun started {launched_count} ranks, but mpi4py sees {world.size}: "
            "they belong to different MPI libraries. Use the mpirun of the library that mpi4py loads"
        )
    host_communicator = world.Split_type(MPI.COMM_TYPE_SHARED)
    with socket.create_server((LOOPBACK, 0)) as probe:
        endpoint = (
            os.environ.get("MASTER_ADDR", socket.gethostname()),
            os.environ.get("MASTER_PORT", probe.getsockname()[1]),
        )
    message = bytearray(json.dumps(endpoint).encode().ljust(MAX_ADDRESS_BYTES))
    world.Bcast(message)  # `bcast` would unpickle
    master, port = json.loads(message)
    rank_info = RankInfo(
        world.rank, world.size, host_communicator.rank, host_communicator.size == world.size, master, int(port)
    )
    MPI.Finalize()  # all later communication uses torch.distributed
    return rank_info


def _read_slurm_rank_info() -> RankInfo:
    environment = os.environ
    is_single_host = environment["SLURM_STEP_NUM_NODES"] == "1"
    master = LOOPBACK if is_single_host else environment.get("MASTER_ADDR")
    if master is None:
        command = ["scontrol", "show", "hostnames", environment["SLURM_STEP_NODELIST"]]
        master = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    # Below the ephemeral range, and different for jobs and steps that share a node.
    port = 20_000 + (int(environment["SLURM_JOB_ID"]) * 7 + int(environment["SLURM_STEP_ID"])) % 12_000
    rank, world_size, local_rank = (
        int(environment[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID")
    )
    return RankInfo(rank, world_size, local_rank, is_single_host, master, int(environment.get("MASTER_PORT", port)))


def _check_accelerate_launch(rank_info: RankInfo) -> None:
    """Some of accelerate's settings start fewer processes than requested, without a warning."""
    options = read_launch_options()
    process_count, machine_count = (int(options.get(name) or 1) for name in ("num_processes", "num_machines"))
    if rank_info.world_size >= (expected_size := max(process_count, machine_count)):
        return
    if machine_count > 1:
        raise UserError(
            "this node would train alone. On each node run: accelerate launch --use_deepspeed "
            f"--deepspeed_multinode_launcher standard --num_machines {machine_count} --num_processes {expected_size} "
            "--machine_rank N --main_process_ip IP --main_process_port PORT -m dist_glue.train …"
        )
    raise UserError(
        f"accelerate started {rank_info.world_size} of the {process_count} requested processes. Run: "
        f"accelerate launch --use_deepspeed --num_processes {process_count} -m dist_glue.train …"
    )


def _reject_independent_torchruns() -> None:
    """accelerate starts its ranks through torchrun too."""
    launcher_count, launcher = max((_count_mpi_ranks(), "mpirun"), (_count_slurm_tasks(), "srun"))
    if launcher_count > 1 and os.environ.get("GROUP_WORLD_SIZE") == "1":
        raise UserError(
            f"{launcher} started {launcher_count} launchers that would each train alone. Let it start the ranks, "
            f"one for each GPU: {launcher} python -m dist_glue.train …"
        )
