"""What C code keeps for each real thread, and simulated threads would otherwise see of each other."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext


@contextmanager
def set_aside() -> Iterator[None]:
    """Gives a new thread's state for the duration: no running event loop, and torch's default modes."""
    loop, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
    asyncio._set_running_loop(None)
    sys.set_asyncgen_hooks(None, None)
    torch = sys.modules.get("torch")
    try:
        with torch._C._InferenceMode(False) if torch else nullcontext():
            yield
    finally:
        asyncio._set_running_loop(loop)
        sys.set_asyncgen_hooks(*hooks)
