"""Maps a function over local processes, none of which outlives the caller."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import TypeVar

from cluster.protocol.errors import RunError

_In, _Out = TypeVar("_In"), TypeVar("_Out")


def map_in_processes(
    function: Callable[[_In], _Out], inputs: Sequence[_In], jobs: int
) -> Generator[_Out, None, None]:
    """Yields results as they come. Closing the generator stops the work at once."""
    context = multiprocessing.get_context("spawn")  # a fork would inherit the progress bar's locks
    lifeline, held = context.Pipe(duplex=False)
    # Leaving in reverse order cuts the lifeline first, so the pool has no work to wait for.
    with ProcessPoolExecutor(jobs, context, _follow, (lifeline,)) as pool, lifeline, held:
        # The children inherit the mask, so Ctrl-C reaches only this process, even while they start.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            futures = [pool.submit(function, value) for value in inputs]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for future in as_completed(futures):
                yield future.result()
        except BrokenExecutor:
            raise RunError(
                "a process of the sweep died, perhaps for lack of memory; try fewer --jobs"
            ) from None
        pool.shutdown()


def _follow(lifeline: Connection) -> None:
    def exit_when_cut() -> None:
        lifeline.poll(None)
        os._exit(0)

    threading.Thread(target=exit_when_cut, daemon=True).start()
