"""What C code keeps for each real thread, and simulated threads would otherwise see of each other."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import nullcontext


def set_aside(switch: Callable[[], object]) -> None:
    """Gives a new thread's state until that returns: no running event loop, and torch's default modes."""
    loop, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
    if loop:
        asyncio._set_running_loop(None)
    if any(hooks):
        sys.set_asyncgen_hooks(None, None)
    torch = sys.modules.get("torch")
    try:
        with (
            torch._C._InferenceMode(False) if torch else nullcontext(),
            # A thread may wait inside an operation on KV. The others' would then skip their streams.
            torch._C._EnableTorchFunction() if torch else nullcontext(),
        ):
            switch()
    finally:
        asyncio._set_running_loop(loop)
        if sys.get_asyncgen_hooks() != hooks:
            sys.set_asyncgen_hooks(*hooks)
