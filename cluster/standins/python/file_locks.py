"""`flock`, which waits in simulated time and ends with its worker. The lock itself is the kernel's."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from cluster.standins.patching import simulate_around
from cluster.standins.world import Process, this_thread, wait_until


class Lockers(dict[int, Process]):
    """By descriptor: who last locked it. All the workers draw on one table of descriptors."""


def _flock(real: Callable[[int, int], None], file: Any, operation: int) -> None:
    descriptor, process = file if isinstance(file, int) else file.fileno(), this_thread().process
    lockers, opened = process.world.shared(Lockers), os.fstat(descriptor)

    def is_granted() -> bool:
        with suppress(BlockingIOError):
            real(descriptor, operation | fcntl.LOCK_NB)
            return True
        return False

    def release() -> None:
        with suppress(OSError):  # it has been closed
            if lockers[descriptor] is process and os.path.samestat(os.fstat(descriptor), opened):
                real(descriptor, fcntl.LOCK_UN)

    lockers[descriptor], process.at_exit[Lockers, descriptor] = process, release
    if operation & fcntl.LOCK_NB:
        real(descriptor, operation)
    else:
        wait_until(is_granted)


@cache
def install_file_locks() -> None:
    simulate_around({"fcntl:flock": _flock})
