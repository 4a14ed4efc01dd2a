"""Listens in on the engine, for the checks and the counters. It changes nothing that the engine does."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from cluster.protocol.commands import Admitted, Preempted, Published
from cluster.protocol.ids import DRIVER
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Found
from cluster.protocol.outbox import Outbox
from cluster.protocol.results import Violation
from cluster.standins.patching import after, around
from cluster.subjects.vllm.connectors.harness import ShippedHarness
from cluster.subjects.vllm.frontend import Frontend, LiveRequest
from cluster.subjects.vllm.launches import Launches
from cluster.subjects.vllm.model.engine import leaf_connectors, runners_of
from cluster.subjects.vllm.model.rank_passes import listen_to_ranks, whole_batch


class EngineListener:
    def __init__(
        self,
        core: Any,
        harnesses: list[tuple[str, ShippedHarness]],
        frontend: Frontend,
        launches: Launches,
        layout: Layout,
        out: Outbox,
    ) -> None:
        self.owners: dict[int, tuple[LiveRequest, int]] = {}  # by block: who last got it, and in which group
        self.changes = 0  # steps that did or learnt something
        self.deferred = 0  # look-ups whose answer a connector put off
        self.on_sent: Callable[[str], None] = lambda _: None
        self.on_wait_ended: Callable[[LiveRequest], None] = lambda _: None
        self.on_looked_up: Callable[[LiveRequest, int], None] = lambda *_: None  # and when that began
        self._scheduler, self._attempts, self._launches, self._out = (
            core.scheduler,
            frontend.attempts,
            launches,
            out,
        )
        self._loading: dict[
            str, tuple[str, ShippedHarness]
        ] = {}  # by request: the connector that promised it tokens
        self._promised_tokens: dict[str, int] = {}  # that each has once its asynchronous load ends
        self._notes: list[tuple[Published, Any]] = []  # each with the hash that its block got
        (runner, *others), cache = runners_of(core), core.scheduler.kv_cache_manager
        listen_to_ranks([runner, *others], launches, self.ranks_differ)
        after(runner, "prepare_inputs", partial(self._prepared, runner))
        around(core.scheduler, "schedule", self._scheduling)
        after(cache, "allocate_slots", self._allocated)
        after(cache.block_pool, "cache_full_blocks", self._cached)
        around(core.scheduler, "update_from_output", self._updating)
        for named, connector in zip(harnesses, leaf_connectors(core.scheduler.connector), strict=True):
            after(connector, "update_state_after_alloc", partial(self._promised, named))
            around(connector, "get_num_new_matched_tokens", self._look_up)
        self._zeroer = runner.kv_block_zeroer
        self._kinds = [group.kind for group in layout.groups]
        for rank, each in enumerate([runner, *others]):
            if each.kv_block_zeroer:
                around(each.kv_block_zeroer, "zero_block_ids", partial(self._zero, rank))

    def ranks_differ(self, message: str) -> None:
        violation = Violation("ranks", message, worker=self._out.me.name, rule="different-steps")
        self._out.send(DRIVER, Found(violation, final=True))

    def _allocated(self, blocks: Any, request: Any, *_: Any, **options: Any) -> None:
        if blocks is not None:
            held = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
            for group in options.get("skip_zeroing_group_ids", ()) if self._zeroer else ():
                loaded = [block for block in held[group] if not (block.is_null or block.block_hash)]
                self._count_zeroing(group, "exempt", len(loaded))
            attempt = self._attempts[request.request_id]
            for group, table in enumerate(self._scheduler.kv_cache_manager.get_block_ids(request.request_id)):
                self.owners.update(dict.fromkeys(table, (attempt, group)))

    def _look_up(self, real: Any, request: Any, *arguments: Any, **keywords: Any) -> Any:
        began_ns = self._out.now_ns
        answer = real(request, *arguments, **keywords)
        self.deferred += isinstance(answer, tuple) and answer[0] is None
        self.on_looked_up(self._attempts[request.request_id], began_ns)
        return answer

    def _promised(
        self, named: tuple[str, ShippedHarness], _: None, request: Any, blocks: Any, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._out.counters[f"hits.{named[0]}"] += 1
            self._loading[request.request_id] = named

    def _scheduling(self, schedule: Any, *arguments: Any, **keywords: Any) -> Any:
        self._publish(())  # what a reset cached as it preempted belongs to the runs that it ended
        plan = schedule(*arguments, **keywords)
        self._scheduled(plan)
        return plan

    def _scheduled(self, plan: Any) -> None:
        self.changes += bool(plan.num_scheduled_tokens or plan.preempted_req_ids or plan.finished_req_ids)
        self._publish(plan.num_scheduled_tokens)
        for request_id in sorted({*plan.finished_req_ids, *(plan.preempted_req_ids or ())}):
            self._launches.drop(request_id)
        for new in plan.scheduled_new_reqs:
            self._launches.admit(new)
        for request_id in plan.finished_req_ids:
            self._loading.pop(request_id, None)
        for request_id in sorted(plan.preempted_req_ids or ()):
            self._out.mark("preempted")
            self._attempts[request_id].places.clear()
            self._out.emit(Preempted(self._attempts[request_id].request.attempt))
        for request_id in self._loading:
            request = self._scheduler.requests.get(request_id)
            if request and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                attempt = self._attempts[request_id]
                self._promised_tokens[request_id] = request.num_computed_tokens
                attempt.loading_ns = attempt.loading_ns or self._out.now_ns
        for request_id in plan.num_scheduled_tokens:
            attempt = self._attempts[request_id]
            if attempt.scheduled_ns is None:
                attempt.scheduled_ns = self._out.now_ns
            if named := self._loading.pop(request_id, None):  # a step is about to read what it loaded
                self._out.counters[f"loads.{named[0]}"] += 1
                attempt.pulled = named[1].hands_off

    def _prepared(self, runner: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._launches.batch = whole_batch(runner, batch)

    def _updating(self, update: Any, plan: Any, result: Any) -> Any:
        reports = result.kv_connector_output
        if reports and not reports.is_empty():
            self.changes += bool(
                reports.finished_recving or reports.finished_sending or reports.kv_connector_worker_meta
            )
            for request_id in sorted(reports.finished_recving or ()):
                if tokens := self._promised_tokens.pop(request_id, 0):
                    self.on_wait_ended(self._attempts[request_id])
                    attempt = self._attempts[request_id].request.attempt
                    self._out.emit(Admitted(attempt, tokens, only_promised=True))
                if reports.invalid_block_ids or request_id in reports.failed_recving:
                    self._loading.pop(request_id, None)
            for request_id in sorted(reports.finished_sending or ()):
                self.on_sent(request_id)
        outputs = update(plan, result)
        self._publish(())
        return outputs

    def _cached(self, _: None, **call: Any) -> None:
        request = self._attempts[call["request"].request_id].request
        for entry in range(call["num_cached_blocks"], min(call["num_full_blocks"], len(call["blocks"]))):
            if (block := call["blocks"][entry]).block_hash is not None:
                end = (entry + 1) * call["block_size"]
                note = Published("pool", request, end, call["kv_cache_group_id"], block.block_id)
                self._notes.append((note, block.block_hash))

    def _publish(self, scheduled: Iterable[str]) -> None:
        """A block that a step is about to compute is told after that step, and any other at once."""
        attempts = {self._attempts[request_id].request.attempt for request_id in scheduled}
        blocks = self._scheduler.kv_cache_manager.block_pool.blocks
        for note, its_hash in self._notes:
            if blocks[note.block].block_hash != its_hash:  # evicted in the same call, so nothing could hit it
                continue
            (self._launches.notes.append if note.request.attempt in attempts else self._out.emit)(note)
        self._notes.clear()

    def _zero(self, rank: int, kernel: Callable[[list[int]], None], block_ids: list[int]) -> None:
        blocks = list(block_ids)
        owners = [(self.owners[block][0].request.id, self.owners[block][1]) for block in blocks]
        for _, group in () if rank else owners:
            self._count_zeroing(group, "zeroed", 1)
        self._launches.zero(blocks, owners, partial(kernel, blocks), rank)

    def _count_zeroing(self, group: int, what: str, blocks: int) -> None:
        self._out.counters[f"zeroing.{self._kinds[group]}.{what}"] += blocks
