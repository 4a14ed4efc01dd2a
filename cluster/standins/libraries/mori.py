"""A stand-in for MoRI's IO library, after its source. Its transfers are the host's copies."""

import itertools
from collections.abc import Sequence
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any, Self

import msgspec

from cluster.standins.calls import library_call
from cluster.standins.host import BatchCopy, this_host
from cluster.standins.patching import provide
from cluster.standins.world import polled, wait_until

StatusCode = Enum("StatusCode", "SUCCESS INIT IN_PROGRESS ERR_INVALID_ARGS ERR_RDMA_OP")
BackendType = Enum("BackendType", "XGMI RDMA TCP")
PollCqMode = Enum("PollCqMode", "POLLING EVENT")


class Packable(msgspec.Struct):
    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return msgspec.msgpack.decode(packed, type=cls)


class EngineDesc(Packable):
    key: str


class MemoryDesc(Packable):
    engine_key: str
    data: int  # the address
    size: int


class TransferStatus:
    """Its methods have MoRI's names."""

    def __init__(self, batch: BatchCopy | None, queue_is_full: bool = False) -> None:
        self._batch, self._queue_is_full = batch, queue_is_full  # with no batch, it was refused

    @property
    def code(self) -> StatusCode:
        if self._batch is None:
            return StatusCode.ERR_RDMA_OP if self._queue_is_full else StatusCode.ERR_INVALID_ARGS
        if self._batch.ok is None:
            return StatusCode.IN_PROGRESS
        return StatusCode.SUCCESS if self._batch.ok else StatusCode.ERR_RDMA_OP

    def Code(self) -> StatusCode:
        polled()
        return self.code

    def Message(self) -> str:
        return "SQ full" if self._queue_is_full else self.code.name

    def InProgress(self) -> bool:
        return self.Code() is StatusCode.IN_PROGRESS

    def Succeeded(self) -> bool:
        return self.Code() is StatusCode.SUCCESS

    def Failed(self) -> bool:
        return self.Code().name.startswith("ERR")

    def Wait(self) -> None:
        wait_until(lambda: self.code is not StatusCode.IN_PROGRESS)


class IOEngineSession:
    def __init__(self, local: MemoryDesc, remote: MemoryDesc) -> None:
        self._local, self._remote = local, remote

    def batch_read(
        self, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int], uid: int
    ) -> TransferStatus:
        return _mori_copy("batch_read", self._remote, remote, self._local, local, sizes)

    def batch_write(
        self, local: Sequence[int], remote: Sequence[int], sizes: Sequence[int], uid: int
    ) -> TransferStatus:
        return _mori_copy("batch_write", self._local, local, self._remote, remote, sizes)

    def read(self, local: int, remote: int, size: int, uid: int) -> TransferStatus:
        return self.batch_read([local], [remote], [size], uid)

    def write(self, local: int, remote: int, size: int, uid: int) -> TransferStatus:
        return self.batch_write([local], [remote], [size], uid)


def _mori_copy(
    call: str,
    source: MemoryDesc,
    read_at: Sequence[int],
    target: MemoryDesc,
    write_at: Sequence[int],
    sizes: Sequence[int],
) -> TransferStatus:
    if not len(read_at) == len(write_at) == len(sizes):
        return TransferStatus(None)
    for read, written, size in zip(read_at, write_at, sizes, strict=True):
        if not (0 <= read <= source.size - size and 0 <= written <= target.size - size):
            return TransferStatus(None)
    sources, targets = [source.data + at for at in read_at], [target.data + at for at in write_at]
    if library_call(call, "transfer", targets, can_refuse=True):
        return TransferStatus(None, queue_is_full=True)
    return TransferStatus(this_host().plan_copy(sources, targets, sizes).start())


class IOEngine:
    def __init__(self, key: str, config: object) -> None:
        self._key = key
        self._uids = itertools.count()

    def create_backend(self, kind: BackendType, config: object = None) -> None:
        """Every backend is the same here."""

    def get_engine_desc(self) -> EngineDesc:
        return EngineDesc(self._key)

    def register_remote_engine(self, desc: EngineDesc) -> None:
        """A session finds its peer by address."""
        library_call("register_remote_engine", "handshake")

    def register_torch_tensor(self, tensor: Any) -> MemoryDesc:
        if not tensor.is_contiguous():
            raise RuntimeError("MoRI registers only contiguous tensors")
        this_host().register(tensor.data_ptr(), tensor.nbytes, keep=tensor)
        return MemoryDesc(self._key, tensor.data_ptr(), tensor.nbytes)

    def create_session(self, local: MemoryDesc, remote: MemoryDesc) -> IOEngineSession:
        library_call("create_session", "handshake")
        return IOEngineSession(local, remote)

    def allocate_transfer_uid(self) -> int:
        return next(self._uids)

    def wait_all(self, statuses: Sequence[TransferStatus], timeout_ms: int = -1) -> StatusCode:
        """As `IOEngine::WaitAll`. With a timeout of 0 it looks at every status. Otherwise it waits for each
        in turn, even once one has failed, and gives the first failure that it saw."""
        seen = list(statuses)
        if timeout_ms:
            wait_until(
                lambda: all(status.code is not StatusCode.IN_PROGRESS for status in statuses),
                None if timeout_ms < 0 else timeout_ms / 1000,
            )
            seen = list(itertools.takewhile(lambda status: not status.InProgress(), statuses))
        running = any(status.InProgress() for status in statuses)
        otherwise = StatusCode.IN_PROGRESS if running else StatusCode.SUCCESS
        return next((status.code for status in seen if status.Failed()), otherwise)


def _settings(*_: object, **__: object) -> SimpleNamespace:
    return SimpleNamespace()


@cache
def install_mori() -> None:
    """Call it before the engine imports `mori`."""
    classes = (BackendType, EngineDesc, IOEngine, IOEngineSession, MemoryDesc, PollCqMode, StatusCode)
    provide(
        "mori.io",
        **{each.__name__: each for each in classes},
        **dict.fromkeys(("IOEngineConfig", "RdmaBackendConfig", "XgmiBackendConfig"), _settings),
    )
