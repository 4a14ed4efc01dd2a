"""Decides whether anything explains a stray completion, a timeout, a failed copy or request, or lost work."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import NamedTuple

from cluster.check.excuses import Symptom, symptom_of
from cluster.check.late_messages import LateMessages
from cluster.protocol.config import Config
from cluster.protocol.events import HeldUp
from cluster.protocol.faults import Fault
from cluster.protocol.ids import Address
from cluster.protocol.messages import CopyFailed, ExcuseReason
from cluster.protocol.results import Check, Violation
from cluster.protocol.subject import Contract

_CHECKS: dict[Symptom, Check] = {
    "stray": "completion",
    "expiry": "leak",
    "failure": "outcome",
    "abort": "outcome",
    "recompute": "reuse",
    "wait": "progress",
}
_LIVE_SLACK_NS = 1_000_000_000
_SHORTEST_TIMEOUTS_PER_LEASE = 6  # a handshake gets 5 s, and a lease 30


def explained_by(fault: Fault) -> set[Symptom]:
    """What a fault can do to its own request."""
    if fault.kind in ("delay", "drop") and fault.aim != "completion":
        return {"stray", "expiry", "failure", "wait"}
    if fault.kind == "transfer_fail":  # at `decode` it can be a late report on a load that has ended
        return {"failure", "stray"} if fault.point == "decode" else {"failure"}
    own: dict[str, set[Symptom]] = {
        "abort": {"abort"},
        "error": {"failure"},
        "reject": {"failure"},
        "retry": {"abort", "stray", "failure", "wait"},
        "duplicate": {"stray"},
        "delay": {"stray", "wait"},
        "drop": {"wait"},
    }
    return own.get(fault.kind, set())


class Suspect(NamedTuple):
    """A symptom that is a violation unless a cause is found for it."""

    symptom: Symptom
    request: int | None
    worker: str
    message: str
    at_ns: int


class FailedCopy(NamedTuple):
    suspect: Suspect
    ends: frozenset[Address]


@dataclass(slots=True)
class Use:
    """A request's stay on a worker, or its use of that worker's KV."""

    worker: Address
    from_ns: int
    until_ns: float = inf  # a failure after this has another cause; a stray or an expiry may not
    handed_off_ns: int | None = None


class Downtime(NamedTuple):
    """Of one worker, or of the link between two."""

    workers: frozenset[Address]
    from_ns: int
    until_ns: float
    warning: str = ""  # if no injected fault made it
    reason: str = ""  # likewise, as it is counted


class Causes:
    """A symptom can reach the driver before its cause, by another worker, so the verdict waits for rest."""

    def __init__(self, config: Config, contract: Contract) -> None:
        self.warnings: list[str] = []  # causes that were needed, and were not injected
        self.excused: Counter[str] = Counter()  # `excused.<reason>`: the symptoms that those explained
        self._config, self._contract = config, contract
        self._late_messages = LateMessages(config)
        self._excuses: defaultdict[int | None, dict[ExcuseReason, int]] = defaultdict(dict)  # from when
        self._resets: defaultdict[str, list[int]] = defaultdict(list)  # by worker
        self._slack_ns = round(2e6 * config.cost.slowest_ms) if config.runtime == "sim" else _LIVE_SLACK_NS
        self._injected: defaultdict[int | None, set[Symptom]] = defaultdict(set)
        self._suspects: list[Suspect] = []
        self._uses: defaultdict[int, list[Use]] = defaultdict(list)
        self._failed_copies: list[FailedCopy] = []
        self._late: set[int | None] = set()
        self._deaths: dict[Address, Downtime] = {}
        self._pauses: list[Downtime] = []  # in the order they began
        self._resumes_ns: dict[Address, int] = {}
        self._paused_ns = self._longest_pause_ns = 0
        self._outages: list[Downtime] = []
        self._slow_calls: list[Downtime] = []
        self._slow_look_ups: list[Downtime] = []
        self._slow_calls_ns = 0

    def routed(self, request: int, worker: Address, source: Address | None, now_ns: int) -> None:
        """An attempt begins on `worker`, with KV from `source`."""
        uses = self._uses[request]
        handed_off_ns = uses[-1].handed_off_ns if uses else None
        waited_ns = 0 if handed_off_ns is None else now_ns - handed_off_ns  # for a decode worker to come back
        if source and 2 * waited_ns >= self._config.transfer.lease_ns and not self._contract.shows_leases:
            self.excuse(request, "hand-off-timed-out")
        for use in uses:
            use.until_ns = min(use.until_ns, now_ns)
        uses += [Use(each, now_ns) for each in (source, worker) if each]

    def handed_off(self, request: int, now_ns: int) -> None:
        self._uses[request][-1].handed_off_ns = now_ns

    def has_its_kv(self, request: int, now_ns: int) -> None:
        """The attempt has given a token, so it needs only its own worker from here on."""
        for use in self._uses[request][:-1]:
            use.until_ns = min(use.until_ns, now_ns)

    def injected(self, request: int, symptoms: set[Symptom]) -> None:
        self._injected[request] |= symptoms
        # A message can be so late that its worker no longer remembers whose it was.
        self._injected[None] |= symptoms

    def excuse(self, request: int, reason: ExcuseReason, from_ns: int = 0) -> None:
        known = self._excuses[request]
        known[reason] = min(from_ns, known.get(reason, from_ns))

    def held_up(self, late: HeldUp, requests_per_pass: int) -> None:
        if not self._contract.shows_leases:  # otherwise the lease check sees which came too late
            self._late_messages.add(late, requests_per_pass)

    def reset(self, worker: Address, now_ns: int) -> None:
        self._resets[worker.name].append(now_ns)

    def came_late(self, request: int | None) -> None:
        self._late |= {request, None}

    def died(self, worker: Address, now_ns: int) -> None:
        self._deaths.setdefault(worker, Downtime(frozenset([worker]), now_ns, inf))

    def paused(self, worker: Address, now_ns: int, duration_ns: int) -> None:
        """One that comes during another may have to wait for it."""
        until_ns = self._resumes_ns[worker] = max(now_ns, self._resumes_ns.get(worker, 0)) + duration_ns
        self._pauses.append(Downtime(frozenset([worker]), now_ns, until_ns))
        self._paused_ns += duration_ns
        self._longest_pause_ns = max(self._longest_pause_ns, until_ns - now_ns)

    def call_struck(self, worker: Address, fault: Fault, target: str, now_ns: int) -> None:
        """A call that names its blocks excuses their requests itself. A look-up or a store that fails only
        costs a hit, so it excuses nothing."""
        until_ns, here = now_ns + fault.window_ns, frozenset([worker])
        if fault.kind.endswith("_delay"):
            slow = self._slow_look_ups if target == "lookup" else self._slow_calls
            slow.append(Downtime(here, now_ns, until_ns + fault.duration_ns))
            self._slow_calls_ns += fault.window_ns + fault.duration_ns
        elif fault.refuses_hand_off(target):
            # An engine may shun a peer that refused, for a backoff that doubles from a second or so.
            backoff_ns = fault.window_ns + self._config.transfer.lease_ns // 15
            self._outages.append(Downtime(here, now_ns, until_ns + backoff_ns))
        elif target in ("handshake", "notify", "receive", "socket"):
            self._outages.append(Downtime(here, now_ns, until_ns))

    def unreachable(self, worker: Address, from_ns: int, until_ns: int) -> None:
        warning = f"{worker} did not answer for {(until_ns - from_ns) / 1e9:.0f} s"
        self._outages.append(Downtime(frozenset([worker]), from_ns, until_ns, warning, "worker-unreachable"))

    def copy_failed(self, worker: Address, failure: CopyFailed, now_ns: int) -> None:
        message = f"copy {failure.transfer} of request {failure.request}, with {failure.peer}, failed"
        suspect = Suspect("failure", failure.request, worker.name, message, now_ns)
        ends = frozenset([worker, failure.peer])
        self._failed_copies.append(FailedCopy(suspect, ends))
        if failure.outage_ns is not None:
            warning = f"the link between {worker} and {failure.peer} was down"
            self._outages.append(Downtime(ends, now_ns - failure.outage_ns, now_ns, warning, "link-down"))

    def saw(self, symptom: Symptom, request: int | None, worker: str, message: str, now_ns: int) -> None:
        if symptom not in self._injected.get(request, ()):  # or a server would keep every hang-up
            self._suspects.append(Suspect(symptom, request, worker, message, now_ns))

    def unexplained(self) -> list[Violation]:
        left = [copy.suspect for copy in self._failed_copies if not self._had_to_fail(copy)]
        left += [suspect for suspect in self._suspects if not self._is_explained(suspect)]
        left.sort(key=lambda suspect: suspect.symptom == "wait")  # what came of a wait says more
        return [
            Violation(
                _CHECKS[symptom],
                f"{message}, which no injected fault explains",
                request,
                worker,
                rule=f"unexplained-{symptom}",
            )
            for symptom, request, worker, message, _ in left
        ]

    def _had_to_fail(self, copy: FailedCopy) -> bool:
        """Only a dead end or a broken link makes a copy fail. Its request may then fail with it."""
        at_ns = copy.suspect.at_ns
        for down in *self._deaths_of(copy.ends), *self._outages:
            if down.workers <= copy.ends and self._near(at_ns, at_ns, down):
                self._injected[copy.suspect.request].add("failure")
                return self._accept(down.reason, down.warning)
        return False

    def _is_explained(self, suspect: Suspect) -> bool:
        """Whatever can fail a request can fail its load instead, and so make it compute its prompt."""
        symptom, request = suspect.symptom, suspect.request
        alike: set[Symptom] = {symptom, "failure"} if symptom == "recompute" else {symptom}
        if alike & self._injected[request]:
            return True
        if symptom == "abort":
            return False
        for down in self._downtimes_for(suspect):
            if down.from_ns - self._slack_ns <= suspect.at_ns and down.workers <= self._used(suspect, down):
                return self._accept(down.reason, down.warning)
        uses = self._uses[request] if request is not None else []
        began_ns = uses[0].from_ns if uses else 0
        if symptom == "recompute" and any(
            began_ns <= at_ns <= suspect.at_ns + self._slack_ns for at_ns in self._resets[suspect.worker]
        ):
            return True
        # An engine only polls its timeouts, so it tells of one a little after it has acted on it.
        seen_by_ns = suspect.at_ns + self._slack_ns + self._config.transfer.lease_ns // 3
        for reason, from_ns in self._excuses[request].items():
            if from_ns <= seen_by_ns and symptom_of(reason, self._contract.recomputes_failed_loads) in alike:
                return self._accept(reason)
        if self._contract.shows_leases:
            late = request in self._late
        else:
            late = self._late_messages.can_cause(symptom, request, began_ns, suspect.at_ns)
        warning = "a lease's heartbeats or release came late (raise transfer.lease_s)"
        return late and self._accept("late-message", warning)

    def _downtimes_for(self, suspect: Suspect) -> Iterator[Downtime]:
        """Those that might bear on it. A long run has too many to try each on every suspect."""
        first_pause = 0
        if suspect.request is None:
            yield from self._deaths.values()
        elif uses := self._uses[suspect.request]:
            if suspect.symptom != "wait":  # a death is what it should have noticed
                yield from self._deaths_of({use.worker for use in uses})
            earliest_ns = uses[0].from_ns - self._slack_ns - self._longest_pause_ns
            first_pause = bisect_left(self._pauses, earliest_ns, key=attrgetter("from_ns"))
        if 3 * self._paused_ns >= self._config.transfer.lease_ns:  # or nothing could have timed out
            yield from (self._pauses[number] for number in range(first_pause, len(self._pauses)))
        if _SHORTEST_TIMEOUTS_PER_LEASE * self._slow_calls_ns >= self._config.transfer.lease_ns:
            yield from self._slow_calls
            if suspect.symptom != "wait":  # an engine can always give a look-up up, and compute
                yield from self._slow_look_ups
        yield from self._outages

    def _deaths_of(self, workers: Set[Address]) -> list[Downtime]:
        return [self._deaths[worker] for worker in workers if worker in self._deaths]

    def _used(self, suspect: Suspect, down: Downtime) -> Set[Address]:
        """The workers that its request used during that downtime."""
        if suspect.request is None:
            return down.workers
        return {
            use.worker
            for use in self._uses[suspect.request]
            if self._near(use.from_ns, use.until_ns if suspect.symptom == "failure" else inf, down)
        }

    def _near(self, from_ns: float, until_ns: float, down: Downtime) -> bool:
        """Whether the two overlap, given that the driver hears of everything a little late."""
        return from_ns <= down.until_ns + self._slack_ns and down.from_ns - self._slack_ns <= until_ns

    def _accept(self, reason: str, warning: str = "") -> bool:
        """Notes a cause that was needed, unless it was an injected fault, which has no `reason`."""
        text = f"{warning}, by no injected fault; that excuses the requests that it touched"
        if reason:
            self.excused[f"excused.{reason}"] += 1
        if warning and text not in self.warnings:
            self.warnings.append(text)
        return True
