"""Judges how a request's wait for KV ended. A timeout of half a minute here is of several in use."""

from typing import Any

from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.messages import Excuse
from cluster.subjects.hosted.node import LEASE_S, HostedNode, HostedNodes
from cluster.subjects.vllm.frontend import LiveRequest
from cluster.subjects.vllm.handoff import VllmHandoff
from cluster.subjects.vllm.options import options_of

IDLE_WAIT_S = 0.85 * LEASE_S  # on the engine's clock: just under the timeouts that would end it
_BACKOFF_S = 2


class WaitWatch:
    def __init__(self, node: HostedNode) -> None:
        self._node = node
        self._first_loads_ns: dict[Address, int] = {}  # when the first from each peer ended

    def looked_up(self, attempt: LiveRequest, since_ns: int) -> None:
        waited_ns = self._node.out.now_ns - since_ns
        self._node.judge_wait(
            attempt.request.id, waited_ns, IDLE_WAIT_S, "a look-up that held up the scheduler"
        )

    def load_ended(self, attempt: LiveRequest) -> None:
        handoff, since_ns = attempt.submit.handoff or attempt.submit.earlier_turn, attempt.loading_ns
        attempt.loads_ended += 1  # a later one, as after a preemption, is from a store
        if not isinstance(handoff, VllmHandoff) or since_ns is None or attempt.loads_ended > 1:
            return
        node, request, peer = self._node, attempt.request.id, handoff.lease.issuer
        if peer.incarnation and options_of(node.config).keeps_engine_id:
            # Only a load that fails can tell an engine that what it knows of this id is out of date.
            learnt_ns = self._first_loads_ns.setdefault(peer, node.out.now_ns)
            if since_ns <= learnt_ns + _BACKOFF_S * 1e9 / node.speed:
                node.out.send(DRIVER, Excuse("peer-restarted", request))
        if self._is_draining():
            node.out.send(DRIVER, Excuse("library-fault", request))
        other: Any = node.host.process.world.shared(HostedNodes)[peer]
        if not other.host.process.alive:
            node.wait_ended(request, peer, since_ns)
        elif (leg := other.frontend.attempts.get(handoff.request_id)) and (
            ended_ns := leg.granted_ns or leg.aborted_ns
        ):
            since_ns, now_ns = max(since_ns, ended_ns), node.out.now_ns
            idle_ns = (
                now_ns - since_ns - sum(each.lanes.copying_ns(since_ns, now_ns) for each in (node, other))
            )
            node.judge_wait(
                request, idle_ns, IDLE_WAIT_S, f"{peer}, which had ended its leg and was copying nothing"
            )

    def _is_draining(self) -> bool:
        """After a refusal, NIXL fails new reads from that peer until those in flight have ended."""
        node, now_ns = self._node, self._node.out.now_ns
        if (refused_ns := node.host.faults.refused_ns) is None:
            return False
        idle_ns = now_ns - refused_ns - node.lanes.copying_ns(refused_ns, now_ns)
        return (
            now_ns - refused_ns < node.config.transfer.lease_ns and idle_ns <= _BACKOFF_S * 1e9 / node.speed
        )
