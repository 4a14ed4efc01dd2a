"""Ports for programs that bind them later."""

import random
import socket
from contextlib import suppress

from cluster.protocol.errors import RunError
from cluster.standins.net.tcp import HOST

# Below those that the system gives to outgoing connections, of which a run makes thousands.
_PORTS = range(20_000, 32_000)
_untried = iter(random.Random().sample(_PORTS, len(_PORTS)))


def unused_port() -> int:
    """Never the same one twice."""
    for port in _untried:
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise RunError(f"no port from {_PORTS.start} to {_PORTS.stop} is free")
