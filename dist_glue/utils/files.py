"""Atomic file replacement, and checks against overwriting a file that this package didn't write."""

import os
import re
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dist_glue.errors import UserError

TEMPORARY_SUFFIX = ".draft"
SIGNATURE_BYTES = 2**20


@contextmanager
def replace_atomically(path: Path, mode: int = 0o666, syncs: bool = True) -> Iterator[Path]:
    """Yield a temporary file, which replaces `path` once it is complete and, if `syncs`, synced to disk.

    An existing file keeps its mode, and a new one gets `mode` masked by the umask. Links, pipes and devices are written
    through.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    target = path.resolve()
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        temporary_path.touch(mode)
        final_mode = stat.S_IMODE((target if target.exists() else temporary_path).stat().st_mode)
        temporary_path.chmod(final_mode | stat.S_IRUSR | stat.S_IWUSR)
        yield temporary_path
        if syncs:
            sync_file(temporary_path)
        temporary_path.chmod(final_mode)  # safetensors replaces the file with an owner-only one
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with path.open("rb") as stream:
        os.fsync(stream.fileno())


def is_foreign_file(path: Path, signature: re.Pattern[str]) -> bool:
    """Whether `path` is a regular file whose contents don't start with `signature`. An empty file is never foreign."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        prefix = stream.read(SIGNATURE_BYTES)
    return bool(prefix) and not signature.match(prefix)


def reject_foreign_output(path: Path, signature: re.Pattern[str], command_name: str) -> None:
    if is_foreign_file(path, signature):
        raise UserError(f"{path} exists and is not an output of {command_name}. Name another file, or add --overwrite")
