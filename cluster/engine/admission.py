"""Starts a waiting request: a local hit, then perhaps a load, then room to compute."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cluster.engine.connector import Load
from cluster.engine.sequence import Sequence, State
from cluster.protocol.commands import Admitted
from cluster.protocol.messages import Admission

if TYPE_CHECKING:
    from cluster.engine.node import Node


class Admitter:
    def __init__(self, node: Node) -> None:
        self.node = node

    def needs_replay(self, seq: Sequence, tokens: int, loaded: frozenset[int]) -> bool:
        """A start past token 0 must rebuild the private groups, unless its load carries them."""
        return tokens > 0 and len(self.node.kv.cacheable | loaded) < len(self.node.kv.managers)

    def admit(self, seq: Sequence, budget: int) -> bool:
        """Leave it loading, or running with room for a first chunk within `budget`; False if it must wait."""
        node, kv = self.node, self.node.kv
        if node.experts:
            node.experts.look_up(seq)
        hit = kv.local_hit(seq)
        offer = node.connector.offer(seq, hit) if seq.may_load else None
        tokens = offer.tokens if offer else hit
        groups = node.connector.loaded_groups(seq) if offer else frozenset()
        asynchronous = offer is not None and not offer.synchronous
        if asynchronous:
            end = min(tokens + node.loads.lookahead(), seq.last_position)
        elif budget:
            end = tokens + node.policy.chunk_tokens(seq, min(len(seq.tokens) - tokens, budget))
        else:
            return False
        allocation = kv.admit(seq, hit, tokens, end, groups, asynchronous)
        if allocation is None:
            return False
        seq.replay = self.needs_replay(seq, tokens, groups)
        if seq.admission is None:
            waited_ns = node.out.now_ns - seq.arrived_ns
            if seq.submit.handoff:
                seq.admission = Admission(decode_prefix_hit=hit)
            elif seq.submit.push_from:
                seq.admission = Admission(decode_prefix_hit=hit, queue_ns=waited_ns)
            else:
                seq.admission = Admission(prefix_hit=hit, offload_hit=tokens - hit, queue_ns=waited_ns)
        load = None
        if offer:
            load = Load(node.out.next_transfer(), seq, hit, tokens, allocation.loaded, offer.synchronous)
            kv.zeroing.flush()  # ahead of a synchronous copy
        if load and asynchronous:
            node.loads.begin(load)
        else:
            seq.state = State.RUNNING
            seq.computed = seq.scheduled = tokens
            node.out.emit(Admitted(seq.request.attempt, tokens))
        node.connector.admitted(seq, load)
        return True
