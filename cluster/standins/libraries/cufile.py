"""NVIDIA's cuFile, as vLLM binds it. The files are real, and their bytes cross to the device as copies."""

import os
from functools import cache

from cluster.standins.calls import LibraryError, library_call
from cluster.standins.device.streams import copy_and_wait
from cluster.standins.host import address_of_buffer, is_starting
from cluster.standins.patching import assign_everywhere, nothing
from cluster.standins.world import Process

_BINDINGS = "vllm.v1.kv_offload.fs.gds.cufile_bindings"
_NO_WORK = ("cuFileSetParameterBool", "cuFileDriverOpen", "cuFileDriverClose", "cuFileHandleDeregister")


def _read_file(file: int, address: int, size: int, file_offset: int = 0, buf_offset: int = 0) -> int:
    if not is_starting():
        library_call("cuFileRead", "load", [address + buf_offset])
    data = bytearray(os.pread(file, size, file_offset))
    if data and not copy_and_wait([address_of_buffer(data)], [address + buf_offset], [len(data)]):
        raise LibraryError("cuFileRead failed")
    return len(data)


def _write_file(file: int, address: int, size: int, file_offset: int = 0, buf_offset: int = 0) -> int:
    if not is_starting():
        library_call("cuFileWrite", "store")
    data = bytearray(size)
    if not copy_and_wait([address + buf_offset], [address_of_buffer(data)], [size]):
        raise LibraryError("cuFileWrite failed")
    return os.pwrite(file, data, file_offset)


@cache
def _install_cufile() -> None:
    standins = dict.fromkeys(_NO_WORK, nothing) | {
        "cuFileHandleRegister": lambda file: file,
        "cuFileRead": _read_file,
        "cuFileWrite": _write_file,
        "open_for_gds": lambda path, flags: os.open(path, flags, 0o644),  # without `O_DIRECT`
    }
    assign_everywhere({f"{_BINDINGS}:{name}": standin for name, standin in standins.items()})


def use_cufile(_: Process) -> None:
    _install_cufile()
