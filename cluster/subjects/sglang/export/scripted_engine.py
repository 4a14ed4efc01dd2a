"""SGLang's own scheduler, stepped by the test, over a model that checks each KV slot that it reads."""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
from sglang.srt.managers import io_struct

from cluster.protocol.tags import extend_stamps, group_bits, namespace_of
from cluster.protocol.tokens import next_token
from cluster.standins.device.streams import current_stream
from cluster.standins.host import BatchCopy
from cluster.standins.patching import simulate_around
from cluster.standins.python.clock import sleep
from cluster.standins.scripted import WORLD, WRONG, ScriptedHost, Work, run_until
from cluster.standins.world import this_thread
from cluster.subjects.sglang.incoming import T_ERR_NS
from cluster.subjects.sglang.model.edges import install_edges
from cluster.subjects.sglang.model.server import Server, generate_request, number_of, outputs_in, rid_of
from cluster.subjects.sglang.tables import SchedulerTables

_ROOMS: dict[object, int] = {}  # by transfer thread: whose chunk it took last


class ScriptedServer(Server):
    def __init__(self, engine: "Engine") -> None:
        super().__init__(engine.output, engine.forward)
        self._engine = engine

    def wait_for_pass(self) -> None:
        self._engine.may_step(interrupted=bool)

    def sleep(self, seconds: float) -> None:
        if seconds or this_thread() is not self.thread:
            sleep(seconds)


def _next_chunk(real: Any, queue: Any) -> Any:
    chunk = real(queue)
    _ROOMS[this_thread()] = number_of(chunk.room) if chunk else 0
    return chunk


@cache
def _install() -> None:
    install_edges()
    simulate_around({"sglang.srt.disaggregation.common.utils:FastQueue.get": _next_chunk})


class Engine(ScriptedHost):
    def __init__(self, name: str, env: dict[str, str], **arguments: Any) -> None:
        super().__init__(name)
        _install()
        self.port = arguments["disaggregation_bootstrap_port"]
        self.ends: dict[str, Any] = {}  # why each request ended
        self.rooms: dict[BatchCopy, int] = {}  # of each copy to a peer
        self._tokens: dict[str, list[int]] = {}  # each request's prompt and right output
        self._due: dict[str, deque[int]] = {}  # what it has yet to give
        self._namespaces: dict[str, int] = {}
        self.server = ScriptedServer(self)
        self.server.build(self.process, arguments, env)
        self.process.spawn(self.server.run, "scheduler")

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
        tokens = self._tokens[rid_of(room)] = list(prompt)
        for _ in range(count + 1):
            tokens.append(next_token(tokens[-1], len(tokens)))
        self._due[rid_of(room)] = deque(tokens[len(prompt) :])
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

    def assert_no_request_in(self, table: str) -> None:
        """It is named as `Class.attribute`, and has ten minutes to drop them."""
        tables = SchedulerTables(self.server.scheduler, lambda number: number)

        def left() -> list[int]:
            return [each.request for each in tables.entries() if each.name == table]

        run_until(lambda: not left())
        assert not left(), f"the ended requests {left()} are kept for ever in {table}"

    def assert_writes_are_held_by(self, decode: "Engine") -> None:
        """A write may touch memory until it is done, or for T_err after it has failed."""
        scheduler = decode.server.scheduler
        size, nothing_held = scheduler.page_size, scheduler.req_to_token_pool.req_to_token[0, :0]
        for copy in self.copies:
            over = copy.ok or (copy.ok is False and WORLD.now_ns >= copy.ended_ns + T_ERR_NS)
            row = decode.server.row_of(rid_of(self.rooms[copy])) if self.rooms[copy] else None
            with decode.process.entered():
                layers = _slots_of(scheduler, nothing_held if row is None else row)
            for words, slots in layers if self.rooms[copy] and not over else ():
                freed = set(range(len(words) // size)) - set((slots // size).tolist())
                starts = [span.start for span in _word_spans(words, torch.tensor(list(freed)) * size)]
                assert not any(start in written for written in copy.writes for start in starts), (
                    f"the KV cache is corrupted: a copy for room {self.rooms[copy]} may write a freed page"
                )

    def plan_copy(self, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> BatchCopy:
        copy = super().plan_copy(sources, targets, sizes)
        self.rooms[copy] = _ROOMS.get(this_thread(), 0)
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

    def forward(self, runner: Any, batch: Any) -> torch.Tensor:
        """Each slot gets a tag of the tokens up to it."""
        ends, fed = batch.seq_lens.tolist(), iter(batch.input_ids.tolist())
        counts = batch.extend_seq_lens_cpu if batch.forward_mode.is_extend() else [1] * len(ends)
        kernel, writes, checks = Work(f"the forward pass of {' '.join(batch.rids)}", self, [], []), [], []
        for rid, row, end, count in zip(batch.rids, batch.req_pool_indices, ends, counts, strict=True):
            tokens, start, stamps = self._tokens[rid][:end], end - count, list[int]()
            if [next(fed) for _ in range(count)] != tokens[start:]:
                WRONG.append(f"request {rid} is fed a wrong token")
            extend_stamps(stamps, tokens, namespace=self._namespaces[rid])
            layers = _slots_of(self.server.scheduler, runner.req_to_token_pool.req_to_token[row, :end])
            for layer, (words, slots) in enumerate(layers):
                tags = torch.tensor(stamps) | group_bits(layer)
                first = max(0, start - runner.sliding_window_size) if layer else 0
                writes.append(partial(words.__setitem__, slots[start:], tags[start:]))
                checks.append(partial(_check, f"request {rid}, layer {layer}", words, slots, tags, first))
                kernel.reads += _word_spans(words, slots[first:start])
                kernel.writes += _word_spans(words, slots[start:])
        current_stream().launch(partial(self.launch, kernel, [*writes, *checks]))
        return torch.tensor(
            [next_token(self._tokens[rid][end - 1], end) for rid, end in zip(batch.rids, ends, strict=True)]
        )


def _check(label: str, words: torch.Tensor, slots: torch.Tensor, tags: torch.Tensor, first: int) -> None:
    if wrong := (first + (words[slots] != tags)[first:].nonzero()[:, 0]).tolist():
        WRONG.append(f"{label}: attention read wrong KV at positions {wrong}")


def _slots_of(scheduler: Any, row: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each layer: the first word of each of its keys, and where a row's tokens lie among them."""
    allocator, row = scheduler.token_to_kv_pool_allocator, row.long().clone()
    spaces = list(allocator.id_spaces().values()) if scheduler.is_hybrid_swa else None
    keys = map(allocator.get_kvcache().get_key_buffer, range(scheduler.model_config.num_hidden_layers))
    return [
        (each.as_subclass(torch.Tensor).view(torch.int64)[:, 0, 0], spaces[n].ids(row) if spaces else row)
        for n, each in enumerate(keys)
    ]


def _word_spans(words: torch.Tensor, slots: torch.Tensor) -> list[range]:
    starts = [words.data_ptr() + slot * words.stride(0) * 8 for slot in slots.tolist()]
    return [range(start, start + 8) for start in starts]
