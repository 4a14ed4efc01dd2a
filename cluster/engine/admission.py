"""Starts a waiting request: a local hit, then perhaps a load, then room to compute."""

from cluster.engine.chain import Chain
from cluster.engine.kv.cache import KvCache
from cluster.engine.loads import Load, Loads
from cluster.engine.policy import Policy
from cluster.engine.queues import Queues
from cluster.engine.sequence import Sequence
from cluster.protocol.commands import Admitted
from cluster.protocol.messages import Admission
from cluster.protocol.outbox import Outbox


class Admitter:
    def __init__(
        self, queues: Queues, kv: KvCache, out: Outbox, policy: Policy, chain: Chain, loads: Loads
    ) -> None:
        self.kv, self.out, self.policy = kv, out, policy
        self._queues, self._chain, self._loads = queues, chain, loads

    def needs_replay(self, seq: Sequence, tokens: int, loaded: frozenset[int]) -> bool:
        """A start past token 0 must rebuild the private groups, unless its load carries them."""
        return tokens > 0 and self.kv.cacheable | loaded != self.kv.groups

    def admit(self, seq: Sequence, budget: int) -> bool:
        """Leave it loading, or running with room for a first chunk within `budget`; False if it must wait."""
        kv, chain = self.kv, self._chain
        for observer in chain.observers:
            observer.look_up(seq)
        hit = kv.local_hit(seq)
        offer = chain.offer(seq, hit) if seq.may_load else None
        tokens = offer.tokens if offer else hit
        groups = chain.loaded_groups(seq) if offer else frozenset()
        asynchronous = offer is not None and not offer.synchronous
        if asynchronous:
            end = min(tokens + self._loads.lookahead(), seq.last_position)
        elif budget:
            end = tokens + self.policy.chunk_tokens(seq, min(len(seq.tokens) - tokens, budget))
        else:
            return False
        allocation = kv.admit(seq, hit, tokens, end, groups, asynchronous)
        if allocation is None:
            return False
        seq.replay = self.needs_replay(seq, tokens, groups)
        if seq.admission is None:
            waited_ns = self.out.now_ns - seq.arrived_ns
            if seq.submit.handoff:
                seq.admission = Admission(decode_prefix_hit=hit, decode_queue_ns=waited_ns)
            elif seq.submit.push_from:
                seq.admission = Admission(decode_prefix_hit=hit, queue_ns=waited_ns)
            else:
                seq.admission = Admission(prefix_hit=hit, offload_hit=tokens - hit, queue_ns=waited_ns)
        load = None
        if offer:
            name = type(chain.chosen[seq.request.attempt]).__name__
            load = Load(
                self.out.next_transfer(), seq, hit, tokens, allocation.loaded, offer.synchronous, name
            )
            kv.zeroing.flush()  # ahead of a synchronous copy
        if load and asynchronous:
            self._loads.begin(load)
        else:
            if load:
                self._loads.count(load)
            self._queues.move(seq, "start")
            seq.computed = seq.scheduled = tokens
            self.out.emit(Admitted(seq.request.attempt, tokens))
        chain.admitted(seq, load)
        for observer in chain.observers:
            observer.started(seq, tokens)
        return True
