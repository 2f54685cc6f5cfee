"""A model's files, in a directory or at one commit on the hub."""

import hashlib
import json
import time
from http import HTTPStatus
from pathlib import Path

import xxhash
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from dist_glue.errors import UserError

CONFIG_FILE = "config.json"
RETRY_DELAY_SECONDS = 2


class ModelFiles:
    """`revision` is the commit that every hub file comes from, or None for a directory."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.directory = Path(name).absolute()
        self.revision: str | None = None
        if not self.directory.is_dir():
            try:
                self.directory = _download_file(name, CONFIG_FILE, revision).parent
            except Exception as error:  # the HTTP client's errors have no base class in common with the hub's
                requested = f"revision {revision}" if revision else "it"
                raise UserError(
                    f"--model {name} is not a directory, and the hub did not return {requested}: "
                    f"{_describe_download_error(error)}"
                ) from None
            self.revision = self.directory.name  # the hub's cache names each snapshot after its commit

    def is_on_disk(self, filename: str) -> bool:
        return (self.directory / filename).is_file()

    def find_file(self, filename: str) -> Path | None:
        """Return None if the model has no such file, or if it isn't cached in offline mode. Raise on other failures."""
        if self.is_on_disk(filename):
            return self.directory / filename
        if self.revision is None or is_offline_mode():
            return None
        if try_to_load_from_cache(self.name, filename, revision=self.revision) and not self.is_on_disk(filename):
            return None  # the cache has recorded an earlier 404
        try:
            return _download_file(self.name, filename, self.revision)
        except Exception as error:
            if _is_missing_file_error(error):
                return None
            raise UserError(
                f"--model {self.name}: can't download {filename}: {_describe_download_error(error)}"
            ) from None

    def read_json[T](self, filename: str, expected_type: type[T]) -> T | None:
        """Return None if the model has no such file."""
        if (path := self.find_file(filename)) is None:
            return None
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, expected_type):
            raise UserError(f"{path} is not a JSON {'object' if expected_type is dict else 'array'}")
        return content

    def create_missing_error(self, description: str) -> UserError:
        if self.revision and is_offline_mode():
            return UserError(
                f"--model {self.name} has no {description} in the hub's cache for revision {self.revision}. "
                "Unset HF_HUB_OFFLINE to download it"
            )
        return UserError(f"--model {self.name} has no {description}")


def _download_file(repository: str, filename: str, revision: str | None) -> Path:
    """The hub's client retries a server error from its HEAD request, but not from the GET that follows."""
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except HfHubHTTPError as error:
        if not error.response.is_server_error:
            raise
    time.sleep(RETRY_DELAY_SECONDS)
    return Path(hf_hub_download(repository, filename, revision=revision))


def _get_root_error(error: BaseException) -> BaseException:
    """The hub's client reports most HTTP errors as a cache miss, with the real error as its cause."""
    return error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error


def _is_missing_file_error(error: Exception) -> bool:
    root = _get_root_error(error)
    # A mirror returns 404 without the hub's error code. A 404 from the GET that follows a successful HEAD is a failure.
    if not isinstance(root, HfHubHTTPError) or type(root) not in (RemoteEntryNotFoundError, HfHubHTTPError):
        return False
    return root.response.status_code == HTTPStatus.NOT_FOUND and root.response.request.method == "HEAD"


def _describe_download_error(error: Exception) -> str:
    root = _get_root_error(error)
    message = " ".join(str(root).split()).rstrip(".") or type(root).__name__
    if isinstance(root, HfHubHTTPError):
        if root.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"{message}. For a private or gated model, log in with `hf auth login` or set HF_TOKEN"
    elif isinstance(error, LocalEntryNotFoundError) and not is_offline_mode():
        return f"{message}. Check the connection, or set HF_HUB_OFFLINE=1 to use only cached files"
    return message


class PinnedFile:
    """A file that is read many times and must have the same contents each time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stat_signature = self._read_stat_signature()
        self._digest: bytes | None = None

    def compute_digest(self) -> bytes:
        self.check_unchanged()
        digest = self._hash_contents()
        self.check_unchanged()
        self._digest = digest
        return digest

    def check_unchanged(self) -> None:
        signature = self._read_stat_signature()
        if signature == self._stat_signature:
            return
        # touch, chmod and an identical copy change the signature too.
        if signature is None or self._digest is None or self._hash_contents() != self._digest:
            raise self.create_changed_error()
        self._stat_signature = signature

    def create_changed_error(self) -> UserError:
        return UserError(
            f"{self.path} was changed or removed while it was in use. Restore the file, or run the command again "
            "to use the new one"
        )

    def _hash_contents(self) -> bytes:
        with self.path.open("rb") as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).digest()  # type: ignore[arg-type]

    def _read_stat_signature(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns  # `cp -p` restores only mtime
