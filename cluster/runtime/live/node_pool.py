"""Spreads numbered jobs over a Ray cluster, with one actor on each node. A lost node's jobs run elsewhere."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.interrupts import uninterrupted
from cluster.protocol.errors import InputError, RunError
from cluster.runtime.live.connection import joined_ray
from cluster.runtime.live.placement import RayNode
from cluster.runtime.live.reservations import free_nodes
from cluster.transport.janitor import Janitor

Build = Callable[[int], Any]
"""Given a node's cores, builds there an object with `exchange(jobs) -> results`, by number, and `close()`."""

_JOBS_PER_CORE = 2  # so that no core waits for the network
_LOOK_S = 0.1
_SCAN_S = 1  # for nodes that have joined, or whose cores have come free
_PATIENCE_S = 20  # with no node at all
_CLOSE_S = 5
_MOST_LOSSES = 3  # of the actors on one node


class HuntActor:
    def start(self, build: Build, cores: int) -> dict[int, Any]:
        tempfile.tempdir = tempfile.mkdtemp(prefix="kvrig-")  # an actor is killed, and runs no `atexit`
        self._janitor = Janitor(Path(tempfile.tempdir))
        self._runner = build(cores)
        return {}

    def exchange(self, jobs: dict[int, Any]) -> Any:
        return self._runner.exchange(jobs)

    def close(self) -> None:
        self._runner.close()
        self._janitor.close()


@dataclass(eq=False)
class _Member:
    node: RayNode
    cores: int
    actor: Any
    call: Any  # the one that is under way, if any
    is_ready: bool = False
    jobs: dict[int, Any] = field(default_factory=dict)  # sent, and not yet answered


class NodePool:
    def __init__(self, build: Build, most_cores: int | None) -> None:
        self._build, self._most_cores = build, most_cores
        self._members: list[_Member] = []
        self._unsent: dict[int, Any] = {}
        self._done: Counter[RayNode] = Counter()
        self._losses: Counter[str] = Counter()  # by node id
        self._notices: list[str] = []
        self._scanned = self._had_a_node = time.monotonic()
        self._scan()

    @property
    def room(self) -> int:
        room = sum(each.cores * _JOBS_PER_CORE - len(each.jobs) for each in self._members if each.is_ready)
        return max(0, room - len(self._unsent))

    def wait_for_a_node(self) -> None:
        while not self.room:
            self.ended()

    def start(self, number: int, job: Any) -> None:
        self._unsent[number] = job

    def ended(self) -> dict[int, Any]:
        """Waits a moment. Raises `RunError` if the work fails, or once no node is left."""
        if time.monotonic() - self._scanned > _SCAN_S:
            self._scan()
        self._send()
        calls = {each.call: each for each in self._members if each.call}
        if not calls:
            time.sleep(_LOOK_S)
            return {}
        ray.wait(list(calls), timeout=_LOOK_S)
        results: dict[int, Any] = {}
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
            results |= self._answer(calls[call])
        return results

    def notices(self) -> list[str]:
        shares = ", ".join(f"{count:,} on {node.ip}" for node, count in self._done.most_common())
        return [f"scenarios by node: {shares or 'none'}", *self._notices]

    def close(self) -> None:
        members, self._members = self._members, []
        with uninterrupted(), suppress(RayError):
            if calls := [each.actor.close.remote() for each in members if each.is_ready]:
                ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_S)
            for each in members:
                ray.kill(each.actor)

    def _scan(self) -> None:
        self._scanned = time.monotonic()
        taken = {each.node.id for each in self._members}
        for node in free_nodes():
            cores = int(node.cpus)
            if self._most_cores:
                cores = min(cores, self._most_cores - sum(each.cores for each in self._members))
            if cores and node.id not in taken and self._losses[node.id] < _MOST_LOSSES:
                there = NodeAffinitySchedulingStrategy(node.id, soft=False)
                actor: Any = ray.remote(HuntActor).options(num_cpus=cores, scheduling_strategy=there).remote()
                self._members.append(_Member(node, cores, actor, actor.start.remote(self._build, cores)))
        if self._members:
            self._had_a_node = self._scanned
        elif self._scanned - self._had_a_node > _PATIENCE_S:
            cause = f"for {_PATIENCE_S} s, no node of the Ray cluster has had a free CPU for the hunt"
            raise RunError("; ".join([cause, *self._notices[-1:]]))

    def _send(self) -> None:
        """The earliest job goes first, since the later ones' results wait for it."""
        idle = {each: dict[int, Any]() for each in self._members if each.is_ready and not each.call}
        for number in sorted(self._unsent) if idle else ():
            member = min(idle, key=lambda each: len(each.jobs) / each.cores)
            if len(member.jobs) >= member.cores * _JOBS_PER_CORE:
                break
            member.jobs[number] = idle[member][number] = self._unsent.pop(number)
        for member, new in idle.items():
            if member.jobs:
                member.call = member.actor.exchange.remote(new)

    def _answer(self, member: _Member) -> dict[int, Any]:
        call, member.call = member.call, None
        try:
            results: dict[int, Any] = ray.get(call)
        except (RayTaskError, RuntimeEnvSetupError) as error:
            cause = getattr(error, "cause", error)
            kind = "" if isinstance(cause, InputError | RunError) else f"{type(cause).__name__}: "
            raise RunError(f"on node {member.node.ip}: {kind}{cause}") from error
        except RayError as error:
            self._lose(member, error)
            return {}
        member.is_ready = True
        for number, result in results.items():
            del member.jobs[number]
            self._done[member.node] += result is not None
        return results

    def _lose(self, member: _Member, error: RayError) -> None:
        ray.kill(member.actor)  # it may only be cut off
        self._members.remove(member)
        self._unsent |= member.jobs
        self._losses[member.node.id] += 1
        self._notices.append(
            f"the hunt lost its process on node {member.node.ip} ({type(error).__name__}), "
            f"and started its {len(member.jobs)} unfinished scenarios again"
        )


@contextmanager
def node_pool(address: str, code: Sequence[str], build: Build, most_cores: int | None) -> Iterator[NodePool]:
    """Ray sends the packages in `code` to the nodes."""
    with joined_ray(address, list(code)):
        if not ray.cluster_resources().get("CPU"):
            raise RunError(f"each scenario needs one CPU, but the Ray cluster at {address} has none")
        with closing(NodePool(build, most_cores)) as pool:
            yield pool


def _disconnect() -> None:
    """A fork has none of Ray's threads. vLLM would call into Ray, if that seemed to be connected."""
    ray.is_initialized = lambda: False


os.register_at_fork(after_in_child=_disconnect)
