"""The one hook that a call into a library passes, where a fault can make it raise, refuse or take long."""

from collections.abc import Sequence

from cluster.standins.errors import EngineFault
from cluster.standins.host import this_host

_LIBRARY_FAULTS = ("library_error", "library_delay", "library_refusal")


class LibraryError(EngineFault, RuntimeError):
    """As a C++ exception reaches Python."""


def library_call(
    name: str,
    target: str,
    blocks: Sequence[int] = (),
    can_refuse: bool = False,
    error: type[Exception] = LibraryError,
) -> bool:
    """Says whether the library must refuse the call, in its own way. `target` is what the call is for, and
    `blocks` are the addresses that it would fill."""
    host = this_host()
    fault = host.fault_for(name, target, _LIBRARY_FAULTS if can_refuse else _LIBRARY_FAULTS[:2])
    if fault is None:
        return False
    if fault.kind == "library_delay":
        fault.wait()
        return False
    host.excuse("library-fault", blocks)
    if fault.kind == "library_error":
        raise error(f"an injected library_error in {name}")
    return True
