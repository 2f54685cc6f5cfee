"""Console output: a progress bar on a TTY or in a notebook, and log lines otherwise."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 20


def is_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


@dataclass(frozen=True)
class Console:
    is_enabled: bool = True

    def log_info(self, text: str) -> None:
        if self.is_enabled:
            with suppress(OSError):  # a log on a full disk, or a closed pipe, must not abort the run
                tqdm.write(text, sys.stdout)
                sys.stdout.flush()

    def log_warning(self, text: str) -> None:
        if self.is_enabled:
            with suppress(OSError):
                tqdm.write(f"warning: {text}", sys.stderr)

    @contextmanager
    def create_progress_bar(self, label: str, unit: str) -> Iterator["ProgressBar"]:
        bar = ProgressBar(self, label, unit)
        try:
            yield bar
        finally:
            bar.close()


class ProgressBar:
    def __init__(self, console: Console, label: str, unit: str) -> None:
        self.console, self.label, self.unit = console, label, unit
        self._tqdm_bar: tqdm | None = None
        self.start(0)

    def start(self, total: int, initial_count: int = 0) -> None:
        self.total, self._completed_count, self._initial_count = total, initial_count, initial_count
        self._start_time = self._last_log_time = time.monotonic()
        if total and self.console.is_enabled and (sys.stdout.isatty() or is_notebook()):
            self._tqdm_bar = tqdm(
                desc=self.label, total=total, initial=initial_count, unit=self.unit, leave=False, file=sys.stdout
            )

    def advance(self, count: int, note: str = "") -> None:
        self._completed_count += count
        now = time.monotonic()
        if self._tqdm_bar:
            self._tqdm_bar.set_postfix_str(note, refresh=False)
            self._tqdm_bar.update(count)
        elif count and (now - self._last_log_time > LOG_INTERVAL_SECONDS or self._completed_count == self.total):
            self._last_log_time, elapsed_seconds = now, now - self._start_time
            seconds_per_unit = elapsed_seconds / (self._completed_count - self._initial_count)
            remaining_time = tqdm.format_interval(seconds_per_unit * (self.total - self._completed_count))
            timing = (
                f"in {tqdm.format_interval(elapsed_seconds)}"
                if self._completed_count == self.total
                else f"{remaining_time} left"
            )
            progress = f"{self._completed_count:,}/{self.total:,} {self.unit}s"
            self.console.log_info(f"{self.label}: {progress}, {timing}{', ' * bool(note)}{note}")

    def close(self) -> None:
        if self._tqdm_bar:
            self._tqdm_bar.close()
