"""The feature cache's files, which their names distinguish from the user's. This module doesn't import torch."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dist_glue.utils.files import TEMPORARY_SUFFIX

SHARD_SUFFIX = ".taps"
PEAKS_SUFFIX = ".peaks"
ENTRY_NAME = re.compile(rf"[0-9a-f]{{32}}({re.escape(SHARD_SUFFIX)}|{re.escape(PEAKS_SUFFIX)})")
TEMPORARY_NAME = re.compile(rf"\.{ENTRY_NAME.pattern}\.[0-9a-f]{{8}}{re.escape(TEMPORARY_SUFFIX)}")


class CacheEntry(NamedTuple):
    last_used_time: float
    byte_count: int
    path: Path


def list_entries(directory: Path, name_pattern: re.Pattern[str] = ENTRY_NAME) -> Iterator[CacheEntry]:
    for path in directory.glob("*"):
        if name_pattern.fullmatch(path.name):
            with suppress(FileNotFoundError):  # another job evicted it
                status = path.stat()
                yield CacheEntry(status.st_mtime, status.st_size, path)


def describe_cache(directory: Path) -> str:
    sizes = [entry.byte_count for entry in list_entries(directory)]
    return f"The feature cache in {directory} holds {sum(sizes) / 1e9:.2f} GB in {len(sizes):,} files"
