"""A vLLM engine as a simulated worker: its loop is a thread, and its edges are the stand-ins."""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import Any

from cluster.protocol.errors import InputError
from cluster.protocol.ids import Address
from cluster.protocol.messages import Message, Submit
from cluster.protocol.results import Violation
from cluster.standins.errors import SimulatorError
from cluster.standins.host import Deliver
from cluster.standins.libraries.nixl import NIXL_CHANNEL
from cluster.standins.patching import after, around
from cluster.standins.world import wait_until
from cluster.subjects.hosted.host_tables import table_leaks
from cluster.subjects.hosted.lanes import CopyOwner, Job
from cluster.subjects.hosted.memory import Location
from cluster.subjects.hosted.node import HostedNode, HostedNodes
from cluster.subjects.hosted.pacing import Pacer
from cluster.subjects.vllm.connector_stats import ConnectorStats
from cluster.subjects.vllm.connector_tables import connector_tables
from cluster.subjects.vllm.connectors.harness import ShippedHarness, extra_config
from cluster.subjects.vllm.copying import play_worker_half
from cluster.subjects.vllm.engine_node import VllmEngineNode
from cluster.subjects.vllm.harness import Harness, Settings, SimulatedWorker
from cluster.subjects.vllm.model.edges import set_up_process, start_beside
from cluster.subjects.vllm.model.engine import EngineLoop, build_engine, leaf_connectors
from cluster.subjects.vllm.nixl_messages import order_heartbeats, packets
from cluster.subjects.vllm.options import options_of
from cluster.subjects.vllm.waits import WaitWatch

_NIXL_PORT = 5600  # every worker gets one, since a user's connector may build on NIXL


class VllmNode(VllmEngineNode, HostedNode):
    def build(self) -> None:
        process, name = (
            self.host.process,
            self.place.server,
        )  # its engines count their ports from the same ones
        number = list(self.config.workers.roles()).index(name)
        self.set_up = SimulatedWorker(process, name, number, self.layout.block_size)
        self.set_up.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(_NIXL_PORT + number)
        if self.place.data_rank:
            self.set_up.steps.append(partial(start_beside, leader=name))
        self.own_settings: list[Settings] = []  # as the user's harness got them, for an exported test
        for settings, harness in self.connectors:
            harness.simulate(settings, self.set_up)
            if harness.own:
                self._run_own(harness.own, settings)
        self.set_up.env |= self.own_args.env
        set_up_process(process, self.set_up.env, self.set_up.steps)
        if options_of(self.config).copies:
            play_worker_half(process, self.config, lambda request_id: request_id in self.frontend.attempts)
        core = process.call(build_engine, self.arguments())
        self.attach(core, self.host.streams.default)
        self.host.memory.add_pool(self.out.me, self.device.kv.regions())
        after(core.model_executor, "collective_rpc", _raise_if_failed)
        if core.vllm_config.observability_config.kv_cache_metrics:
            after(core, "step_fn", process.call(ConnectorStats, core.vllm_config).stepped)
        self.listener.on_sent = self.leases.ended
        for connector in leaf_connectors(core.scheduler.connector):
            order_heartbeats(connector)
        if any(fault.kind == "duplicate" and fault.breaks_contract for fault in self.config.faults):
            self._repeat_completions()
        waits = WaitWatch(self)
        self.listener.on_wait_ended, self.listener.on_looked_up = waits.load_ended, waits.looked_up
        self._tables = connector_tables(core, self.frontend.request_in)
        self._pacer = Pacer(self, lambda: self.frontend.loop.inputs, self.place.split.pipeline)
        process.spawn(lambda: self.frontend.loop.run(self), "EngineCore")

    def _run_own(self, harness: Harness, settings: Settings) -> None:
        extra_config(settings)
        self.own_settings.append(deepcopy(settings))
        try:
            harness.simulate(settings, self.set_up)
        except SimulatorError as error:
            raise InputError(f"vllm.harness: {error}") from error

    def message(self, message: Message) -> None:
        if isinstance(message, Submit) and not (self.core.scheduler.requests or self.frontend.loop.inputs):
            self._tables.look(message.request.id, self.out.now_ns * self.speed / 1e9)
        super().message(message)

    def watch_frees(self, on_free: Callable[[list[int]], None]) -> None:
        def free(real: Any, blocks: Iterable[Any], *rest: Any, **more: Any) -> Any:
            blocks = list(blocks)
            result = real(blocks, *rest, **more)
            on_free([each.block_id for each in blocks if not (each.ref_cnt or each.is_null)])
            return result

        around(self.core.scheduler.kv_cache_manager.block_pool, "free_blocks", free)

    def request_named(self, value: object) -> int | None:
        fields = getattr(value, "__dict__", {})
        name = value if isinstance(value, str) else fields.get("request_id", fields.get("req_id"))
        if not isinstance(name, str):
            return None
        attempt = self.frontend.attempts.get(name)
        return attempt.request.id if attempt else self.frontend.request_in(name)

    def holdings(self) -> dict[str, int]:
        """An engine may want one step as it starts, and takes that in its first turn."""
        return super().holdings() if self.events_seen else {}

    def last_checks(self, at_rest: bool) -> list[Violation]:
        if found := super().last_checks(at_rest):
            return found
        pending = [table for _, harness in self.connectors for table in harness.pending_tables]
        return table_leaks(self._tables.forgotten(pending), self.out.me) if at_rest else []

    def run_engine(self) -> None:
        self.frontend.send_decode_legs()
        super().run_engine()

    def wait(self, until: Callable[[], object]) -> None:
        wait_until(until)

    def take_step(self, loop: EngineLoop, took_input: bool) -> None:
        self._pacer.before_step(took_input)
        listener, steps = self.listener, self.out.counters["steps"]
        changes, deferred = listener.changes, listener.deferred
        # A step that only replays takes no simulated time, so a loop of them would stop the clock.
        ran_model = loop.step() and steps != self.out.counters["steps"]
        self._pacer.after_step(
            ran_model, changed=changes != listener.changes, asked=deferred != listener.deferred
        )

    def carry(self, to: Address, channel: str, message: bytes, deliver: Deliver) -> None:
        if channel != NIXL_CHANNEL:
            super().carry(to, channel, message, deliver)
            return
        for packet in packets(message, deliver, self.frontend.leases):
            self.out.send(to, packet)

    def owner_of_copy(self, read: Location, written: Location) -> CopyOwner | None:
        """Requests share the blocks that a copy reads, and by then those may be a later request's."""
        if written.block is not None:
            return self.host.process.world.shared(HostedNodes)[written.memory.owner].owner_of(written.block)
        return self.launches.readers.get(read.block) or super().owner_of_copy(read, written)

    def copy_issued(self, job: Job) -> None:
        target = self.host.process.world.shared(HostedNodes).get(job.target.owner)
        if job.target.tier == "pool" and isinstance(target, VllmNode):
            target.launches.loaded(job.target_blocks, job.attempt)
        job.whole_blocks = False  # a read of a peer's pool may land in a host buffer, which is no store
        if job.source == self.lanes.pool != job.target:
            self.leases.pushed(job)
            name, harness = self._storing_connector(job)
            self.out.counters[f"stores.{name}"] += job.target.tier == "pool" or not harness.hands_off
            whole = harness.stores_whole_blocks or bool(options_of(self.config).copies)
            job.whole_blocks = whole and not self.layout.partial_hits

    def _storing_connector(self, job: Job) -> tuple[str, ShippedHarness]:
        """Of several stores, the one whose method is on the stack, or else the one with a thread for it. A
        connector that hands off copies to the host too, as it rearranges what has arrived."""
        named = [(str(settings["kv_connector"]), harness) for settings, harness in self.connectors]
        fitting = {name: each for name, each in named if each.hands_off == (job.target.tier == "pool")}
        callers = fitting if job.target.tier == "pool" else dict(named)
        frame: Any = sys._getframe()
        while frame and len(callers) > 1:
            if (name := type(frame.f_locals.get("self")).__name__) in callers:
                return name, callers[name]
            frame = frame.f_back
        threaded = [each for each in fitting.items() if each[1].copies_in_a_thread]
        return [*threaded, *fitting.items(), *named][0]

    def _repeat_completions(self) -> None:
        """For a `duplicate` that breaks the contract: the worker half reports that load a second time."""
        repeated: list[CopyOwner] = []

        def update(real: Any, plan: Any, result: Any) -> Any:
            if repeated and (reports := result.kv_connector_output):
                self.out.mark("completion_repeated")
                again = {name for name, attempt in self.frontend.attempts.items() if attempt in repeated}
                reports.finished_recving = again | (reports.finished_recving or set())
                repeated.clear()
            return real(plan, result)

        self.lanes.on_repeat = lambda job: repeated.append(job.attempt)
        around(self.core.scheduler, "update_from_output", update)


def _raise_if_failed(reply: Any, *_: Any, **__: Any) -> None:
    """vLLM would launch one more step before it died of this, and that step would be blamed instead."""
    if isinstance(reply, Future) and reply.done():
        reply.result()
