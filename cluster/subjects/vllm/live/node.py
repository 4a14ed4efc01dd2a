"""A vLLM engine in a Ray actor. Its loop and its ranks take turns on the node's thread, with no lock."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from cluster.protocol.commands import SetTimer
from cluster.protocol.config import Config
from cluster.protocol.events import Event, Received, TimerFired
from cluster.protocol.ids import DRIVER, Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Excuse, Message, PeerDied
from cluster.standins.patching import after
from cluster.standins.world import World, wait_until
from cluster.subjects.hosted.lanes import Job
from cluster.subjects.vllm.engine_node import VllmEngineNode
from cluster.subjects.vllm.frontend import shared_part
from cluster.subjects.vllm.model.edges import install_tag_model
from cluster.subjects.vllm.model.engine import EngineLoop, build_engine, leaf_connectors
from cluster.subjects.vllm.model.fast_kernels import install_fast_kernels

_NIXL_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT"
_POLL = "poll"
_POLL_NS = 5_000_000  # between steps that change nothing, where the real loop would spin


class FailTransfer(Message, frozen=True):
    """Tells the peer that holds a hand-off, which may be the side that copies. It sends this back."""

    name: str
    answer: bool = False


class CpuStream:
    """As on a CPU, the host waits for each operation, and so a layer has run before the next hook does."""

    def __init__(self, launch: Callable[[Callable[[], None]], None], by_layer: bool) -> None:
        self.launch, self._by_layer = launch, by_layer

    @property
    def before_next(self) -> Callable[[], None] | None:
        return None

    @before_next.setter
    def before_next(self, run_layers: Callable[[], None] | None) -> None:
        if run_layers and self._by_layer:
            run_layers()


class LiveVllmNode(VllmEngineNode):
    def __init__(self, config: Config, layout: Layout, me: Address, role: Role) -> None:
        super().__init__(config, layout, me, role)
        self._threads = World().process(str(me))
        self._polling = False
        self._must_fail: set[str] = set()  # the shared names of requests whose next transfer must fail
        self._batched: list[int] = []  # requests whose transfer failed only as part of a struck one's batch
        self._unanswered: set[Address] = set()
        self._dead: set[Address] = set()
        install_tag_model()
        install_fast_kernels()
        os.environ.update(self.own_args.env)
        with self.starting():
            for settings, harness in self.connectors:
                harness.set_up_live(settings, config, self)
            if port := os.environ.get(_NIXL_PORT):  # vLLM adds the data-parallel rank to it
                os.environ[_NIXL_PORT] = str(int(port) - self.place.data_rank)
            core = World().process(str(me)).call(build_engine, self.arguments())
            self.attach(core, CpuStream(self._launch, all(group.cacheable for group in layout.groups)))
            for (_, harness), connector in zip(
                self.connectors, leaf_connectors(core.scheduler.connector), strict=True
            ):
                harness.engine_built()
                if harness.can_fail:
                    after(connector, "update_state_after_alloc", self._offer_to_faults)
        self._threads.spawn(lambda: self.frontend.loop.run(self), "EngineCore")

    def run_engine(self) -> None:
        self._threads.run(0)
        while self._batched:
            self.out.send(DRIVER, Excuse("batch-failed", self._batched.pop()))
        if self.core.scheduler.has_requests():
            self.out.want_tick()

    def strikes(self, request_id: str) -> bool:
        name = shared_part(request_id)
        struck = name in self._must_fail
        self._must_fail.discard(name)
        return struck

    def strikes_addresses(self, addresses: Sequence[int]) -> bool:
        blocks = {
            (address - region.address) // region.stride_bytes
            for region in self.device.kv.regions()
            for address in addresses
            if 0 <= address - region.address < region.stride_bytes * region.pages
        }
        owners = {self.owner_of(block) for block in blocks}
        names = [name for name, attempt in dict(self.frontend.attempts).items() if attempt in owners]
        if not any([self.strikes(name) for name in names]):  # noqa: C419 (each is struck once)
            return False
        # A range is known by its first block, which requests with one prefix share.
        held = [self.frontend.attempts[name] for name in tuple(self.core.scheduler.requests)]
        self._batched += [each.request.id for each in held if not blocks.isdisjoint(tuple(each.places))]
        return True

    def event(self, event: Event) -> None:
        match event:
            case TimerFired(token) if token == _POLL:
                self._polling = False
            case Received(sender, FailTransfer(name, answer=False)):
                self._must_fail.add(name)
                self.out.send(sender, FailTransfer(name, answer=True))
            case Received(peer, FailTransfer()):
                self._unanswered.discard(peer)
            case Received(message=PeerDied(peer)):
                self._dead.add(peer)
            case _:
                super().event(event)

    def take_step(self, loop: EngineLoop, took_input: bool) -> None:
        before = self.listener.changes
        loop.step()
        if before == self.listener.changes:
            if not self._polling:
                self._polling = True
                self.out.emit(SetTimer(_POLL_NS, _POLL))
            self.wait(lambda: loop.inputs or not self._polling)

    def wait(self, until: Callable[[], object]) -> None:
        wait_until(until)

    def _launch(self, issue: Callable[[], None]) -> None:
        issue()
        self.wait(lambda: self.lanes.computed >= self.lanes.issued)

    def _offer_to_faults(self, _: None, request: Any, blocks: Any, tokens: int) -> None:
        """The library's own copy is out of sight. So the faults get an empty one in its place, just before
        the step that starts the real one, which fails if that does."""
        attempt, lanes = self.frontend.attempts[request.request_id], self.lanes
        if not (tokens and attempt.request.faults):
            return
        job = Job(attempt, lanes.pool, (), lanes.pool, (), may_fail=True)
        lanes.start(job)
        self.wait(lambda: job.ok is not None)
        if job.ok:
            return
        name = shared_part(request.request_id)
        self._must_fail.add(name)
        if handoff := attempt.submit.handoff:
            peer = handoff.lease.issuer
            self._unanswered.add(peer)
            self.out.send(peer, FailTransfer(name))
            self.wait(lambda: peer not in self._unanswered or peer in self._dead)
