"""The one way to start a private Ray: on loopback alone, and leaving nothing behind."""

import ctypes
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

import psutil
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from cluster.runtime.live.connection import connected, environment, loopback_only
from cluster.runtime.live.daemons import Daemons
from cluster.runtime.live.placement import RayNode
from cluster.runtime.processes import usable_cores
from cluster.transport.janitor import Janitor

_STORE_BYTES = 256 << 20  # KV never passes through Ray's object store
_LONGEST_TEMP_ROOT = 20  # Ray's socket paths add about 85 characters, and the limit is 103


def this_machine() -> RayNode:
    gpus, trouble = _usable_gpus()
    return RayNode("local", "this machine", usable_cores(), gpus, psutil.virtual_memory().available, trouble)


@contextmanager
def embedded_ray(
    gpus: int = 0,
    store_bytes: int = _STORE_BYTES,
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Iterator[str]:
    """Yields the address of the new cluster, with this process connected to it.

    A plain `ray.init()` binds the machine's routable address, and asks cloud metadata services where it is
    unless the home folder holds a launcher's file.
    """
    with _private_folder() as folder, loopback_only(), _private_token(), ExitStack() as stack:
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        daemons = stack.enter_context(closing(Daemons(folder, interruptible)))
        with environment(HOME=str(folder), RAY_enable_worker_prestart="0"), daemons.starting():
            address = stack.enter_context(
                connected(
                    address="local",
                    num_cpus=usable_cores(),
                    num_gpus=gpus,
                    object_store_memory=store_bytes,
                    include_dashboard=False,
                    _temp_dir=str(folder),
                )
            )
        yield address


@contextmanager
def _private_folder() -> Iterator[Path]:
    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="kvrig-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
    with closing(Janitor(Path(folder))) as janitor:
        yield janitor.path


@contextmanager
def _private_token() -> Iterator[None]:
    """Keeps this machine's other users out. Ray remembers the first token that a process reads."""
    with environment(RAY_AUTH_TOKEN=secrets.token_hex(32)):
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            yield
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


def _usable_gpus() -> tuple[int, str]:
    """How many, and why none if there is a driver. Only torch knows, but it is slow to import."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, ""
    import torch

    from cluster.model.gpu import why_no_gpu

    trouble = why_no_gpu()
    return (0, trouble) if trouble else (torch.cuda.device_count(), "")
