"""The one scheduler: plans steps, applies their results, and ends or preempts requests."""

from cluster.engine.admission import Admitter
from cluster.engine.chain import Chain
from cluster.engine.connector import Batch
from cluster.engine.kv.cache import KvCache
from cluster.engine.loads import Loads
from cluster.engine.policy import Policy
from cluster.engine.queues import Queues
from cluster.engine.sequence import Sequence, State
from cluster.protocol.commands import PENDING, Chunk, Forward, Preempted
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, Sampled
from cluster.protocol.messages import Finish, Output
from cluster.protocol.outbox import Outbox


class Scheduler:
    """The oldest running request can always finish, since it may preempt all the others."""

    def __init__(
        self,
        config: Config,
        queues: Queues,
        kv: KvCache,
        out: Outbox,
        policy: Policy,
        chain: Chain,
        loads: Loads,
        admitter: Admitter,
    ) -> None:
        self.live, self.waiting, self.running = queues.live, queues.waiting, queues.running
        self._engine, self._capture = config.engine, config.capture_experts
        self._queues, self._kv, self._out, self._policy = queues, kv, out, policy
        self._chain, self._loads, self._admitter = chain, loads, admitter
        self._in_flight: dict[int, Batch] = {}  # by operation
        self._starved = False  # a running request lacks blocks, so none is admitted
        self._runs = 0
        self._ended_runs: list[int] = []

    def add(self, seq: Sequence) -> None:
        self._queues.move(seq, "arrive")
        self._chain.arrived(seq)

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
        while self.waiting and not self._starved:
            if len(self.running) + len(self._loads.active) >= self._engine.max_seqs:
                return
            seq = self._policy.next_to_admit(self.waiting)
            if not self._admitter.admit(seq, budget):
                return
            if seq.state is State.RUNNING:
                budget -= self._add_chunk(batch, seq, min(budget, seq.capacity - seq.scheduled))

    def _add_chunk(self, batch: Batch, seq: Sequence, budget: int) -> int:
        start = seq.scheduled
        known = len(seq.tokens) - start
        drafts: tuple[int, ...] = ()
        if known > 1:
            tokens = tuple(seq.tokens[start : start + self._policy.chunk_tokens(seq, min(known, budget))])
        else:
            tokens = (seq.tokens[start] if known == 1 else PENDING,)
            if self._engine.draft_tokens:
                most = min(self._engine.draft_tokens, budget - 1, seq.last_position - start - 1)
                drafts = self._policy.drafts(seq, most)
                tokens += drafts
        end = start + len(tokens)
        if end > seq.capacity and not self._kv.grow(seq, end):
            if seq.just_loaded and start < seq.capacity:
                self._out.mark("runs_on_its_reservation")
                return self._add_chunk(batch, seq, seq.capacity - start)
            if not self._preempt_for(seq, end):
                return 0
        context, replay = None, False
        if not seq.run:
            self._runs = seq.run = self._runs + 1
            context, replay = tuple(seq.tokens[:start]), seq.replay
        chunk = Chunk(
            run=seq.run,
            request=seq.request,
            start=start,
            tokens=tokens,
            tables=seq.tables,
            sample=end >= len(seq.tokens),
            drafts=len(drafts),
            unsure=-known if known < 0 else 0,
            context=context,
            replay=replay,
            experts=self._capture,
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
            self._preempt(self._policy.victim(candidates))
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
        for observer in self._chain.observers:
            observer.step_issued(op, batch)

    def apply(self, done: ComputeDone) -> None:
        """Take in a step's results. Those of a request that has since ended or restarted are dropped."""
        batch = self._in_flight.pop(done.op, [])
        for observer in self._chain.observers:
            observer.step_done(batch, done)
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
            finish = self.accept(seq, sampled) if chunk.sample else None
            self.settle(seq)
            if finish:
                self.end(seq, finish)

    def accept(self, seq: Sequence, sampled: Sampled) -> Finish | None:
        """Append sampled tokens and report them. Returns how they end the request, if they do."""
        offset = len(seq.tokens) - len(seq.request.prompt)
        tokens, logprobs = sampled.tokens, sampled.logprobs
        kept, finish = seq.accept(tokens)
        if finish:
            tokens, logprobs = tokens[:kept], logprobs[:kept]
        seq.logprob = logprobs[-1]
        if top := sampled.top:
            top = top[:kept]
            seq.top = top[-1:]
        for observer in self._chain.observers:
            observer.accepted(seq, kept)
        if not seq.silent:
            admission = None if seq.reported else seq.admission
            seq.reported = True
            attempt, rows = seq.request.attempt, seq.output_rows
            output = Output(attempt, offset, tokens, logprobs, admission=admission, experts=rows, top=top)
            self._out.outputs.append(output)
        return finish

    def settle(self, seq: Sequence) -> None:
        """More is computed: publish it, and only then let the windows give up blocks."""
        if seq.computed // self._kv.block_size > seq.settled_blocks:
            self._kv.publish(seq)
            self._chain.computed(seq)
        if seq.scheduled >= seq.trim_at:
            self._kv.trim(seq)

    def end(self, seq: Sequence, finish: Finish, error: str = "") -> None:
        was, seq.finish, seq.error = seq.state, finish, error
        self._stop(seq, "end")
        if was is State.LOADING:
            self._loads.abandon(seq)
        else:
            self._kv.free(seq)
        if not seq.silent:
            offset = len(seq.tokens) - len(seq.request.prompt)
            self._out.outputs.append(Output(seq.request.attempt, offset, (), (), finish, error, seq.granted))

    def requeue(self, seq: Sequence) -> None:
        """Take its blocks away. It starts again from its known tokens, ahead of newer requests."""
        self._stop(seq, "requeue")
        self._kv.free(seq)
        seq.restart()

    def requeue_all(self) -> None:
        for seq in self.running[::-1]:
            self._preempt(seq)

    def _preempt(self, seq: Sequence) -> None:
        self._out.emit(Preempted(seq.request.attempt))
        self.requeue(seq)

    def _stop(self, seq: Sequence, cause: str) -> None:
        self._queues.move(seq, cause)
        if seq.run:
            self._ended_runs.append(seq.run)
            seq.run = 0
        self._chain.left(seq)
