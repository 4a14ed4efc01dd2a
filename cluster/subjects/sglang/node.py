"""One SGLang worker in the simulator: its real schedulers and transfer threads, on the stand-ins."""

import gc
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.managers import io_struct

from cluster.protocol.commands import Command, LoadEnded, Send
from cluster.protocol.config import Config
from cluster.protocol.events import Event
from cluster.protocol.ids import DRIVER, Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Evict, Found, Message, PushRequest, Reset, Submit
from cluster.protocol.results import Violation
from cluster.standins.host import ZMQ_CHANNEL, Deliver
from cluster.subjects.hosted.host_tables import table_leaks
from cluster.subjects.hosted.lanes import CopyOwner, Job
from cluster.subjects.hosted.memory import Location
from cluster.subjects.hosted.node import HostedNode, HostedNodes
from cluster.subjects.proxies import behaviour
from cluster.subjects.sglang import arguments
from cluster.subjects.sglang.frontend import Frontend, RoutedRequest
from cluster.subjects.sglang.incoming import IncomingWrites
from cluster.subjects.sglang.limits import REAL_PROXIES
from cluster.subjects.sglang.local_copies import LocalCopies
from cluster.subjects.sglang.model.server import number_of
from cluster.subjects.sglang.outgoing import OutgoingWrites
from cluster.subjects.sglang.pacing import PacedServer
from cluster.subjects.sglang.pages import KvPages
from cluster.subjects.sglang.side_channel import SideChannel, TransferOutcome
from cluster.subjects.sglang.tables import SchedulerTables
from cluster.subjects.sglang.tag_model import TagModel

_FIRST_PORT = 8998
_RUNS_PER_FULL_COLLECTION = 8  # fewer than Python's 10, or one would come in the middle of a run


@cache
def _spare_the_collector() -> None:
    """Each run ends in a collection. What is left after the first is what it imported, which stays."""
    gc.freeze()
    gc.set_threshold(200_000)


def _promotions() -> int:
    """How many collections have moved objects into the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


class SglangNode(HostedNode):
    package = "sglang"

    def __init__(self, config: Config, layout: Layout, me: Address, role: Role) -> None:
        super().__init__(config, layout, me)
        self._promotions_before = _promotions()
        self.role, self.backend = role, arguments.backend(config)
        self.device = self.pages = KvPages(layout)
        self.server = PacedServer(
            self, lambda output: self.frontend.output(output), lambda *both: self.model.launch(*both)
        )
        self.frontend: Frontend = Frontend(
            self.server,
            role,
            self.out,
            lambda worker: self._peer(worker).port,
            bool(behaviour(config.proxy, REAL_PROXIES).cancels),
        )
        self.frontend.on_failed, self.frontend.lost_elsewhere = self._failed, self._lost_elsewhere
        self.side_channel = SideChannel(self.out)
        self.local_copies = LocalCopies(self.out, layout.block_size)
        self.incoming = IncomingWrites(self._blocks_of, self.speed)
        self.outgoing = OutgoingWrites(self.out, self.speed, self.backend, self._receiver, self.frontend.find)

    def build(self) -> None:
        self.port = _FIRST_PORT + len(self.host.process.world.processes)
        self.model: TagModel = TagModel(self.layout, self.pages, self.frontend, self.host, self.local_copies)
        self.host.process.attached[SglangNode] = self
        self.server.start(self.host.process, self.arguments(), arguments.environment(self.config, self.role))
        self.pages.attach(self.server.ranks)
        self.host.memory.add_pool(self.out.me, self.pages.regions)
        self._tables = SchedulerTables(self.server, self._request_of)
        self.out.counters.update(f"option.{each}" for each in arguments.needs(self.config, self.role))

    def arguments(self) -> dict[str, Any]:
        return arguments.server_arguments(self.config, self.layout, self.role, self.port)

    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        begun_late = self.incoming.check_new(now_ns, self.out.me.name)
        self.incoming.land(now_ns)
        commands = super().handle(now_ns, *events)
        self.outgoing.settle()
        if violation := begun_late or self.incoming.check(now_ns, self.out.me.name):
            commands.insert(0, Send(DRIVER, Found(violation)))  # ahead of whatever it led to
        return self.outgoing.forget_wasted(commands) + self.out.drain()

    def carry(self, to: Address, channel: str, message: bytes, deliver: Deliver) -> None:
        if channel == ZMQ_CHANNEL:
            self.side_channel.carry(partial(deliver, message))
        else:
            super().carry(to, channel, message, deliver)

    def message(self, message: Message) -> None:
        match message:
            case TransferOutcome():
                self._transfer_ended(message)
            case Reset():
                self.server.send(io_struct.FlushCacheReqInput())
            case Evict():
                self.server.evict()
            case Submit(request=request) | PushRequest(request=request) if not self.frontend.open:
                self._tables.look(arriving=request.id)
                self.frontend.message(message)
            case _:
                self.frontend.message(message)

    def last_checks(self, at_rest: bool) -> list[Violation]:
        if found := super().last_checks(at_rest):
            return found
        return table_leaks(self._tables.forgotten(), self.out.me) if at_rest else []

    def watch_frees(self, on_free: Callable[[list[int]], None]) -> None:
        self.pages.watch(lambda _, freed: on_free(freed))

    def request_named(self, value: object) -> int | None:
        fields = getattr(value, "__dict__", {})
        fields = getattr(fields.get("req"), "__dict__", fields)
        for each in value, *map(fields.get, ("bootstrap_room", "room", "rid")):
            if type(each) is int and number_of(each) >= 0:
                return self._request_of(number_of(each))
            if type(each) is str and re.fullmatch(r"\d+\.", each):
                return self._request_of(int(each[:-1]))
        return None

    def _request_of(self, attempt: int) -> int | None:
        """A worker can hear of a room from its peer alone."""
        known = (each.frontend.get(attempt) for each in self._nodes())
        return next((routed.request.id for routed in known if routed), None)

    def expect_outcomes(self, routed: RoutedRequest, count: int) -> None:
        if theirs := routed.peer and self._peer(routed.peer).frontend.get(routed.request.attempt):
            theirs.outcomes_due += count

    def _transfer_ended(self, outcome: TransferOutcome) -> None:
        routed = self.frontend.open.get(outcome.attempt)
        if routed:
            routed.outcomes.add(outcome.deliver)
        if routed and not routed.reported:
            routed.reported = True
            if not outcome.ok:  # one that went well ends when the scheduler takes it in
                self.out.emit(LoadEnded(outcome.load, ok=False))
            request = self.server.ranks[0].find(routed.rid)
            hit = routed.hit = request.prefix_len if request else 0
            routed.admission = {
                "prefix_hit": outcome.prefix_hit,
                "queue_ns": outcome.queue_ns,
                "decode_prefix_hit": hit,
                "transfer_ns": self.out.now_ns - routed.arrived_ns,
            }
            self.out.counters[f"hits.{self.backend}"] += outcome.ok
            self.out.counters["hits.radix"] += bool(hit)

    def _failed(self, routed: RoutedRequest) -> None:
        if not (routed.reported or routed.prefilled):
            self.wait_ended(routed.request.id, routed.peer, routed.arrived_ns)

    def _lost_elsewhere(self) -> bool:
        """An optimistic prefill keeps KV for a decode worker that is stuck, so the others wait too."""
        return arguments.is_optimistic(self.config) and any(
            each.frontend.has_lost_an_outcome() for each in self._nodes()
        )

    def owner_of(self, block: int) -> CopyOwner | None:
        return self.local_copies.writers.get(block)

    def owner_of_copy(self, read: Location, written: Location) -> CopyOwner | None:
        """A block that a local copy fills is the cache's, or not yet known to be a request's."""
        if sender := self.outgoing.sender():
            return sender if self.lanes.pool in (read.memory, written.memory) else None
        return super().owner_of_copy(read, written) if written.block is None else None

    def copy_issued(self, job: Job) -> None:
        if job.target.tier == "pool":
            self._peer(job.target.owner).local_copies.overwritten(job.target_blocks)
        if sender := self.outgoing.sender():
            self.outgoing.issued(job, sender)
        else:
            self.local_copies.issued(job)

    def copy_failed(self, addresses: Sequence[int]) -> Iterable[CopyOwner]:
        return self.outgoing.refused() if addresses else ()

    def tell_peer(self, peer: Address, note: Command) -> None:
        super().tell_peer(peer, self.outgoing.for_peer(note))

    def kill(self) -> None:
        super().kill()
        self.outgoing.stop()

    def close(self) -> None:
        super().close()
        _spare_the_collector()

    def generation_to_collect(self) -> int:
        """A full collection also walks all that a hunt has learnt, which grows."""
        young = _promotions() == self._promotions_before
        return 1 if young and gc.get_count()[2] < _RUNS_PER_FULL_COLLECTION else 2

    def holdings(self) -> dict[str, int]:
        return self.server.holdings() | {"copies": self.lanes.copies} if self.server.scheduler else {}

    def waits(self) -> dict[int, str]:
        return {
            self.frontend.find(request.rid).request.id: f"its turn in SGLang's {kind.name} list"
            for kind, queue in self.server.queues().items()
            for request in queue
        }

    def held_blocks(self) -> list[int]:
        return []

    @property
    def blocks_in_use(self) -> int:
        return self.server.pages_in_use()

    @property
    def has_timers(self) -> bool:
        return bool(self.server.requests())

    def _peer(self, worker: Address) -> "SglangNode":
        peer = self.host.process.world.shared(HostedNodes)[worker]
        assert isinstance(peer, SglangNode)
        return peer

    def _nodes(self) -> list["SglangNode"]:
        return [self._peer(worker) for worker in self.host.process.world.shared(HostedNodes)]

    def _receiver(self, routed: RoutedRequest) -> tuple[IncomingWrites, RoutedRequest]:
        assert routed.peer
        peer = self._peer(routed.peer)
        return peer.incoming, peer.frontend.find(routed.rid)

    def _blocks_of(self, routed: RoutedRequest, number: int) -> set[int]:
        rank = self.server.ranks[number]
        row = rank.row_of(routed.rid)
        with runtime_context.use_context(rank.context):
            return set() if row is None else self.pages.blocks_of(row, number)
