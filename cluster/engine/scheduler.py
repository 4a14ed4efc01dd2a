"""The one scheduler: plans steps, applies their results, and ends or preempts requests."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from cluster.engine.sequence import Sequence, State
from cluster.engine.stores.experts.updates import Rows
from cluster.protocol.commands import PENDING, Chunk, Forward
from cluster.protocol.events import ComputeDone, Sampled
from cluster.protocol.messages import Finish, Output

if TYPE_CHECKING:
    from cluster.engine.node import Node

Batch = list[tuple[Sequence, Chunk]]


class Scheduler:
    """The oldest running request can always finish, since it may preempt all the others."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.live: dict[int, Sequence] = {}  # by attempt
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._engine = node.config.engine
        self._capture = node.config.capture_experts
        self._kv = node.kv
        self._out = node.out
        self._in_flight: dict[int, Batch] = {}  # by operation
        self._starved = False  # a running request lacks blocks, so none is admitted
        self._runs = 0
        self._ended_runs: list[int] = []

    def add(self, seq: Sequence) -> None:
        self.live[seq.request.attempt] = seq
        self.waiting.append(seq)
        self.node.connector.arrived(seq)

    def plan(self) -> None:
        """Fill the compute lane with steps, and start every load that fits."""
        while len(self._in_flight) < self._engine.steps_in_flight:
            batch: Batch = []
            self._admit(batch, self._continue(batch))
            if not batch:
                return
            self._issue(batch)
        self._admit([], 0)

    def _continue(self, batch: Batch) -> int:
        """Add the running requests' chunks. Returns the tokens left in the step."""
        budget = self._engine.max_batched_tokens
        self._starved = False
        for seq in self.running:  # a preemption removes only later entries
            if budget and seq.scheduled < seq.last_position:
                budget -= self._add_chunk(batch, seq, budget)
        return budget

    def _admit(self, batch: Batch, budget: int) -> None:
        node = self.node
        while self.waiting and not self._starved:
            if len(self.running) + len(node.loads.active) >= self._engine.max_seqs:
                return
            seq = node.policy.next_to_admit(self.waiting)
            if not node.admitter.admit(seq, budget):
                return
            self.waiting.remove(seq)
            if seq.state is State.RUNNING:
                self.running.append(seq)
                budget -= self._add_chunk(batch, seq, min(budget, seq.capacity - seq.scheduled))

    def _add_chunk(self, batch: Batch, seq: Sequence, budget: int) -> int:
        start = seq.scheduled
        known = len(seq.tokens) - start
        drafts: tuple[int, ...] = ()
        if known > 1:
            tokens = tuple(seq.tokens[start : start + self.node.policy.chunk_tokens(seq, min(known, budget))])
        else:
            tokens = (seq.tokens[start] if known == 1 else PENDING,)
            if self._engine.draft_tokens:
                most = min(self._engine.draft_tokens, budget - 1, seq.last_position - start - 1)
                drafts = self.node.policy.drafts(seq, most)
                tokens += drafts
        end = start + len(tokens)
        if end > seq.capacity and not self._kv.grow(seq, end):
            if seq.just_loaded and start < seq.capacity:
                self._out.mark("runs_on_its_reservation")
                return self._add_chunk(batch, seq, seq.capacity - start)
            if not self._preempt_for(seq, end):
                return 0
        sample = end >= len(seq.tokens)
        unsure = -known if known < 0 else 0
        context, replay = None, False
        if not seq.run:
            self._runs = seq.run = self._runs + 1
            context, replay = tuple(seq.tokens[:start]), seq.replay
        chunk = Chunk(
            seq.run,
            seq.request,
            start,
            tokens,
            seq.tables,
            sample,
            len(drafts),
            unsure,
            context,
            replay,
            self._capture,
        )
        seq.scheduled = end
        batch.append((seq, chunk))
        return len(tokens)

    def _preempt_for(self, seq: Sequence, end: int) -> bool:
        """Preempt younger requests until it has room, unless blocks are already on their way back."""
        self._starved = True
        while not self._kv.blocks_are_returning:
            younger = self.running[self.running.index(seq) + 1 :]
            candidates = [other for other in younger if not other.just_loaded]
            if not candidates:
                break
            self._out.mark("preempted")
            self.requeue(self.node.policy.victim(candidates))
            if self._kv.grow(seq, end):
                return True
        return False

    def _issue(self, batch: Batch) -> None:
        self._kv.zeroing.flush()
        op = self._out.next_op()
        for seq, _ in batch:
            seq.last_op = op
        self._in_flight[op] = batch
        self._out.counters["steps"] += 1
        self._out.emit(Forward(op, tuple([chunk for _, chunk in batch]), tuple(self._ended_runs)))
        self._ended_runs.clear()
        if self.node.experts:
            self.node.experts.step(op, batch)

    def apply(self, done: ComputeDone) -> None:
        """Take in a step's results. Those of a request that has since ended or restarted are dropped."""
        batch = self._in_flight.pop(done.op, [])
        rows = self.node.experts.consume(batch, done) if self.node.experts else {}
        for (seq, chunk), sampled in zip(batch, done.results, strict=True):
            if seq.run != chunk.run:
                self._out.mark("result_dropped")
                continue
            seq.just_loaded = False
            seq.computed += len(chunk.tokens)
            if chunk.drafts and (rejected := chunk.rejected(len(sampled.tokens))):
                self._out.mark("draft_rejected")
                seq.computed -= rejected
                seq.scheduled -= rejected
            finish = self.accept(seq, sampled, rows.get(chunk.run)) if chunk.sample else None
            self.settle(seq)
            if finish:
                self.end(seq, finish)

    def accept(self, seq: Sequence, sampled: Sampled, rows: Rows | None) -> Finish | None:
        """Append sampled tokens and report them. Returns how they end the request, if they do."""
        offset = len(seq.tokens) - len(seq.request.prompt)
        tokens, logprobs = sampled.tokens, sampled.logprobs
        kept, finish = seq.accept(tokens)
        if finish:
            tokens, logprobs = tokens[:kept], logprobs[:kept]
        seq.logprob = logprobs[-1]
        experts = self.node.experts.deliver(seq, rows, kept) if self.node.experts else b""
        if not seq.silent:
            admission = None if seq.reported else seq.admission
            seq.reported = True
            self._out.outputs.append(
                Output(seq.request.attempt, offset, tokens, logprobs, None, "", None, admission, experts)
            )
        return finish

    def settle(self, seq: Sequence) -> None:
        """More is computed: publish it, and only then let the windows give up blocks."""
        if seq.computed // self._kv.block_size > seq.settled_blocks:
            self._kv.publish(seq)
            self.node.connector.computed(seq)
        if seq.scheduled >= seq.trim_at:
            self._kv.trim(seq)

    def end(self, seq: Sequence, finish: Finish, error: str = "") -> None:
        was, seq.state, seq.finish, seq.error = seq.state, State.ENDED, finish, error
        del self.live[seq.request.attempt]
        if was is State.WAITING:
            self.waiting.remove(seq)
        self._stop(seq)
        if was is State.LOADING:
            self.node.loads.abandon(seq)
        else:
            self._kv.free(seq)
        if not seq.silent:
            offset = len(seq.tokens) - len(seq.request.prompt)
            self._out.outputs.append(Output(seq.request.attempt, offset, (), (), finish, error, seq.granted))

    def requeue(self, seq: Sequence) -> None:
        """Take its blocks away. It starts again from its known tokens, ahead of newer requests."""
        self._stop(seq)
        self._kv.free(seq)
        seq.restart()
        seq.state = State.WAITING
        self.waiting.appendleft(seq)

    def _stop(self, seq: Sequence) -> None:
        if seq in self.running:
            self.running.remove(seq)
        if seq.run:
            self._ended_runs.append(seq.run)
            seq.run = 0
        self.node.connector.left(seq)
