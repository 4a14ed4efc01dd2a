"""Keeps a router off the network: in a loopback-only namespace, or else by looking at its sockets."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
from contextlib import suppress
from ipaddress import ip_address

import psutil

from cluster.protocol.errors import RunError

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def in_namespace(command: list[str]) -> list[str]:
    """Every process that the command starts ends with it. The shell is process 1, and reaps the others."""
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] if os.getuid() else []
    cause = "there is no `unshare` command"
    if shutil.which("unshare"):
        trial = subprocess.run([*unshare, "true"], capture_output=True, text=True)
        if not trial.returncode:
            return [*unshare, "sh", "-c", '"$@"; exit', "sh", *command]
        cause = trial.stderr.strip()
    raise RunError(
        f"cannot make a loopback-only network namespace for the router: {cause}. If its command keeps it on "
        "loopback, add `--set router.isolate=false`"
    )


def bring_loopback_up() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def refuse_outside_listeners(pid: int) -> None:
    """Of that process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid), *psutil.Process(pid).children(recursive=True):
            for each in process.net_connections():
                if each.status == psutil.CONN_LISTEN and not ip_address(each.laddr.ip).is_loopback:
                    raise RunError(
                        f"the router listens on {each.laddr.ip} port {each.laddr.port}, so kvrig ended it; "
                        "keep it on {host}, or leave `router.isolate` on"
                    )
