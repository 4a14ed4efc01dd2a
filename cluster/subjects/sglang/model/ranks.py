"""A server's ranks. Each is a whole scheduler, with threads and globals of its own."""

from collections.abc import Callable, Sequence
from functools import cache
from random import Random
from typing import Any
from unittest import mock

import torch
from sglang.srt import runtime_context
from sglang.srt.distributed import bootstrap, parallel_state
from torch.testing._internal.distributed import fake_pg

from cluster.standins.device.collectives import Member, ProcessGroup, join_ranks
from cluster.standins.world import Rank, this_thread, wait_until


def rank_number() -> int:
    rank = this_thread().rank
    return rank.number if rank else 0


def of_this_rank() -> dict[type, Any]:
    """Where to keep what SGLang has once in each process."""
    thread = this_thread()
    return (thread.rank or thread.process).attached


def meet(call: str, value: Any = None) -> list[Any]:
    """Waits until every rank has come here, and gives each one's value."""
    member = of_this_rank().get(Member)
    return member.groups[0].gather(value, call) if member else [value]


def on_each_rank(bodies: Sequence[Callable[[], None]]) -> None:
    """Makes a rank for each, and waits until all have run. One alone needs no rank."""
    process = this_thread().process
    if len(bodies) == 1:
        bodies[0]()
        return
    join_ranks([_new_rank() for _ in bodies], 0, len(bodies))
    threads = [process.spawn(body, "main") for body in bodies]
    for thread, rank in zip(threads, process.ranks, strict=True):
        thread.rank = rank
    wait_until(lambda: all(thread.done for thread in threads))


def _new_rank() -> Rank:
    process, names = this_thread().process, vars(parallel_state)
    rank = process.add_rank()
    rank.random = Random(process.world.seed)  # SGLang gives its ranks one seed
    groups = [
        name for name, kind in parallel_state.__annotations__.items() if "GroupCoordinator" in str(kind)
    ]
    rank.globals += [[names, name, {} if type(names[name]) is dict else None] for name in groups]
    return rank


def init_parallel(**_: object) -> None:
    if this_thread().rank:
        _init_groups("gloo")
    else:
        runtime_context.get_parallel()._stamp.update(_groups_of_one())
    bootstrap.maybe_init_shared_mooncake_transfer_engine(gpu_id=0)


def _init_groups(backend: str) -> None:
    arguments = runtime_context.get_context().server_args
    bootstrap._init_parallel_groups(backend=backend, dist_init_method="", server_args=arguments, gpu_id=0)


@cache
def _groups_of_one() -> dict[str, Any]:
    """One set serves every worker of one rank, on a backend of torch's that opens no socket."""
    torch.distributed.init_process_group("fake", fake_pg.FakeStore(), rank=0, world_size=1)
    real = torch.distributed.new_group
    with mock.patch("torch.distributed.new_group", lambda ranks, **_: real(ranks, backend="fake")):
        _init_groups("fake")
    return dict(runtime_context.get_parallel()._stamp)


def init_coordinator(real: Any, coordinator: Any, **keywords: Any) -> None:
    """Without the communicators of a GPU."""
    real(coordinator, **keywords | {name: False for name in keywords if name.startswith("use_")})


class SharedTable:
    """In place of the table in shared memory through which ranks on one machine exchange small numbers."""

    def __init__(self, group: ProcessGroup, kind: str, width: int) -> None:
        self.group, self.width, self._kind = group, width, kind

    def allgather(self, values: Sequence[int]) -> list[list[int]]:
        return self.group.gather(list(values), f"the exchange {self._kind!r} of {len(values)}")
