"""What slow messages can do to an engine whose own heartbeats and timeouts kvrig does not see."""

from cluster.check.excuses import Symptom
from cluster.protocol.config import Config
from cluster.protocol.events import HeldUp
from cluster.protocol.messages import Heartbeat, Outputs, Probe, Release, Report, Submit

# In lease times.
_FIRST_HEARTBEAT = 0.8  # vLLM's reader gives up on a lease's last sixth, and needs a step to send one
_RENEWAL = 0.5  # a heartbeat adds two thirds, and the next is due after a sixth
_ANY_TIMEOUT = 0.25


class LateMessages:
    def __init__(self, config: Config) -> None:
        simulated = config.runtime == "sim" and not config.workers.colocated
        self._lease_ns = config.transfer.lease_ns
        self._usual_ns = (config.cost.latency_ms + config.cost.turn_ms) * 1e6 * simulated
        self._late: list[HeldUp] = []
        self._requests_per_pass = 1

    def add(self, late: HeldUp, requests_per_pass: int) -> None:
        self._requests_per_pass = requests_per_pass
        if not isinstance(late.message, Probe | Report):
            self._late.append(late)

    def can_cause(self, symptom: Symptom, request: int | None, from_ns: int, until_ns: int) -> bool:
        """In the time between the request's start and its symptom."""
        during = [each for each in self._late if each.from_ns <= until_ns and from_ns <= each.until_ns]
        if symptom != "expiry":  # it may have waited behind another request
            return self._longest_ns(during) >= _ANY_TIMEOUT * self._lease_ns
        index = None if request is None else request % self._requests_per_pass
        own = [each for each in during if index is None or index in each.requests or not each.requests]
        hand_off = [each for each in own if _has_hand_off(each)]
        submits = [each for each in own if isinstance(each.message, Submit) and each.message.handoff]
        words = [each for each in own if isinstance(each.message, Heartbeat | Release) or not each.requests]
        # The first heartbeat comes three messages after the grant, and a handshake before it.
        first_ns = sum(map(self._longest_ns, [hand_off, submits, words])) + self._usual_ns
        return first_ns >= _FIRST_HEARTBEAT * self._lease_ns or (
            self._longest_ns(words) >= _RENEWAL * self._lease_ns
        )

    def _longest_ns(self, messages: list[HeldUp]) -> float:
        return self._usual_ns + max((each.until_ns - each.from_ns for each in messages), default=0)


def _has_hand_off(late: HeldUp) -> bool:
    return isinstance(late.message, Outputs) and any(output.handoff for output in late.message.outputs)
