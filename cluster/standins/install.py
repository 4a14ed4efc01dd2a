"""Puts in place the stand-ins that every engine gets."""

from cluster.standins.libraries.mooncake import install_mooncake
from cluster.standins.libraries.mooncake_store import install_mooncake_store
from cluster.standins.libraries.mori import install_mori
from cluster.standins.libraries.nixl import install_nixl
from cluster.standins.net.http import install_http
from cluster.standins.net.loops import install_loops
from cluster.standins.net.tcp import install_tcp
from cluster.standins.net.zeromq import install_zeromq
from cluster.standins.python.clock import install_clock
from cluster.standins.python.containment import install_containment
from cluster.standins.python.descriptors import install_descriptors
from cluster.standins.python.file_locks import install_file_locks
from cluster.standins.python.threads import install_threads
from cluster.standins.python.unread import install_unread

PYTHON = (
    install_threads,
    install_unread,
    install_clock,
    install_containment,
    install_loops,
    install_descriptors,
    install_file_locks,
)
NETWORK = (install_tcp, install_zeromq, install_http)
LIBRARIES = (install_nixl, install_mooncake, install_mooncake_store, install_mori)


def install_standins() -> None:
    """Call it before importing an engine: a lock that was made earlier stays a real one."""
    for install in (*PYTHON, *NETWORK, *LIBRARIES):
        install()
