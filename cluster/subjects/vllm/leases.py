"""Tells the `leak` check of a hand-off whose blocks came back only because its time ran out."""

from cluster.protocol.commands import Expired
from cluster.protocol.config import Config
from cluster.protocol.ids import DRIVER
from cluster.protocol.messages import Abort, Excuse, Message, Release
from cluster.protocol.outbox import Outbox
from cluster.protocol.recent import Recent
from cluster.subjects.hosted.lanes import Job
from cluster.subjects.vllm.frontend import Frontend

# vLLM leaves a lease to time out after a failed read, and sends no heartbeat while a step is stuck. Only
# under these faults, unless they hold up a load, must every lease come back in time.
_HARMLESS = frozenset(["abort", "error", "reject", "evict", "reset", "corrupt"])


class LeaseWatch:
    def __init__(self, config: Config, frontend: Frontend, out: Outbox) -> None:
        self._frontend, self._out, self._lease_ns = frontend, out, config.transfer.lease_ns
        harmless = all(fault.kind in _HARMLESS and fault.point != "loading" for fault in config.faults)
        self._strict = harmless and frontend.harness.releases_unread
        self._settled: Recent[int, None] = Recent()  # attempts that were released or given up
        self._pushed: Recent[int, None] = Recent()  # requests

    def message(self, message: Message) -> None:
        if isinstance(message, Abort):  # vLLM has no way to revoke a lease, so it must time out
            self._settled.put(message.attempt, None)
        elif isinstance(message, Release) and (
            request_id := self._frontend.request_by_lease.get(message.lease)
        ):
            self._settled.put(self._frontend.attempts[request_id].request.attempt, None)

    def pushed(self, job: Job) -> None:
        if job.target.tier == "pool":
            self._pushed.put(job.attempt.request.id, None)

    def ended(self, request_id: str) -> None:
        lease, attempt = self._frontend.leases.get(request_id), self._frontend.attempts.get(request_id)
        if not (lease and attempt and attempt.granted_ns):
            return
        if attempt.request.attempt in self._settled or attempt.request.id in self._pushed:
            return
        if self._out.now_ns - attempt.granted_ns >= self._lease_ns:
            self._out.mark("lease_expired")
            if not self._frontend.renews_leases:
                self._out.send(DRIVER, Excuse("hand-off-timed-out", attempt.request.id, just_now=True))
            elif self._strict:
                self._out.emit(Expired(lease))
