"""Maps a function over local processes, none of which outlives the caller."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, as_completed
from itertools import islice
from multiprocessing import resource_tracker
from typing import Any, TypeVar

import loky
from pebble import ProcessExpired, ProcessPool

from cluster.protocol.errors import RunError

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_AHEAD = 4  # inputs under way, for each process


def usable_cores() -> int:
    """Within the process's affinity and its container's quota."""
    return int(loky.cpu_count())


def map_in_processes(
    function: Callable[[_In], _Out],
    inputs: Iterable[_In],
    jobs: int,
    in_order: bool = False,
) -> Generator[_Out, None, None]:
    """`inputs` may be endless. Closing the generator stops the work at once.

    `inputs` is asked again after each result, even if it has run dry.
    """
    remaining = iter(inputs)
    pending: list[Future[_Out]] = []
    spawn: Any = multiprocessing.get_context("spawn")  # a fork would inherit the progress bar's locks
    resource_tracker.ensure_running()  # now, since starting it clears the mask below
    with ProcessPool(jobs, initializer=_end_with_parent, context=spawn) as pool:
        try:
            # The children inherit the mask, so Ctrl-C reaches only this process, even while they start.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                _ = pool.active  # starts it
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            while True:
                for value in islice(remaining, _AHEAD * jobs - len(pending)):
                    try:
                        pending.append(pool.schedule(function, [value]))
                    except RuntimeError as error:  # pebble's, once a process has died between two inputs
                        raise BrokenExecutor from error
                if not pending:
                    return
                future = pending[0] if in_order else next(as_completed(pending))
                pending.remove(future)
                yield future.result()
        except (ProcessExpired, BrokenExecutor):
            raise RunError("a helper process died, perhaps for lack of memory; try fewer --jobs") from None
        finally:
            pool.stop()


def _end_with_parent() -> None:
    def wait_and_exit(parent: Any) -> None:
        parent.join()
        os._exit(0)

    threading.Thread(target=wait_and_exit, args=[multiprocessing.parent_process()], daemon=True).start()
