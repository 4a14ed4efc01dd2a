"""Keeps the garbage collector away from an engine's modules, which are large and live for good."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Looking for cycles would take a sixth of the import, and every later collection would walk them too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
