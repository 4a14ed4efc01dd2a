"""The lanes and memories of a simulated worker's ranks."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from cluster.engine.ranks.group import RankGroup
from cluster.protocol.commands import Copy, Forward, Hold, Zero
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, CopyDone
from cluster.protocol.ids import Address, Memory
from cluster.protocol.layout import Layout
from cluster.protocol.ranks import OnRanks, RankDone, RankOp
from cluster.runtime.sim.lanes import SimLanes
from cluster.subjects.registry import contract_for


def ranks_run_apart(config: Config) -> bool:
    """With no check, fault or part to tell them apart, one pair of lanes stands for all of a worker's ranks.
    So it does for another project's engine, whose ranks are inside its node."""
    watched = config.checks or config.faults or config.bugs or config.parts
    return bool(watched) and config.has_ranks and contract_for(config).ranks_share_operations


class SimRanks:
    """`duration_ns` gives the time that an operation takes on each rank."""

    def __init__(
        self,
        lanes: list[SimLanes],
        layout: Layout,
        duration_ns: Callable[[Zero | Forward], int],
        receive: Callable[[RankDone], None],
    ) -> None:
        self._lanes, self._slices = lanes, layout.slices
        self._duration_ns, self._receive = duration_ns, receive

    def run(self, command: OnRanks) -> None:
        if isinstance(command.parts[0].op, Forward):  # its collectives wait for the slowest rank
            free_ns = max(lanes.free_ns["compute"] for lanes in self._lanes)
            for lanes in self._lanes:
                lanes.free_ns["compute"] = free_ns
        for part in command.parts:
            lanes, op = self._lanes[part.rank], part.op
            if isinstance(op, Hold):
                lanes.occupy(op.lane, op.duration_ns)
            elif isinstance(op, Copy):
                lanes.copy(op, 1 / self._slices, partial(self._ended, part))
            else:
                lanes.compute(op, self._duration_ns(op), partial(self._ended, part))

    def _ended(self, part: RankOp, done: ComputeDone | CopyDone) -> None:
        self._receive(RankDone(part.part, part.rank, done))


class BusiestRank:
    """For ranks that do not run apart: the share of a copy that falls to the rank with the most to move."""

    def __init__(self, config: Config, layout: Layout, me: Address) -> None:
        self._group = RankGroup(config, layout, me)
        self._shares: dict[tuple[Memory, Memory], float] = {}

    def share(self, copy: Copy) -> float:
        if not copy.source_blocks or self._group.slices == 1 == self._group.ranks:
            return 1
        ends = copy.source, copy.target
        if ends not in self._shares:
            pages: Counter[int] = Counter()
            for rank, part in self._group.rank_copies(copy):
                pages[rank] += len(part.source_blocks)
            self._shares[ends] = max(pages.values()) / len(copy.source_blocks) / self._group.slices
        return self._shares[ends]
