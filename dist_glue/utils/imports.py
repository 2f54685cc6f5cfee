"""Speeds up importing large libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Importing torch creates a million objects and no garbage, so collections during it only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Moves the new objects to the oldest generation, which the next collections would do by scanning them.
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()
