"""Features on disk, in shards named by a hash of all that they depend on.

A shard is raw bf16, row after row, as in the feature buffer. A checksum of each row follows, and is verified on every
read. Caching a frozen backbone's activations for a side network is known from PAC and MobiLLM.
"""

import errno
import json
import os
import resource
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from dist_glue.features.cache_files import PEAKS_SUFFIX, SHARD_SUFFIX, TEMPORARY_NAME, list_entries
from dist_glue.utils.files import replace_atomically

FORMAT_VERSION = 2
CHECKSUM_DTYPE = np.dtype("<u8")
OWNER_ONLY_MODE = 0o600  # the text can be recovered from its features
DEFAULT_DISK_FRACTION = 0.3  # of the space that is free or already the cache's
RESERVED_DISK_BYTES = 2**30  # left free for checkpoints and results, whatever the budget
STALE_TEMPORARY_FILE_SECONDS = 3600  # an older temporary file has no live writer


@dataclass(frozen=True)
class Shard:
    key: str
    rows: np.ndarray
    byte_offsets: np.ndarray  # of each row in the file, and of the last row's end

    @property
    def feature_bytes(self) -> int:
        return int(self.byte_offsets[-1])

    @property
    def file_bytes(self) -> int:
        return self.feature_bytes + len(self.rows) * CHECKSUM_DTYPE.itemsize

    @property
    def checksum_mask(self) -> np.uint64:
        """XORed with the stored checksums, so that a file under another shard's name fails them."""
        return np.uint64(int(self.key[:16], 16))

    def compute_checksums(self, contents: memoryview) -> np.ndarray:
        rows = (contents[start:end] for start, end in pairwise(self.byte_offsets.tolist()))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), CHECKSUM_DTYPE)


class OpenShard(NamedTuple):
    descriptor: int
    checksums: np.ndarray


def compute_disk_budget(directory: Path, requested_bytes: int | None) -> int:
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    available_bytes = shutil.disk_usage(existing).free + sum(entry.byte_count for entry in list_entries(directory))
    budget_bytes = DEFAULT_DISK_FRACTION * available_bytes if requested_bytes is None else requested_bytes
    return int(min(budget_bytes, available_bytes - RESERVED_DISK_BYTES))


class FeatureCache:
    """Shards stay open while in use, so eviction by another job doesn't affect this one."""

    def __init__(self, directory: Path, requested_bytes: int | None) -> None:
        self.directory = directory
        self.creation_error: OSError | None = None
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            self.creation_error = error
        self.budget_bytes = 0 if self.creation_error else compute_disk_budget(directory, requested_bytes)
        self._open_shards: dict[str, OpenShard] = {}
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def open_shard(self, shard: Shard) -> OpenShard | None:
        """Return None if the file is missing or has the wrong size."""
        if shard.key not in self._open_shards:
            with suppress(OSError):
                path = self._get_path(shard)
                if path.stat().st_size == shard.file_bytes:
                    descriptor = os.open(path, os.O_RDONLY)
                    stored = np.zeros(len(shard.rows), CHECKSUM_DTYPE)
                    os.preadv(descriptor, [stored.data], shard.feature_bytes)
                    self._open_shards[shard.key] = OpenShard(descriptor, stored ^ shard.checksum_mask)
                    os.utime(path)
                    path.chmod(OWNER_ONLY_MODE)
        return self._open_shards.get(shard.key)

    def delete_if_corrupt(self, shard: Shard) -> None:
        if (opened := self._open_shards.get(shard.key)) is None:
            return
        with suppress(OSError):
            contents = os.pread(opened.descriptor, shard.feature_bytes, 0)
            if np.array_equal(shard.compute_checksums(memoryview(contents)), opened.checksums):
                return
        with suppress(OSError):
            self._get_path(shard).unlink()

    def evict_entries(self, required_shards: list[Shard]) -> None:
        """Delete the least recently used entries, until `required_shards` fit the budget."""
        required_paths = {self._get_path(shard) for shard in required_shards}
        with suppress(OSError), FileLock(self.directory / ".lock"):
            for entry in list_entries(self.directory, TEMPORARY_NAME):
                if time.time() - entry.last_used_time > STALE_TEMPORARY_FILE_SECONDS:
                    entry.path.unlink(missing_ok=True)
            entries = sorted(entry for entry in list_entries(self.directory) if entry.path not in required_paths)
            required_bytes = sum(shard.file_bytes for shard in required_shards)
            excess_bytes = sum(entry.byte_count for entry in entries) + required_bytes - self.budget_bytes
            for entry in entries:
                if excess_bytes <= 0:
                    break
                entry.path.unlink(missing_ok=True)
                excess_bytes -= entry.byte_count

    def write_shard(self, shard: Shard, vectors: Tensor) -> bool:
        """Return False if the write fails, as on a full disk. The rows are then recomputed."""
        contents = vectors.cpu().view(torch.uint8).flatten().numpy().data
        checksums = shard.compute_checksums(contents) ^ shard.checksum_mask
        return self._write_file(self._get_path(shard), contents, checksums.data)

    def read_peaks(self, key: str) -> dict[str, int] | None:
        """Return what `write_peaks` stored, unless it is missing or corrupt."""
        with suppress(OSError, ValueError):
            path = self.directory / f"{key}{PEAKS_SUFFIX}"
            checksum, _, contents = path.read_bytes().partition(b"\n")
            if int(checksum) == xxhash.xxh3_64_intdigest(contents):
                os.utime(path)
                return json.loads(contents)
        return None

    def write_peaks(self, key: str, increments: dict[str, int]) -> None:
        """Store the memory that computing a set of shards took, for the runs that only read them."""
        contents = json.dumps(increments).encode()
        checksum_line = b"%d\n" % xxhash.xxh3_64_intdigest(contents)
        self._write_file(self.directory / f"{key}{PEAKS_SUFFIX}", checksum_line, contents)

    def close(self) -> None:
        while self._open_shards:
            os.close(self._open_shards.popitem()[1].descriptor)

    def _get_path(self, shard: Shard) -> Path:
        return self.directory / f"{shard.key}{SHARD_SUFFIX}"

    @staticmethod
    def _write_file(path: Path, *parts: bytes | memoryview) -> bool:
        try:
            with replace_atomically(path, OWNER_ONLY_MODE) as temporary_path, temporary_path.open("wb") as stream:
                stream.writelines(parts)
        except OSError:
            return False
        return True
