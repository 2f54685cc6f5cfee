"""A dataset on the Hugging Face hub, read through `datasets`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import datasets
import pyarrow as pa
from huggingface_hub import HfApi, is_offline_mode
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars, logging

from dist_glue.errors import UserError

TIMEOUT_SECONDS = 5
RETRY_DELAYS_SECONDS = (1, 2)
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_AUTHORIZATION_STATUS_CODES = (401, 403)


@contextmanager
def _configure_datasets(is_offline: bool) -> Iterator[None]:
    """Set offline mode, and disable logging and progress bars, for the duration of the block."""
    config = datasets.config
    previous_settings = config.HF_HUB_OFFLINE, config.HF_UPDATE_DOWNLOAD_COUNTS
    verbosity = {library: library.get_verbosity() for library in (datasets.logging, logging)}
    had_progress_bars = datasets.is_progress_bar_enabled()
    # The download counter is on another host, which a mirror's users may not reach.
    config.HF_HUB_OFFLINE, config.HF_UPDATE_DOWNLOAD_COUNTS = is_offline, False
    for library in verbosity:
        library.set_verbosity(logging.CRITICAL)
    datasets.disable_progress_bars()
    try:
        with disable_progress_bars():
            yield
    finally:
        config.HF_HUB_OFFLINE, config.HF_UPDATE_DOWNLOAD_COUNTS = previous_settings
        for library, level in verbosity.items():
            library.set_verbosity(level)
        if had_progress_bars:
            datasets.enable_progress_bars()


def _find_http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """Return the hub's response error, which the libraries wrap in other exception types."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__ or error.__context__
    return error


def _call_with_retries[Result](request: Callable[[], Result]) -> Result:
    for delay_seconds in RETRY_DELAYS_SECONDS:
        try:
            return request()
        except Exception as error:
            http_error = _find_http_error(error)
            if not http_error or http_error.response.status_code not in _TRANSIENT_STATUS_CODES:
                raise
        time.sleep(delay_seconds)
    return request()


def _describe_error(error: Exception) -> str:
    http_error = _find_http_error(error)
    message = " ".join(str(http_error or error).split()).rstrip(".")
    if http_error and http_error.response.status_code in _AUTHORIZATION_STATUS_CODES:
        return f"{message}. For a private or gated dataset, log in with `hf auth login` or set HF_TOKEN"
    return message


class HubDataset:
    """Resolves the revision with a short timeout, as `datasets` retries for minutes. On failure, reads its cache."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._revision: str | None = None
        self._failure_reason = ""
        if datasets.config.HF_HUB_OFFLINE or is_offline_mode():
            self._failure_reason = "offline mode is on (HF_DATASETS_OFFLINE or HF_HUB_OFFLINE)"
            return
        hub = HfApi()
        try:
            with _configure_datasets(is_offline=False):
                self._revision = _call_with_retries(lambda: hub.dataset_info(name, timeout=TIMEOUT_SECONDS)).sha
        except HfHubHTTPError as error:
            self._failure_reason = f"the hub returned HTTP {error.response.status_code}: {_describe_error(error)}"
        except Exception as error:  # the HTTP client, and so its errors, change with the library's version
            self._failure_reason = f"{hub.endpoint} can't be reached ({type(error).__name__})"

    def read_split(self, subset: str, split: str) -> pa.Table:
        try:
            with _configure_datasets(is_offline=bool(self._failure_reason)):
                rows = _call_with_retries(
                    lambda: datasets.load_dataset(self.name, subset, split=split, revision=self._revision)
                )
            return rows.with_format("arrow")[:]
        except Exception as error:  # `datasets` has no common class for its failures
            cause = _describe_error(error)
            if self._failure_reason:
                cause = f"it is not a directory, no copy is cached, and {self._failure_reason}"
            raise UserError(
                f"can't load {subset} from {self.name!r}: {cause}. "
                "Pass a local copy of GLUE with --data DIRECTORY, or try the built-in task with --tasks sample"
            ) from None
