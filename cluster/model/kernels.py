"""Builds the C kernels for one model and this CPU."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

import torch

from cluster.model.pages import Pages

_SOURCES = [str(Path(__file__).with_name(name)) for name in ("attention.c", "norm.c")]
_FLAGS = ("-O3", "-fno-math-errno", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_BUILD_SECONDS = 60


class BuildError(Exception):
    """This machine cannot build or load the kernels."""


def build(pages: Pages) -> ctypes.CDLL | None:
    """None if they do not suit the pool. It takes under a second, so nothing is kept that could go stale
    or meet another CPU."""
    shape, size = pages.shape, pages.block_size
    if pages.device.type != "cpu" or pages.dtype != torch.float32 or size % 8 or shape.head_dim % 16:
        return None
    constants = {
        "HEADS": shape.heads,
        "KV_HEADS": shape.kv_heads,
        "HEAD_DIM": shape.head_dim,
        "BLOCK": size,
        "PAGE": shape.tiles_per_page * size * shape.head_dim,
    }
    try:
        with tempfile.TemporaryDirectory(prefix="kvrig-") as folder:
            target = os.path.join(folder, "attention.so")
            command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *_SOURCES, "-o", target]
            command += [f"-D{name}={value}" for name, value in constants.items()]
            subprocess.run(command, check=True, capture_output=True, timeout=_BUILD_SECONDS)
            kernels = ctypes.CDLL(target)
    except subprocess.CalledProcessError as error:
        said = [line for line in error.stderr.decode(errors="replace").splitlines() if "error" in line]
        raise BuildError(said[0] if said else f"{error.cmd[0]} exited with {error.returncode}") from error
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error
    kernels.attend.argtypes = (c_void_p, c_void_p, *(c_void_p, c_int64) * 3, c_void_p)
    kernels.add_and_norm.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_float, c_int64)
    return kernels
