"""Terminates every rank when one fails, dies or stalls, and reports which rank and why.

A thread on each rank writes a heartbeat with its count of collectives to the rendezvous store, and reads the next
rank's. Any failure sets an abort flag there, and every live rank then writes its status. The failed ranks are those
that report a local error, those that write no status, or the one that has started the fewest collectives.
"""

import itertools
import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import torch
import torch.distributed as dist

from dist_glue.distributed.context import DistributedContext
from dist_glue.distributed.signals import StopRequested
from dist_glue.errors import UserError

POLL_SECONDS = 0.5
HEARTBEATS_PER_TIMEOUT = 10  # few, as a file store grows with every write
STATUS_TIMEOUT_SECONDS = 3.0
_job_counter = itertools.count()


def translate_error(error: BaseException) -> BaseException:
    if isinstance(error, torch.OutOfMemoryError):
        return UserError(
            "out of GPU memory. Lower --max-tokens (the result stays the same), add --checkpointing or "
            "--stream-backbone, or shard over more devices with --zero 3. `dist-glue plan` shows what fits"
        )
    return error


@contextmanager
def watch_ranks(distributed: DistributedContext, timeout: float) -> Iterator[None]:
    """With one rank, errors propagate to the caller. With several, an error terminates every process."""
    watchdog = Watchdog(distributed, timeout) if distributed.world_size > 1 else None
    try:
        try:
            yield
        except StopRequested:
            if watchdog:
                watchdog.close()
            raise
        if watchdog:
            watchdog.close()
    except Exception as error:
        translated = translate_error(error)
        if watchdog:
            watchdog.report_error(translated)
        if translated is error:
            raise
        raise translated from None


def _is_collective(frames: Iterator[tuple[FrameType, int]]) -> bool:
    files = [frame.f_code.co_filename for frame, _ in frames]
    return any("torch/distributed/" in file or "deepspeed/comm/" in file for file in files)


class Watchdog:
    def __init__(self, distributed: DistributedContext, timeout: float) -> None:
        self.distributed, self.heartbeat_timeout = distributed, max(timeout / 5, STATUS_TIMEOUT_SECONDS)
        self.timeout = timeout
        self.store = dist.PrefixStore(f"watchdog{next(_job_counter)}", distributed.store.clone())  # type: ignore[attr-defined]
        self.watched_thread = threading.get_ident()
        self.status: tuple[str, str] | None = None
        self.is_closing = False
        self.wake_event = threading.Event()
        self.thread = threading.Thread(target=self._exchange_heartbeats, daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.distributed.barrier()
        self.is_closing = True
        self.wake_event.set()
        self.thread.join()
        self.distributed.barrier()  # rank 0 may host the store, so it exits last

    def report_error(self, error: BaseException) -> None:
        summary = (str(error).strip().splitlines() or [""])[0]
        if isinstance(error, UserError | OSError):
            self.status = ("rejected", str(error))
        elif "gloo" in summary.lower() or _is_collective(traceback.walk_tb(error.__traceback__)):
            self.status = ("waiting", summary)
        else:
            traceback.print_exception(error)
            self.status = ("failed", f"{type(error).__name__}: {summary}")
        self.wake_event.set()
        self.thread.join(3 * STATUS_TIMEOUT_SECONDS)
        self._exit_without_store()

    def _exchange_heartbeats(self) -> None:
        rank, world_size = self.distributed.rank, self.distributed.world_size
        next_key = f"heartbeat{(rank + 1) % world_size}"
        sequence_number, collective_count = 0, 0  # in the next rank's last heartbeat
        received_at = progressed_at = time.monotonic()
        local_sequence_number, sent_at = 0, -math.inf
        try:
            while not self.wake_event.wait(POLL_SECONDS) and not self.store.check(["abort"]):
                now, local_collective_count = time.monotonic(), self.distributed.count_collectives()
                if now - sent_at >= self.heartbeat_timeout / HEARTBEATS_PER_TIMEOUT:
                    local_sequence_number, sent_at = local_sequence_number + 1, now
                    self.store.set(f"heartbeat{rank}", json.dumps([local_sequence_number, local_collective_count]))
                heartbeat = json.loads(self.store.get(next_key)) if self.store.check([next_key]) else [0, 0]
                if heartbeat[0] != sequence_number:
                    received_at = now
                if heartbeat[1] != collective_count or heartbeat[1] >= local_collective_count:
                    progressed_at = now
                sequence_number, collective_count = heartbeat
                if now - received_at > self.heartbeat_timeout or now - progressed_at > self.timeout:
                    break
            if not self.is_closing:
                self._report_failure()
        except dist.DistError:
            self._exit_without_store()

    def _report_failure(self) -> None:
        rank, world_size = self.distributed.rank, self.distributed.world_size
        frame = sys._current_frames()[self.watched_thread]
        running_status = ("running", f"{frame.f_code.co_filename}, line {frame.f_lineno}")
        node = rank - self.distributed.rank_info.local_rank
        self.store.set(
            f"status{rank}", json.dumps([*(self.status or running_status), node, self.distributed.count_collectives()])
        )
        self.store.set("abort", "")
        keys = [f"status{other_rank}" for other_rank in range(world_size)]
        deadline = time.monotonic() + STATUS_TIMEOUT_SECONDS
        while not self.store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        statuses = {index: json.loads(self.store.get(key)) for index, key in enumerate(keys) if self.store.check([key])}
        # One message for each node, as each may have a separate log.
        is_reporter = rank == min(other_rank for other_rank, status in statuses.items() if status[2] == node)
        is_rejected = any(status[0] == "rejected" for status in statuses.values())
        self._exit(format_failure(statuses, world_size) if is_reporter else None, 2 if is_rejected else 1)

    def _exit_without_store(self) -> None:
        if self.status and self.status[0] != "waiting":
            self._exit(f"rank {self.distributed.rank}: {self.status[1]}", 1)
        self._exit(f"rank 0, or its launcher, died or is frozen: rank {self.distributed.rank} lost contact with it", 1)

    def _exit(self, message: str | None, exit_code: int) -> None:
        with suppress(OSError):
            if message:
                print(f"error: {message}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        time.sleep(2 * POLL_SECONDS)  # the others still need the store, and a launcher kills them when one exits
        os._exit(exit_code)


def format_failure(statuses: dict[int, list], world_size: int) -> str:
    def find_ranks(*kinds: str) -> list[int]:
        return [rank for rank, status in statuses.items() if status[0] in kinds]

    if failed_ranks := find_ranks("rejected", "failed"):
        cause = statuses[failed_ranks[0]][1]
        is_common = len(failed_ranks) == world_size and all(statuses[rank][1] == cause for rank in failed_ranks)
        return cause if is_common else f"rank {failed_ranks[0]}: {cause}"
    if unresponsive := [str(rank) for rank in range(world_size) if rank not in statuses]:
        return f"rank {', '.join(unresponsive)} died or is frozen: it no longer responds. The same command resumes"
    # Stack traces don't identify the stalled rank: on a GPU, a healthy rank blocks at any synchronization.
    stalled = min(statuses, key=lambda rank: statuses[rank][3])
    if statuses[stalled][3] < max(status[3] for status in statuses.values()):
        return f"rank {stalled} stalled at {statuses[stalled][1]}, for longer than --timeout allows"
    return f"communication between the ranks failed: {statuses[min(statuses)][1]}"
