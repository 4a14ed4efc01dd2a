"""Notices a simulated thread that reaches past the stand-ins, which can keep a run from repeating."""

import os
import sys
from functools import cache
from typing import Any

from cluster.standins.host import Host
from cluster.standins.world import current

_REACHES = {
    "open": "wrote files",
    "os.mkdir": "wrote files",
    "os.rename": "wrote files",
    "os.system": "started a process",
    "_thread.start_new_thread": "started a real thread",
}


@cache
def watch() -> None:
    """Each time is counted as `unrepeatable.<what it did>`."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _REACHES or not (thread := current()):
        return
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    if host := thread.process.attached.get(Host):
        host.reached_outside(_REACHES[event])
