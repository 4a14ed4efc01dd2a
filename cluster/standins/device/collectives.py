"""`torch.distributed` among the ranks of one worker, which are threads. Only host memory goes through it.

A group may also name ranks of other workers, as a data-parallel group does. Those take no part.
"""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from types import SimpleNamespace
from typing import Any

import torch

from cluster.standins.errors import EngineFault
from cluster.standins.patching import nothing, wrap
from cluster.standins.world import current, this_thread, wait_until


class RanksOutOfStep(EngineFault):
    """Real ranks would hang here, or mix up their data."""


@dataclass
class Round:
    given: dict[int, Any] = field(default_factory=dict)  # by rank
    over: bool = False


class Meeting:
    """Where some ranks wait for one another, again and again."""

    def __init__(self, ranks: Collection[int]) -> None:
        self._count, self._attended = len(ranks), Counter[int]()
        self._rounds: defaultdict[int, Round] = defaultdict(Round)

    def meet(self, rank: int, value: Any = None, then: Callable[[list[Any]], object] = nothing) -> list[Any]:
        """Gives each one's value, by rank. The last to come calls `then` with those, before any goes on."""
        self._attended[rank] += 1
        this = self._rounds[self._attended[rank]]
        this.given[rank] = value
        last = len(this.given) == self._count
        wait_until(lambda: last or this.over)
        values = [this.given[each] for each in sorted(this.given)]
        if last:
            del self._rounds[self._attended[rank]]
            then(values)
            this.over = True
        return values


class ProcessGroup:
    def __init__(self, ranks: Sequence[int], present: range) -> None:
        self.ranks, self.present = list(ranks), [each for each in ranks if each in present]
        self.meeting = Meeting(self.present)
        self.mail: defaultdict[tuple[int, int], deque[Any]] = defaultdict(deque)  # by sender and receiver

    def rank(self) -> int:
        return self.ranks.index(_member().rank)

    def size(self) -> int:
        return len(self.ranks)

    def put(self, value: Any, receiver: int) -> None:
        self.mail[_member().rank, receiver].append(value)

    def take(self, sender: int) -> Any:
        box = self.mail[sender, _member().rank]
        wait_until(lambda: box)
        return box.popleft()

    def gather(self, value: Any, call: str = "a collective") -> list[Any]:
        calls, values = zip(*self.meeting.meet(_member().rank, (call, value)), strict=True)
        if len(set(calls)) > 1:
            raise RanksOutOfStep(f"the ranks have come to different calls: {'; '.join(calls)}")
        return list(values)


class Member:
    """One rank. `groups` are those of its worker, which every rank makes in the same order."""

    def __init__(self, rank: int, groups: list[ProcessGroup], present: range) -> None:
        self.rank, self.groups, self.present, self.made = rank, groups, present, 1


def join_ranks(ranks: Sequence[Any], first: int, world_size: int) -> None:
    """In place of `init_process_group`, for a worker whose ranks count from `first`."""
    install_collectives()
    present = range(first, first + len(ranks))
    groups = [ProcessGroup(range(world_size), present)]
    for number, rank in zip(present, ranks, strict=True):
        rank.attached[Member] = Member(number, groups, present)


def in_a_rank(standin: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper that leaves the real function to every caller but a rank's threads."""

    def either(real: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        thread = current()
        joined = thread and thread.rank and Member in thread.rank.attached
        return (standin if joined else real)(*arguments, **keywords)

    return either


def _member() -> Member:
    rank = this_thread().rank
    assert rank
    member: Member = rank.attached[Member]
    return member


def _group(group: ProcessGroup | None) -> ProcessGroup:
    return group or _member().groups[0]


def _new_group(ranks: Sequence[int], **_: Any) -> ProcessGroup:
    member = _member()
    if member.made == len(member.groups):
        member.groups.append(ProcessGroup(ranks, member.present))
    member.made += 1
    return member.groups[member.made - 1]


def _rank_in(group: ProcessGroup | None = None) -> int:
    return _group(group).rank()


def _all_reduce(tensor: Any, op: Any = None, group: ProcessGroup | None = None) -> None:
    kinds = torch.distributed.ReduceOp
    join = torch.minimum if op == kinds.MIN else torch.maximum if op == kinds.MAX else torch.add
    tensor.copy_(reduce(join, _group(group).gather(tensor.clone(), f"all_reduce of {tensor.numel()}")))


def _all_gather_tensor(output: Any, tensor: Any, group: ProcessGroup | None = None) -> None:
    output.copy_(torch.stack(_group(group).gather(tensor.clone())).view(output.shape))


def _all_gather_objects(found: list[Any], value: Any, group: ProcessGroup | None = None) -> None:
    found[:] = copy.deepcopy(_group(group).gather(copy.deepcopy(value)))


def _from_source(value: Any, src: int, group: ProcessGroup) -> Any:
    """The source does not wait, as it would not on a stream."""
    if src != _member().rank:
        return group.take(src)
    for receiver in group.present:
        if receiver != src:
            group.put(copy.deepcopy(value), receiver)
    return value


def _broadcast_tensor(tensor: Any, src: int, group: ProcessGroup | None = None) -> None:
    tensor.copy_(_from_source(tensor.clone(), src, _group(group)))


def _broadcast_objects(values: list[Any], src: int, group: ProcessGroup | None = None) -> None:
    values[:] = _from_source(list(values), src, _group(group))


def _send_tensor(tensor: Any, dst: int, group: ProcessGroup | None = None) -> Any:
    _group(group).put(tensor.clone(), dst)
    return SimpleNamespace(wait=nothing, is_completed=lambda: True)


def _receive_tensor(tensor: Any, src: int, group: ProcessGroup | None = None) -> int:
    tensor.copy_(_group(group).take(src))
    return src


def _receive_later(tensor: Any, src: int, group: ProcessGroup | None = None) -> Any:
    _receive_tensor(tensor, src, group)
    return SimpleNamespace(wait=nothing, is_completed=lambda: True)


@cache
def install_collectives() -> None:
    standins: dict[str, Callable[..., Any]] = {
        "is_initialized": lambda: True,
        "get_backend": lambda *_, **__: "gloo",
        "get_rank": _rank_in,
        "get_world_size": lambda group=None: _group(group).size(),
        "new_group": _new_group,
        "barrier": lambda group=None, **_: _group(group).gather(None),
        "all_reduce": _all_reduce,
        "all_gather_into_tensor": _all_gather_tensor,
        "all_gather_object": _all_gather_objects,
        "broadcast": _broadcast_tensor,
        "broadcast_object_list": _broadcast_objects,
        "send": _send_tensor,
        "isend": _send_tensor,
        "recv": _receive_tensor,
        "irecv": _receive_later,
    }
    wrap({f"torch.distributed:{name}": in_a_rank(standin) for name, standin in standins.items()})
