"""Shows the driver's traffic to the checkers that judge the whole run."""

from collections.abc import Mapping

from cluster.check.causes import Causes, explained_by
from cluster.check.outcome import OutcomeCheck
from cluster.check.progress import SPINNING, STILL, Livelock, Stillness, held, leaks, never_ends
from cluster.protocol.config import Config
from cluster.protocol.events import ClientAbort, Event, OutputWrong, Received, WorkerLost, WorkerReady
from cluster.protocol.ids import Address
from cluster.protocol.messages import Anomaly, CopyFailed, Excuse, Fired, Found, Outputs, Report, Submit
from cluster.protocol.results import NEVER_RETURNS, Violation
from cluster.protocol.tags import MAX_POSITIONS
from cluster.subjects.registry import contract_for, subject_for

_MAX_VIOLATIONS = 20
_UNREACHABLE_NS = 3_000_000_000


class Referee:
    """With checks off it still watches for a crash, a hang and a leak, which cost nothing to see."""

    def __init__(self, config: Config, max_context: int = MAX_POSITIONS) -> None:
        self.violations: list[Violation] = []
        self.stopped = False  # by a violation
        self.misread: set[int] = set()  # requests that read wrong KV
        contract = self._contract = contract_for(config)
        self.causes = Causes(config, contract)
        self.down: set[Address] = set()  # killed or lost, and not yet replaced
        self._config = config
        self._outcome = OutcomeCheck(self.causes, max_context) if config.checks else None
        self._stillness = Stillness(config, contract.longest_wait_leases)
        self._livelock = Livelock(config, contract.most_recomputes, contract.cancels_prefill)

    def submitted(self, worker: Address, submit: Submit, now_ns: int) -> None:
        request = submit.request
        self._moved(now_ns)
        self._livelock.submitted(len(request.prompt) + request.max_tokens)
        if self._outcome:
            handoff = submit.handoff or submit.earlier_turn
            source = handoff.lease.issuer if handoff else submit.push_from
            self.causes.routed(request.id, worker, source, now_ns)
            self._outcome.submitted(request)

    def event(self, event: Event, now_ns: int) -> None:
        match event:
            case Received(sender, Outputs(outputs)):
                self._moved(now_ns)
                if self._outcome:
                    for output in outputs:
                        self._add(self._outcome.output(output, sender.name, now_ns), final=False)
            case Received(sender, Fired(index, _, call, target)) if call:
                self.causes.call_struck(sender, self._config.faults[index], target, now_ns)
            case Received(sender, Fired(index, request)):
                self._fired(sender, index, request, now_ns)
            case Received(sender, Found(violation, final)):
                self._add(violation, final)
                if violation.rule == NEVER_RETURNS:  # it is killed for that, which is no second violation
                    self._went_down(sender, now_ns)
                if violation.check in ("content", "zeroing") and violation.request is not None:
                    self.misread.add(violation.request)
            case Received(message=Anomaly("late", request)):
                self.causes.came_late(request)
            case Received(message=Excuse(reason, request, just_now)):
                self.causes.excuse(request, reason, now_ns if just_now else 0)
            case Received(
                sender, Anomaly("stray" | "expiry" | "recompute" | "wait" as kind, request, message)
            ):
                self.causes.saw(kind, request, sender.name, message, now_ns)
            case Received(sender, CopyFailed() as failure) if self._outcome:
                self.causes.copy_failed(sender, failure, now_ns)
            case WorkerLost(worker, cause, external):
                if not external and worker not in self.down:
                    self._add(Violation("crash", f"{worker} died: {cause}", worker=worker.name))
                self._went_down(worker, now_ns)
            case WorkerReady(worker):
                self.down = {old for old in self.down if old.name != worker.name}
                self._moved(now_ns)
            case OutputWrong(violation):
                self._add(violation, final=False)
            case ClientAbort(request):
                self.causes.injected(request, {"abort"})

    def answered(self, worker: Address, asked_ns: int, now_ns: int) -> None:
        """A live worker that is this slow to answer a probe was cut off or frozen."""
        if self._config.runtime != "sim" and now_ns - asked_ns > _UNREACHABLE_NS:
            self.causes.unreachable(worker, asked_ns, now_ns)

    def check_progress(
        self, asked_ns: int, now_ns: int, reports: dict[str, Report], open_tokens: Mapping[int, int]
    ) -> None:
        """`open_tokens` has the length of each request that has not ended."""
        if self._stillness.is_final(asked_ns, now_ns, reports):
            self._add(never_ends(open_tokens, STILL, reports))
        elif self._livelock.is_spinning(asked_ns, reports, open_tokens.values()):
            self._add(never_ends(open_tokens, SPINNING, reports))

    def at_rest(self, asked_ns: int, now_ns: int, reports: dict[str, Report]) -> bool:
        """Whether all is back, once every request has ended."""
        if self._stillness.is_final(asked_ns, now_ns, reports):
            for leak in leaks(reports):
                self._add(leak)
        elif self._livelock.is_spinning(asked_ns, reports, ()):
            self._add(Violation("progress", f"every request has ended, but {SPINNING}", rule="livelock"))
        return not any(report.busy or held(report) for report in reports.values())

    def close(self) -> None:
        self.violations += self.causes.unexplained()[:_MAX_VIOLATIONS]

    def _fired(self, worker: Address, index: int, request: int, now_ns: int) -> None:
        fault = self._config.faults[index]
        self.causes.injected(request, explained_by(fault))
        if fault.kind == "reset":
            self.causes.reset(worker, now_ns)
        moves_timeouts = fault.kind == "clock_skew" and subject_for(self._config).runs_on_standins
        stops_heartbeats = fault.kind == "stall" and not self._contract.shows_leases  # they ride on its steps
        if fault.kind == "kill":
            self._went_down(worker, now_ns)
        elif fault.kind == "pause" or moves_timeouts or stops_heartbeats:
            self.causes.paused(worker, now_ns, abs(fault.duration_ns))
        elif fault.kind in ("abort", "error") and self._outcome:
            self._outcome.doom(request, fault.kind)

    def _went_down(self, worker: Address, now_ns: int) -> None:
        self.down.add(worker)
        self.causes.died(worker, now_ns)

    def _moved(self, now_ns: int) -> None:
        self._stillness.moved(now_ns)
        self._livelock.moved(now_ns)

    def _add(self, violation: Violation | None, final: bool = True) -> None:
        """No run goes on past a `final` one. In a run that goes on, one check does not crowd out another."""
        if violation is None:
            return
        self.stopped |= final or self._config.on_violation == "stop"
        if sum(found.check == violation.check for found in self.violations) < _MAX_VIOLATIONS:
            self.violations.append(violation)
