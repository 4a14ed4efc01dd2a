"""Notices a simulated thread that reaches past the stand-ins, and closes the files that it left open."""

import gc
import io
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from cluster.standins.folder import is_in_a_scenarios_folder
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
    """That can keep a run from repeating, so each time is counted as `unrepeatable.<what it did>`."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _REACHES or not (thread := current()):
        return
    if event == "open" and (arguments[0] == os.devnull or not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    if _REACHES[event] == "wrote files" and is_in_a_scenarios_folder(arguments[0]):
        return
    if host := thread.process.attached.get(Host):
        host.reached_outside(_REACHES[event])


def close_files_in(folder: str) -> None:
    """Once a scenario's engines are gone. A real worker's descriptors would have ended with its process."""
    left = {
        int(each.name) for each in Path("/proc/self/fd").glob("*") if each.resolve().is_relative_to(folder)
    }
    if left:  # a file object that has survived will close its own
        left -= {each.fileno() for each in gc.get_objects() if type(each) is io.FileIO and not each.closed}
    for descriptor in left:
        os.close(descriptor)
