"""Each transport on scattered blocks between two processes, beside Ray's object store and a ceiling."""

import multiprocessing
import random
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cluster.cli.benchmarks.rounds import print_ratios
from cluster.protocol.commands import Copy
from cluster.protocol.errors import RunError
from cluster.protocol.ids import Address, Memory, TransferId
from cluster.protocol.results import Progress
from cluster.report.terminal import say
from cluster.transport.base import Blocks, Card, Identity, Signature, TransportError
from cluster.transport.endpoint import Endpoint
from cluster.transport.pool import PageBuffer

STORE, MEMORY, SOCKET = "Ray object store", "plain memory copy", "bare socket"
CONTIGUOUS, NIXL_FLAT = "one contiguous copy", "nixl, one buffer"
_SOURCE, _TARGET = Address("source"), Address("target")

Pages = NDArray[np.uint8]
Move = Callable[[Blocks, Blocks], object]


class TransferSize(NamedTuple):
    blocks: int  # of one transfer, drawn from a pool twice as large
    page_bytes: int
    device: str


class Bandwidths(NamedTuple):
    shape: TransferSize
    bytes_per_s: dict[str, list[float]]  # for each contestant, in each repeat
    left_out: list[str]


def measure(shape: TransferSize, repeats: int, on_progress: Progress) -> Bandwidths:
    """Contestants take turns, each on fresh blocks. A first round is not timed: it checks what arrives."""
    if shape.device == "cuda" and not torch.cuda.is_available():
        raise RunError("--device cuda: torch finds no GPU")
    source, target = (
        _filled_pool(shape),
        PageBuffer.allocate(2 * shape.blocks, shape.page_bytes, shape.device),
    )
    scatter = partial(random.Random(0).sample, range(target.blocks), shape.blocks)
    with ExitStack() as stack:
        moves, left_out = _contestants(stack, shape, source, target)
        for name, move in moves.items():
            sources, targets = scatter(), scatter()
            move(sources, targets)
            if name not in (SOCKET, CONTIGUOUS, NIXL_FLAT) and not torch.equal(
                target.pages[targets], source.pages[sources]
            ):
                raise RunError(f"{name} delivered wrong bytes")
        rates: dict[str, list[float]] = {name: [] for name in moves}
        for repeat in range(repeats):
            on_progress(repeat, repeats)
            for name, move in moves.items():
                sources, targets = scatter(), scatter()
                started = time.perf_counter()
                move(sources, targets)
                rates[name].append(shape.blocks * shape.page_bytes / (time.perf_counter() - started))
    return Bandwidths(shape, rates, left_out)


def print_measured(measured: Bandwidths) -> None:
    rates = {name: [rate / 1e9 for rate in each] for name, each in measured.bytes_per_s.items()}
    blocks, page_bytes, _ = measured.shape
    peers = STORE, MEMORY, SOCKET, CONTIGUOUS, NIXL_FLAT
    print_ratios(f"{blocks} blocks of {page_bytes >> 10} KiB", "GB/s", rates, *peers)
    for line in measured.left_out:
        say(f"Left out: {line}")


def _contestants(
    stack: ExitStack, shape: TransferSize, source: PageBuffer, target: PageBuffer
) -> tuple[dict[str, Move], list[str]]:
    moves: dict[str, Move] = {}
    endpoints, left_out = {}, []
    for name in ("cuda" if target.on_gpu else "shm", "tcp", "nixl"):
        try:
            endpoints[name] = stack.enter_context(closing(Endpoint(_identity(_TARGET), name, target)))
        except TransportError as error:
            left_out.append(str(error))
    cards, bare = stack.enter_context(_source_process(shape, list(endpoints)))
    for name, endpoint in endpoints.items():
        endpoint.connect(cards[name])
        moves[name] = partial(_pull, endpoint)
    if "nixl" in endpoints:
        moves[NIXL_FLAT] = _flat_nixl(stack, shape)
    moves[MEMORY] = partial(_plain_copy, source, target)
    moves[SOCKET] = partial(_bare_read, bare, bytearray(shape.blocks * shape.page_bytes))
    if target.on_gpu:
        moves[CONTIGUOUS] = partial(_contiguous_copy, source, target)
    else:
        from cluster.runtime.live.object_store import pages_in_an_actor  # the GPU check runs without Ray

        store_bytes = max(100 << 20, 3 * shape.blocks * shape.page_bytes)
        fetch = stack.enter_context(pages_in_an_actor(partial(_pages, shape), store_bytes))
        moves[STORE] = partial(_through_store, fetch, target.pages.numpy())
    return moves, left_out


def _flat_nixl(stack: ExitStack, shape: TransferSize) -> Move:
    """As many bytes, in one block, which NIXL reads with one descriptor."""
    flat = TransferSize(1, shape.blocks * shape.page_bytes, shape.device)
    pool = PageBuffer.allocate(2, flat.page_bytes, flat.device)
    endpoint = stack.enter_context(closing(Endpoint(_identity(_TARGET), "nixl", pool)))
    cards, _ = stack.enter_context(_source_process(flat, ["nixl"]))
    endpoint.connect(cards["nixl"])
    return lambda sources, targets: _pull(endpoint, [sources[0] % 2], [targets[0] % 2])


def _pull(endpoint: Endpoint, sources: Blocks, targets: Blocks) -> None:
    copy = Copy(
        transfer=TransferId(_TARGET, 0),
        request=0,
        source=Memory(_SOURCE),
        target=Memory(_TARGET),
        source_blocks=tuple(sources),
        target_blocks=tuple(targets),
    )
    if endpoint.copy(copy) != len(sources):
        raise RunError("a transfer failed")


def _plain_copy(source: PageBuffer, target: PageBuffer, sources: Blocks, targets: Blocks) -> None:
    """The same blocks, inside one process."""
    ours, theirs = (pool.pages if pool.on_gpu else pool.pages.numpy() for pool in (source, target))
    for start, to in zip(sources, targets, strict=True):
        theirs[to] = ours[start]
    target.settle()


def _contiguous_copy(source: PageBuffer, target: PageBuffer, sources: Blocks, targets: Blocks) -> None:
    """As many bytes, in one piece."""
    target.pages[: len(targets)].copy_(source.pages[: len(sources)])
    target.settle()


def _bare_read(bare: socket.socket, buffer: bytearray, sources: Blocks, targets: Blocks) -> None:
    """As many bytes, from one flat buffer into another."""
    bare.sendall(b"?")
    if bare.recv_into(buffer, 0, socket.MSG_WAITALL) != len(buffer):
        raise RunError("the bare socket failed")


def _through_store(fetch: Callable[[Blocks], Pages], pages: Pages, sources: Blocks, targets: Blocks) -> None:
    pages[list(targets)] = fetch(sources)


@contextmanager
def _source_process(
    shape: TransferSize, transports: list[str]
) -> Iterator[tuple[dict[str, Card], socket.socket]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, shape, transports), daemon=True)
    process.start()
    theirs.close()
    try:
        cards, where = ours.recv()
        with socket.create_connection(where) as bare:
            yield cards, bare
    finally:
        process.kill()
        process.join()


def _serve(parent: Connection, shape: TransferSize, transports: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    pool = _filled_pool(shape)
    endpoints = {name: Endpoint(_identity(_SOURCE), name, pool) for name in transports}
    flat = _pages(shape)[: shape.blocks].data
    with socket.create_server(("127.0.0.1", 0)) as server:
        parent.send(({name: endpoint.card for name, endpoint in endpoints.items()}, server.getsockname()))
        bare, _ = server.accept()
    bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while bare.recv(1):
        bare.sendall(flat)


def _identity(address: Address) -> Identity:
    secret = bytes(multiprocessing.current_process().authkey)  # random, and a child inherits it
    return Identity(address, Signature("bench", "uint8", "flat"), "127.0.0.1", secret)


def _pages(shape: TransferSize) -> Pages:
    words = np.random.default_rng(0).integers(1 << 63, size=(2 * shape.blocks, shape.page_bytes // 8))
    return words.view(np.uint8)


def _filled_pool(shape: TransferSize) -> PageBuffer:
    pool = PageBuffer.allocate(2 * shape.blocks, shape.page_bytes, shape.device)
    pool.pages.copy_(torch.from_numpy(_pages(shape)))
    pool.settle()
    return pool
