"""The scheduler's half of the capture: tells the worker a run's hashes as its blocks are scheduled."""

from dataclasses import dataclass

from cluster.engine.kv.cache import KvCache
from cluster.engine.sequence import Sequence
from cluster.engine.stores.experts.updates import Share, Update
from cluster.protocol.commands import Chunk, Published
from cluster.protocol.outbox import Outbox


@dataclass(slots=True)
class Told:
    run: int
    blocks: int = 0


def client_position(seq: Sequence, total: int) -> int | None:
    """The first row that the client lacks once `total` tokens are known: each brings the rows before it."""
    asked = seq.request.experts_from
    if asked is None or total == len(seq.request.prompt):
        return asked
    return max(asked, total - 1)


class Announcer:
    """The worker pins an entry for each hash, so early ones overflow a store sized like the pool."""

    def __init__(self, kv: KvCache, out: Outbox) -> None:
        self._kv = kv
        self._out = out
        self._told: dict[Sequence, Told] = {}
        self._hashes: dict[int, list[int]] = {}
        self._finished: list[int] = []

    def bound_on_step(self, seq: Sequence) -> int:
        """For a request in the step just scheduled, which now counts as in flight."""
        return self._covered_tokens(seq)

    def bound_on_update(self, seq: Sequence) -> int:
        """For a request with no new step."""
        return self._covered_tokens(seq)

    def bound_on_finish(self, seq: Sequence) -> int:
        """For one that ends or is preempted. The last sampled token is not run, unless it is in flight."""
        return self._covered_tokens(seq)

    def hashes_to_announce(self, seq: Sequence, bound: int) -> list[int]:
        """Those not yet told, of whole blocks of known tokens within the bound."""
        told, blocks = self._told[seq].blocks, min(bound, len(seq.tokens)) // self._kv.block_size
        if blocks > len(seq.hashes):
            seq.extend_hashes(self._kv.block_size)
        return seq.hashes[told:blocks]

    def schedule(self, seq: Sequence, chunk: Chunk, behind: bytes = b"") -> Share:
        """The chunk is in a step that has just been issued."""
        if seq not in self._told:
            self._told[seq] = Told(chunk.run)
        self._tell(seq, self.bound_on_step(seq))
        # A hand-off carries every row, whatever the client asked for.
        emit_from = 0 if seq.submit.prefill_only else client_position(seq, len(seq.tokens))
        resets = self._kv.generation - seq.generation
        return Share(
            chunk.run, chunk.start, len(chunk.tokens), emit_from, chunk.sample, chunk.drafts, behind, resets
        )

    def finish(self, seq: Sequence) -> None:
        """Its run is over. If it runs again, everything is told again."""
        if seq in self._told:
            self._tell(seq, self.bound_on_finish(seq))
            self._finished.append(self._told.pop(seq).run)

    def update(self, shares: list[Share]) -> Update:
        stepping = {share.run for share in shares}
        for seq, told in self._told.items():
            if told.run not in stepping:
                self._tell(seq, self.bound_on_update(seq))
        update = Update(self._kv.generation, shares, self._hashes, self._finished)
        self._hashes, self._finished = {}, []
        return update

    def _covered_tokens(self, seq: Sequence) -> int:
        return self._kv.publishable_tokens(seq) + seq.scheduled - seq.computed

    def _tell(self, seq: Sequence, bound: int) -> None:
        if hashes := self.hashes_to_announce(seq, bound):
            told = self._told[seq]
            told.blocks += len(hashes)
            self._hashes[told.run] = hashes
            if self._out.checked:
                self._out.emit(Published("experts", seq.request, told.blocks * self._kv.block_size))
