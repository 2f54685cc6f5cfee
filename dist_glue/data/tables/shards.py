"""Lists and validates the shards of a table that is stored as a directory."""

import re
from pathlib import Path

from dist_glue.errors import UserError

# Written beside the shards by `datasets` and the hub. Spark's markers start with "_" or ".".
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "readme.md", "license")
_SHARD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|\d+")
_SHARD_COUNT = re.compile(r"\d-of-(\d+)")


def check_shard_count(shards: list[Path]) -> None:
    """Reject an incomplete set of files with names like train-00000-of-00002.parquet."""
    for shard in shards:
        if (match := _SHARD_COUNT.search(shard.name)) and int(match[1]) != len(shards):
            remedy = (
                "Download the missing shards" if int(match[1]) > len(shards) else "Remove the files of other versions"
            )
            raise UserError(f"{shard} is one of {int(match[1])} shards, but there are {len(shards)}. {remedy}")


def list_shards(directory: Path) -> list[Path]:
    """Return the shards in numeric order. Their names must differ only in numbers, so that splits are never mixed."""
    try:
        entries = sorted(
            directory.iterdir(), key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(20), path.name)
        )
    except OSError as error:
        raise UserError(f"can't read {directory}: {error.strerror}") from None
    shards = [path for path in entries if path.name[0] not in "._" and path.name.lower() not in _METADATA_FILES]
    if not shards:
        raise UserError(f"{directory} is a directory without data files")
    for shard in shards:
        if shard.is_dir():
            raise UserError(f"{directory} has the subdirectory {shard.name}. Name a file, or a directory of shards")
        if _SHARD_ID.sub("0", shard.name) != _SHARD_ID.sub("0", shards[0].name):
            raise UserError(
                f"{directory} contains {shards[0].name} and {shard.name}, which are not shards of one table: their "
                "names differ in more than a number. Name one file, or move one table's shards to a new directory"
            )
    check_shard_count(shards)
    return shards
