"""The worker's half of the capture: files each step's rows under their hashes, and emits those asked for."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.engine.kv.groups import MANAGERS
from cluster.engine.stores.experts.store import CaptureError, RowKey, RowStore
from cluster.engine.stores.experts.updates import Routed, Rows, Share, Update
from cluster.protocol.layout import Layout
from cluster.protocol.outbox import Outbox


class RowBuffer:
    """Holds only what the store does not: the unfinished tail, and full blocks that have yet to leave."""

    def __init__(self, start: int, block_size: int, row_bytes: int) -> None:
        if start % block_size:
            raise CaptureError(
                f"a capture starts at position {start}, inside a block, with no rows behind it"
            )
        self.end = start
        self.blocks: dict[int, bytes] = {}  # by table entry
        self.tail = b""
        self._block_size = block_size
        self._row_bytes = row_bytes

    def append(self, start: int, rows: bytes) -> None:
        if start != self.end:
            problem = "leave a gap" if start > self.end else "overlap"
            raise CaptureError(f"rows from position {start} {problem}: those so far end at {self.end}")
        data, block_bytes = self.tail + rows, self._block_size * self._row_bytes
        whole = len(data) - len(data) % block_bytes
        for entry, offset in enumerate(range(0, whole, block_bytes), start // self._block_size):
            self.blocks[entry] = data[offset : offset + block_bytes]
        self.tail = data[whole:]
        self.end += len(rows) // self._row_bytes

    def get(self, entry: int) -> bytes | None:
        return self.tail if entry == self.end // self._block_size else self.blocks.get(entry)


@dataclass(slots=True)
class CapturedRun:
    generation: int
    start: int  # of its first step
    buffer: RowBuffer
    emit_from: int | None
    published: int  # blocks that the store has had, or had already
    keys: list[RowKey] = field(default_factory=list)  # each is pinned
    rejected: int = 0  # drafts, over all its steps
    pending: int = 0  # outputs not yet consumed


class Pending(NamedTuple):
    op: int
    shares: list[tuple[Share, int]]  # with the run's `rejected` when the step was planned


class Capture:
    def __init__(self, layout: Layout, steps_in_flight: int, store: RowStore, out: Outbox) -> None:
        self.runs: dict[int, CapturedRun] = {}
        self._layout = layout
        self._steps_in_flight = steps_in_flight
        self._store = store
        self._out = out
        self._generation = 0
        self._pending: deque[Pending] = deque()
        self._finished: list[int] = []  # runs not yet torn down, in the order they ended
        # With a full group every pin stands for a block in the pool, so the store cannot overflow.
        self._runs_outgrow_pool = not any(MANAGERS[group.kind].keeps_all for group in layout.groups)

    def begin(self, update: Update, op: int = 0) -> None:
        """Take in an update, and expect an output from `op` if it has shares. This waits for nothing."""
        self._check(update)
        self._generation = update.generation
        shares = [(share, self._join(share).rejected) for share in update.shares]
        if shares:
            self._pending.append(Pending(op, shares))
        for number, hashes in update.hashes.items():
            run = self._run(number)
            keys = [(run.generation, block_hash) for block_hash in hashes]
            self._store.pin(keys)
            run.keys += keys
        self._finished += update.finished
        if any(self._run(number).pending for number in update.finished):
            self._out.mark("teardown_waits_for_output")
        self._publish(update.hashes)

    def consume(self, op: int, outputs: Mapping[int, Routed]) -> dict[int, Rows]:
        """File a step's rows, and return by run those to emit. A step that was never begun, such as a
        warm-up, gives nothing."""
        if all(step.op != op for step in self._pending):
            return {}
        if self._pending[0].op != op:
            raise CaptureError(f"step {op} is consumed before step {self._pending[0].op}")
        shares = self._pending.popleft().shares
        fresh = {share.run: self._gather(share, known, outputs[share.run]) for share, known in shares}
        self._publish(fresh)
        emitted = {}
        for share, _ in shares:
            run = self.runs.get(share.run)
            if run and run.emit_from is not None and share.sample and share.run not in self._finished:
                emitted[share.run] = self._emit(run, run.emit_from, fresh[share.run])
        return emitted

    def can_tear_down(self, run: CapturedRun) -> bool:
        """A step in flight still has rows for it."""
        return not run.pending

    def block_rows(self, run: CapturedRun, entry: int) -> bytes:
        rows = run.buffer.get(entry)
        if rows is None and entry >= len(run.keys):
            raise CaptureError(f"block {entry} of a cached prefix has neither rows nor a hash")
        return self._store.get(run.keys[entry]) if rows is None else rows

    def _check(self, update: Update) -> None:
        if update.generation < self._generation:
            raise CaptureError(
                f"the cache generation goes back from {self._generation} to {update.generation}"
            )
        if update.shares and len(self._pending) == self._steps_in_flight:
            raise CaptureError(f"a step begins with {len(self._pending)} outputs pending already")
        for share in update.shares:
            if share.run in update.finished:
                raise CaptureError(f"run {share.run} both runs and finishes in one step")

    def _run(self, number: int) -> CapturedRun:
        if number not in self.runs:
            raise CaptureError(f"the capture of run {number} was torn down, or never began")
        return self.runs[number]

    def _join(self, share: Share) -> CapturedRun:
        run = self.runs.get(share.run)
        if run is None:
            size, first = self._layout.block_size, 0 if share.behind else share.start
            buffer = RowBuffer(first, size, self._layout.row_bytes)
            buffer.append(first, share.behind)
            generation = self._generation - share.resets
            run = self.runs[share.run] = CapturedRun(
                generation, share.start, buffer, share.emit_from, first // size
            )
        elif (share.emit_from or 0) > (run.emit_from or 0):
            raise CaptureError(
                f"the scheduler has rows up to {share.emit_from}, ahead of the {run.emit_from} emitted"
            )
        run.pending += 1
        return run

    def _gather(self, share: Share, known_rejected: int, output: Routed) -> Rows:
        run, (rows, rejected) = self._run(share.run), output
        if rows.format != "h" or (rows.shape or ())[1:] != self._layout.expert_shape:
            raise CaptureError(f"rows must be int16 of shape {self._layout.expert_shape}, one per token")
        if len(rows) < share.tokens:
            raise CaptureError(f"a step of {share.tokens} tokens gave only {len(rows)} rows")
        if not 0 <= rejected <= share.drafts:
            raise CaptureError(f"{rejected} tokens were rejected, out of {share.drafts} drafts")
        start = share.start - (run.rejected - known_rejected)
        fresh = Rows(start, rows[: share.tokens - rejected].tobytes())
        run.buffer.append(*fresh)
        run.rejected += rejected
        run.pending -= 1
        return fresh

    def _publish(self, numbers: Iterable[int]) -> None:
        """Move these runs' keyed blocks to the store, in one batch with the teardowns that are due."""
        blocks: dict[RowKey, bytes] = {}
        for run in map(self._run, numbers):
            ready = min(len(run.keys), run.buffer.end // self._layout.block_size)
            for entry in range(run.published, ready):
                key = run.keys[entry]
                if key in self._store or key in blocks:
                    del run.buffer.blocks[entry]
                elif self._runs_outgrow_pool and len(blocks) == self._store.room:
                    self._out.mark("rows_stay_with_their_run")
                else:
                    blocks[key] = run.buffer.blocks.pop(entry)
            run.published = max(run.published, ready)
        due = [number for number in self._finished if self.can_tear_down(self.runs[number])]
        if blocks or due:
            self._finished = [number for number in self._finished if number not in due]
            # Tail first, which is the order in which the KV cache evicts.
            self._store.put(blocks, [key for number in due for key in reversed(self.runs.pop(number).keys)])

    def _emit(self, run: CapturedRun, start: int, fresh: Rows) -> Rows:
        size, row_bytes = self._layout.block_size, self._layout.row_bytes
        run.emit_from = max(start, run.buffer.end)
        if start >= fresh.start:
            return Rows(start, fresh.data[(start - fresh.start) * row_bytes :])
        entries = range(start // size, -(-fresh.start // size))
        earlier = b"".join([self.block_rows(run, entry) for entry in entries])
        skipped = entries.start * size
        return Rows(
            start, earlier[(start - skipped) * row_bytes : (fresh.start - skipped) * row_bytes] + fresh.data
        )
