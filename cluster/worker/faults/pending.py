"""A request's faults on one worker, and how far it has got there."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from cluster.protocol.faults import ARMED_KINDS, COUNTED, STAGES, Fault, FaultKind, Target, When
from cluster.protocol.ids import Address, TransferId
from cluster.protocol.messages import Request

IndexedFault = tuple[int, Fault]


@dataclass(eq=False)
class PendingFaults:
    request: Request
    faults: list[IndexedFault]  # yet to fire
    pushes_for: Address | None = None  # the decode worker, when this worker only pushes for it
    lease: TransferId | None = None  # of its hand-off
    live: bool = True
    stage: int = 0  # in STAGES
    passed: dict[When, int] = field(default_factory=dict)  # how often it has reached each point
    mute: bool = False  # its heartbeats are being dropped
    repeat: dict[Target, Callable[[], None]] = field(default_factory=dict)  # delivers the last one again
    late: list[Callable[[], None]] = field(default_factory=list)  # held until `decode`
    armed: set[int] = field(default_factory=set)  # timed faults whose time has come
    lost_kv: bool = False  # so its next step computes something again

    def advance(self, point: When) -> None:
        if point in STAGES:
            self.stage = max(self.stage, STAGES.index(point))

    def reach(self, point: When, last_chance: bool = False) -> list[IndexedFault]:
        """Take the faults that fire at this point itself."""
        self.advance(point)
        count = self.passed[point] = self.passed.get(point, -1) + 1
        counted = point in COUNTED and not last_chance
        return self.take(
            lambda f: f.point == point and f.kind not in ARMED_KINDS and (not counted or count >= f.after)
        )

    def take_armed(
        self, kinds: tuple[FaultKind, ...], target: Target | None = None, ranks: Collection[int] = (0,)
    ) -> IndexedFault | None:
        """Take the first such fault whose moment has come, and whose rank is among `ranks`."""
        for index, fault in self._in_turn():
            fits = fault.kind in kinds and fault.aim == target and (fault.rank is None or fault.rank in ranks)
            if fits and self._is_armed(index, fault):
                self.faults.remove((index, fault))
                return index, fault
        return None

    def take(self, wanted: Callable[[Fault], bool]) -> list[IndexedFault]:
        return self.remove({index for index, fault in self._in_turn() if wanted(fault)})

    def remove(self, indices: Collection[int]) -> list[IndexedFault]:
        if not indices:
            return []
        taken = [indexed for indexed in self.faults if indexed[0] in indices]
        self.faults = [indexed for indexed in self.faults if indexed[0] not in indices]
        return taken

    def _in_turn(self) -> list[IndexedFault]:
        return [each for place, each in enumerate(self.faults) if not (place and each[1].after_others)]

    def _is_armed(self, index: int, fault: Fault) -> bool:
        if fault.point in STAGES:  # `corrupt` strikes the first decode step, whatever its point
            return fault.kind == "corrupt" or STAGES.index(fault.point) <= self.stage
        return fault.point in self.passed or index in self.armed
