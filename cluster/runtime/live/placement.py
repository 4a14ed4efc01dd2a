"""Decides which node each worker runs on and what it gets there, or says what is lacking. It needs no Ray."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct

from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.layout import Layout
from cluster.protocol.ranks import slices_held
from cluster.subjects.registry import contract_for

_PROCESS_BYTES = 128 << 20  # less than any process with torch and Ray holds


class RayNode(Struct, frozen=True):
    """A host that takes workers, and what is free on it."""

    id: str
    ip: str
    cpus: float
    gpus: int
    memory_bytes: int
    gpu_trouble: str = ""  # why torch cannot use the GPUs that it has


class Assignment(Struct, frozen=True):
    """What each rank of a worker gets. They all share one node."""

    node: RayNode
    cpus: float
    gpus: float
    memory_bytes: int
    ranks: int = 1

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))


class PlacementPlanner:
    """It fills a node before it opens the next, since hand-offs within a host are the fastest."""

    def __init__(self, config: Config, layout: Layout) -> None:
        self._config = config
        self._layout = layout
        self._roles = config.workers.roles()
        apart = contract_for(config).ranks_share_operations  # otherwise one actor has all of a worker's ranks
        self._ranks = {name: config.ranks.of(role) if apart else 1 for name, role in self._roles.items()}

    def plan(self, nodes: Sequence[RayNode]) -> tuple[dict[str, Assignment], list[str]]:
        """Every worker's assignment, and notices for the summary. Raises `RunError` if there is no room."""
        self._check_processes(nodes)
        sizes = Counter(self._roles.values())
        # The widest worker is the hardest to fit, so it picks first. Then the larger role does.
        names = sorted(self._roles, key=lambda name: (-self._ranks[name], -sizes[self._roles[name]]))
        device = self._config.device
        notices = []
        if device != "cpu":
            if assignments := self._assign(names, nodes, {}, on_gpu=True):
                return assignments, []
            if device == "cuda":
                raise RunError(f"device: cuda: {self._shortage(nodes, on_gpu=True)}")
            notices.append(f"device: auto chose the CPU: {self._shortage(nodes, on_gpu=True)}")
        if self._config.transfer.transport == "cuda" and self._config.workers.prefill:
            raise RunError(
                f"transfer.transport: cuda needs GPUs, but {notices[0] if notices else 'device is cpu'}"
            )
        if assignments := self._assign(names, nodes, {}, on_gpu=False):
            return assignments, notices
        raise RunError(self._shortage(nodes, on_gpu=False))

    def move(
        self, name: str, assignments: Mapping[str, Assignment], nodes: Sequence[RayNode]
    ) -> Assignment | None:
        """A new assignment for a worker whose node is gone, if the living nodes have one."""
        living = {node.id for node in nodes}
        others = {
            other: assignment.node.id
            for other, assignment in assignments.items()
            if assignment.node.id in living
        }
        return self._assign([name], nodes, others, on_gpu=assignments[name].gpus > 0).get(name)

    def _check_processes(self, nodes: Sequence[RayNode]) -> None:
        ranks, free = sum(self._ranks.values()), sum(node.memory_bytes for node in nodes)
        if nodes and ranks * _PROCESS_BYTES > free:
            raise RunError(
                f"workers, ranks: {ranks:,} processes need at least {_gib(ranks * _PROCESS_BYTES)} of memory "
                f"before any pool, but {_gib(free)} is free; lower them, or set `runtime: sim`"
            )

    def _assign(
        self, names: Sequence[str], nodes: Sequence[RayNode], placed: Mapping[str, str], on_gpu: bool
    ) -> dict[str, Assignment]:
        """For all of `names`, or none. `placed` gives the node of each worker that already runs."""
        homes = dict(placed)
        added: Counter[RayNode] = Counter()  # ranks
        taken: Counter[RayNode] = Counter()  # bytes
        chosen = {}
        for name in names:
            ranks = self._ranks[name]
            candidates = [
                node
                for node in nodes
                if ranks <= self._room(name, node, on_gpu, added[node], taken[node])
                and self._may_join(name, node, homes)
            ]
            if not candidates:
                return {}
            chosen[name] = node = max(
                candidates,
                key=lambda node: (
                    added[node] + ranks - 1 < (node.gpus if on_gpu else node.cpus),
                    node.id in homes.values(),
                    self._room(name, node, on_gpu),
                ),
            )
            homes[name] = node.id
            added[node] += ranks
            taken[node] += ranks * self._host_bytes(name, on_gpu)
        return {name: self._share(name, node, added[node], on_gpu) for name, node in chosen.items()}

    def _may_join(self, name: str, node: RayNode, homes: Mapping[str, str]) -> bool:
        rule = self._config.placement.roles
        if rule == "same_node":
            return all(home == node.id for home in homes.values())
        if rule == "different_nodes":
            return all(self._roles[other] == self._roles[name] for other in homes if homes[other] == node.id)
        return True

    def _room(self, name: str, node: RayNode, on_gpu: bool, added: int = 0, taken: int = 0) -> int:
        """How many ranks like this worker's a node can hold, beside those `added` and the bytes `taken`."""
        room = (node.memory_bytes - taken) // self._host_bytes(name, on_gpu)
        if on_gpu and not (self._config.placement.share_gpu and node.gpus):
            return min(room, node.gpus - added)
        return room

    def _share(self, name: str, node: RayNode, neighbours: int, on_gpu: bool) -> Assignment:
        """`neighbours` counts the ranks on the node, its own included."""
        cpus, gpus = _amount(node.cpus / neighbours), 0.0
        if on_gpu:
            cpus, gpus = min(cpus, 1), _amount(1 / math.ceil(neighbours / node.gpus))
        return Assignment(node, cpus, gpus, self._host_bytes(name, on_gpu), self._ranks[name])

    def _host_bytes(self, name: str, on_gpu: bool) -> int:
        """Of each of its ranks."""
        blocks = self._config.offload.blocks + (0 if on_gpu else self._config.engine.blocks)
        held = len(slices_held(0, self._ranks[name], self._layout.slices))
        return max(1, blocks) * self._layout.page_bytes * held // self._layout.slices

    def _shortage(self, nodes: Sequence[RayNode], on_gpu: bool) -> str:
        ranks, placement = sum(self._ranks.values()), self._config.placement
        gpus_needed, gpus = 1 if placement.share_gpu else ranks, sum(node.gpus for node in nodes)
        if placement.roles == "different_nodes" and len(nodes) == 1 and len(set(self._roles.values())) > 1:
            return "placement.roles: different_nodes needs two nodes, and there is one"
        if on_gpu and gpus < gpus_needed:
            hint = "; placement.share_gpu lets workers share one" if gpus else ""
            hint += "".join(f"; {node.gpu_trouble}" for node in nodes if node.gpu_trouble)
            return f"{gpus_needed} GPU{'s' * (gpus_needed > 1)} needed, {gpus} free{hint}"
        free = "; ".join(
            f"{node.ip} has {f'{node.gpus} GPUs and ' * on_gpu}{_gib(node.memory_bytes)}" for node in nodes
        )
        largest = max(self._roles, key=lambda name: self._host_bytes(name, on_gpu))
        size = f"{'a GPU and ' * on_gpu}{_gib(self._host_bytes(largest, on_gpu))} of memory"
        need = (
            f"{ranks} ranks each need up to {size}"
            if self._config.has_ranks
            else f"{ranks} workers each need {size}"
        )
        if sum(self._room(largest, node, on_gpu) for node in nodes) < ranks:
            return f"{need}, but {free or 'no node has any'} free; lower engine.blocks or offload.blocks"
        if placement.roles == "any":
            return f"the ranks of a worker must share a node: {need}, and {free} free"
        return (
            f"placement.roles: {placement.roles} cannot be met on {len(nodes)} node{'s' * (len(nodes) > 1)}: "
            f"{need}, and {free} free"
        )


def _amount(share: float) -> float:
    """Ray takes whole units, or a fraction of one."""
    return math.floor(share) if share >= 1 else math.floor(share * 1000) / 1000


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
