"""SGLang's own scheduler, stepped by the test, over a model that checks each KV slot that it reads."""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from functools import cache, partial
from typing import Any

from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import use_context

from cluster.protocol.tags import extend_stamps, group_bits, namespace_of
from cluster.protocol.tokens import with_output
from cluster.standins.device.streams import current_stream
from cluster.standins.host import BatchCopy
from cluster.standins.python.clock import sleep
from cluster.standins.scripted import WORLD, WRONG, ScriptedHost, Work
from cluster.standins.world import this_thread
from cluster.subjects.sglang.incoming import T_ERR_NS
from cluster.subjects.sglang.model.batches import Row
from cluster.subjects.sglang.model.drafter import DraftPass
from cluster.subjects.sglang.model.edges import install_edges
from cluster.subjects.sglang.model.kv_layers import KvLayer
from cluster.subjects.sglang.model.senders import sending_room
from cluster.subjects.sglang.model.server import Server, generate_request, number_of, outputs_in, rid_of
from cluster.subjects.sglang.tables import SchedulerTables


class ScriptedServer(Server):
    def __init__(self, engine: "Engine") -> None:
        super().__init__(engine.output, engine.forward)
        self._engine = engine

    def wait_for_pass(self) -> None:
        self._engine.may_step(interrupted=bool)

    def sleep(self, seconds: float) -> None:
        if seconds or this_thread() not in self.loops:
            sleep(seconds)


_install = cache(install_edges)


class Engine(ScriptedHost):
    def __init__(self, name: str, env: dict[str, str], **arguments: Any) -> None:
        super().__init__(name)
        _install()
        self.port = arguments["disaggregation_bootstrap_port"]
        self.ends: dict[str, Any] = {}  # why each request ended
        self.rooms: dict[BatchCopy, int] = {}  # of each copy to a peer
        self._prompts: dict[str, list[int]] = {}
        self._due: dict[str, deque[int]] = {}  # what it has yet to give
        self._namespaces: dict[str, int] = {}
        self.server = ScriptedServer(self)
        self.server.start(self.process, arguments, env)

    def submit(
        self,
        room: int,
        prompt: list[int],
        count: int,
        prefill: "Engine | None" = None,
        stop: Sequence[int] = (),
        priority: int | None = None,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> None:
        self._namespaces[rid_of(room)] = namespace_of(cache_salt, adapter)
        self._prompts[rid_of(room)] = prompt
        self._due[rid_of(room)] = deque(with_output(prompt, count + 1)[len(prompt) :])
        self.server.send(
            generate_request(
                room, prompt, count, stop, priority, prefill.port if prefill else None, cache_salt, adapter
            )
        )

    def abort(self, room: int) -> None:
        self.server.send(io_struct.AbortReq(rid=rid_of(room)))

    def flush_cache(self) -> None:
        self.server.send(io_struct.FlushCacheReqInput())

    def evict(self) -> None:
        self.server.evict()

    def assert_served(self, room: int) -> None:
        end = self.ends[rid_of(room)]
        assert end["type"] != "abort", f"request {room} ended with an error: {end}"

    def tables(self) -> SchedulerTables:
        return SchedulerTables(self.server, lambda number: number)

    def assert_writes_are_held_by(self, decode: "Engine") -> None:
        """A write may touch memory until it is done, or for T_err after it has failed."""
        size = decode.server.scheduler.page_size
        for copy in self.copies:
            over = copy.ok or (copy.ok is False and WORLD.now_ns >= copy.ended_ns + T_ERR_NS)
            layers = [
                (rank, layer) for rank in decode.server.ranks for layer in rank.layers + rank.draft_layers
            ]
            for rank, layer in layers if copy in self.rooms and not over else ():
                with use_context(rank.context):
                    row = rank.row_of(rid_of(self.rooms[copy]))
                    held = set() if row is None else set((layer.to_slots(row.long()) // size).tolist())
                freed = layer.spans([slot for slot in range(len(layer.words[0])) if slot // size not in held])
                assert not any(written.start in span for written in copy.writes for span in freed), (
                    f"the KV cache is corrupted: a copy for room {self.rooms[copy]} may write a freed page"
                )

    def plan_copy(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> BatchCopy:
        copy = super().plan_copy(sources, targets, sizes)
        if room := sending_room():
            self.rooms[copy] = number_of(room)
        return copy

    def positions(self) -> Collection[Hashable]:
        return [(each.rid, len(each.output_ids), each.kv.kv_allocated_len) for each in self.server.requests()]

    def unended(self) -> Collection[str]:
        return self._due.keys() - self.ends.keys()

    def holds(self) -> str:
        return ", ".join(f"{count} {what}" for what, count in self.server.holdings().items() if count)

    def output(self, output: Any) -> None:
        for rid, tokens, reason in outputs_in(output):
            for token in () if reason and reason["type"] == "abort" else tokens:
                if token != self._due[rid].popleft():
                    WRONG.append(f"request {rid} gives a wrong token")
            self.ends |= {rid: reason} if reason else {}

    def forward(self, rows: list[Row], of_drafter: bool) -> None:
        """Each slot gets a tag of the tokens up to it."""
        if of_drafter:
            self._draft(rows)
            return
        kernel = Work(f"the forward pass of {' '.join(row.rid for row in rows)}", self, [], [])
        window, writes, checks = self.server.scheduler.tp_worker.model_runner.sliding_window_size, [], []
        for row in rows:
            known, start, stamps = self._prompts[row.rid], row.start, list[int]()
            tokens = with_output(known, row.end - len(known))
            if row.kept != tokens[start : start + len(row.kept)]:
                WRONG.append(f"request {row.rid} is fed a wrong token")
            extend_stamps(stamps, tokens[:start] + row.fed, namespace=self._namespaces[row.rid])
            for number, slots in enumerate(row.slots):
                tags, first = (
                    [stamp | group_bits(number) for stamp in stamps],
                    max(0, start - window) if number else 0,
                )
                for rank, layer in enumerate(each.layers[number] for each in self.server.ranks):
                    label = f"request {row.rid}, layer {number}, rank {rank}"
                    writes.append(partial(layer.write, slots[start:], tags[start:]))
                    checks.append(partial(_check, label, layer, slots, tags, first))
                    kernel.reads += layer.spans(slots[first:start])
                    kernel.writes += layer.spans(slots[start:])
        current_stream().launch(partial(self.launch, kernel, [*writes, *checks]))

    def _draft(self, rows: list[Row]) -> None:
        kernel = Work(f"the drafter's pass of {' '.join(row.rid for row in rows)}", self, [], [])
        layers, actions = [rank.draft_layers[0] for rank in self.server.ranks], []
        for row in rows:
            draft = DraftPass(row, layers, self._prompts[row.rid], self._namespaces[row.rid])
            if not draft.has_its_state:
                WRONG.append(f"request {row.rid} gives its drafter a wrong hidden state")
            actions.append(partial(_check_draft, draft))
            for layer in layers:
                kernel.reads += layer.spans(row.slots[0][: row.start])
                kernel.writes += layer.spans(row.slots[0][row.start :])
        current_stream().launch(partial(self.launch, kernel, actions))


def _check(label: str, layer: KvLayer, slots: list[int], tags: list[int], first: int) -> None:
    if wrong := [first + place for place in layer.wrong(slots[first:], tags[first:])]:
        WRONG.append(f"{label}: attention read wrong KV at positions {wrong}")


def _check_draft(draft: DraftPass) -> None:
    if wrong := draft.run():
        WRONG.append(f"request {draft.row.rid}: its drafter read wrong KV at position {wrong.position}")
