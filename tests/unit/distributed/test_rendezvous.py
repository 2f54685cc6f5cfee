"""The file store through which the ranks of one host find each other."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from support.launching import find_free_port

from dist_glue.distributed import launch, rendezvous


def create_stores(ranks, timeout):
    rank_info = launch.RankInfo(world_size=2, port=find_free_port())
    with ThreadPoolExecutor() as pool:
        return [
            pool.submit(rendezvous.create_store, replace(rank_info, rank=rank), timedelta(seconds=timeout))
            for rank in ranks
        ]


def test_file_store_is_shared_and_unlinked():
    first, second = (future.result() for future in create_stores([1, 0], timeout=60))
    first.set("key", "value")
    assert second.get("key") == b"value"
    assert Path(first.path).stat().st_nlink == 0


def test_file_store_is_not_exchanged_with_another_user(monkeypatch):
    monkeypatch.setattr(rendezvous, "_get_peer_uid", lambda _: os.geteuid() + 1)
    sender, receiver = create_stores([0, 1], timeout=2)
    assert isinstance(sender.exception(), TimeoutError)
    assert isinstance(receiver.exception(), PermissionError)


def test_missing_first_rank_times_out():
    assert "rank 0 did not start" in str(create_stores([1], timeout=0.1)[0].exception())
