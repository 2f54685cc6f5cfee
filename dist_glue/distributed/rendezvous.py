"""The key-value store through which ranks find each other, and the network interface that they then use."""

import ipaddress
import os
import socket
import struct
import tempfile
import time
from datetime import timedelta

import psutil
import torch.distributed as dist

from dist_glue.distributed.launch import RankInfo

RETRY_SECONDS = 0.05
_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def create_store(rank_info: RankInfo, timeout: timedelta) -> dist.Store:
    if rank_info.world_size == 1:
        return dist.HashStore()
    if rank_info.is_single_host:
        return _create_file_store(rank_info, timeout)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(rank_info.master, rank_info.port, timeout=timeout)
        return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return dist.TCPStore(rank_info.master, rank_info.port, rank_info.world_size, rank_info.rank == 0, timeout)


def find_interface(rank_info: RankInfo, store: dist.Store) -> str | None:
    """Return the interface that routes to the master. gloo would use the host name's, which is often loopback."""
    if rank_info.is_single_host:
        return "lo"
    family, kind, _, _, master = min(socket.getaddrinfo(rank_info.master, rank_info.port, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(master)  # sends nothing
        addresses = {probe.getsockname()[0]}
    store.set(f"master_address{rank_info.rank}", str(master[0]))
    if ipaddress.ip_address(master[0]).is_loopback:
        # The master's host may resolve its hostname to loopback. The other hosts resolve it to its real address.
        addresses = {store.get(f"master_address{rank}").decode() for rank in range(rank_info.world_size)}
    interfaces = psutil.net_if_addrs().items()
    names = (name for name, entries in interfaces if addresses & {entry.address for entry in entries})
    return next((name for name in names if name != "lo"), None)


def _create_file_store(rank_info: RankInfo, timeout: timedelta) -> dist.Store:
    """The file has mode 0600 and is unlinked, so a killed job leaves no stale store for a later job to read.

    Rank 0 passes its descriptor over an abstract Unix socket, to processes of the same user only.
    """
    address = f"\0dist-glue-{os.geteuid()}-{rank_info.port}"
    if rank_info.rank == 0:
        with tempfile.TemporaryFile(prefix="dist-glue-store-") as file:
            descriptor = os.dup(file.fileno())
        _send_descriptor(descriptor, address, rank_info.world_size - 1, timeout.total_seconds())
    else:
        descriptor = _receive_descriptor(address, timeout.total_seconds())
    store = dist.FileStore(f"/proc/self/fd/{descriptor}")
    store.set_timeout(timeout)
    return store


def _send_descriptor(descriptor: int, address: str, receiver_count: int, timeout: float) -> None:
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(timeout)
        server.bind(address)
        server.listen(receiver_count)
        while receiver_count:
            with server.accept()[0] as connection:
                if _get_peer_uid(connection) == os.geteuid():
                    socket.send_fds(connection, [b"\0"], [descriptor])
                    receiver_count -= 1


def _receive_descriptor(address: str, timeout: float) -> int:
    deadline = time.monotonic() + timeout
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        while connection.connect_ex(address):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank 0 did not start within --timeout {timeout:g}")
            time.sleep(RETRY_SECONDS)
        if (uid := _get_peer_uid(connection)) != os.geteuid():
            raise PermissionError(f"a process of uid {uid} has bound rank 0's socket. Use another port")
        descriptors = socket.recv_fds(connection, 1, 1)[1]
    if not descriptors:
        raise ConnectionError("rank 0 closed the connection")
    return descriptors[0]


def _get_peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    return _PEER_CREDENTIALS.unpack(credentials)[1]
