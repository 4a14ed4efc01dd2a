"""A hunt with a base: each scenario that could differ runs on both trees."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from cluster.findings.shipped import shipped_findings
from cluster.interrupts import uninterrupted
from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.results import Finding, Hunt
from cluster.runtime.isolation.child import watch
from cluster.search.gate.aim import AimedPlanner
from cluster.search.gate.change import Change
from cluster.search.gate.compare import BY_COMPARISON, is_past_the_end, worse
from cluster.search.gate.judge import Judge
from cluster.search.gate.other_process import OtherProcess
from cluster.search.gate.trees import trees_for
from cluster.search.hunt import Search, count_scenario, same_as, shrink_finding, with_standing
from cluster.search.isolated import IsolatedTrial, try_isolated
from cluster.search.plan import Planner
from cluster.search.probes import imported_files, probes_in
from cluster.search.sources import engine_files
from cluster.search.trial import Failure, Trial
from cluster.search.watchdog import OutOfTime
from cluster.subjects.registry import subject_for

_SAMPLED = 3  # of the scenarios that pass, one in so many runs on the base, until the trees have differed
_SELDOM = 10  # scenarios; until a changed line has run in so many, each of them runs on the base
_SHRINK_SHARE = 8  # of the usual trials, one in so many: about as long as a fresh process takes to start


@contextmanager
def gate_for(base: str | Path, config: Config, jobs: int) -> Iterator["Gate"]:
    """The base's process starts at once, and imports its engine while this one does."""
    with ExitStack() as stack:
        trees = stack.enter_context(trees_for(base, config))
        with uninterrupted():
            process = stack.enter_context(closing(OtherProcess(config, trees.folder, jobs)))
        change = Change(trees, engine_files(config), subject_for(config).package)
        if not change.targets:
            names = ", ".join(home.name for home in trees.homes)
            raise RunError(f"nothing to test: no Python statement of {names} differs from {base}")
        yield Gate(config, change, process, jobs)


@dataclass
class _Pending:
    number: int
    config: Config
    changed: Trial
    ticket: int | None  # of its run on the base, if that has started


class Gate(Search):
    def __init__(self, config: Config, change: Change, base: OtherProcess, jobs: int) -> None:
        self._config, self._change, self._base, self._jobs = config, change, base, jobs
        self._take_turns = False  # once a scenario creates files, which the other tree's would see
        self._pending: deque[_Pending] = deque()
        self._arrived = 0
        self._names: dict[int, str] = {}
        self._doubted_fixes: set[tuple[str, str | None]] = set()
        self._only_refused_now: list[str] = []
        known = [each.fails.finding for each in shipped_findings(config.subject)]
        self._judge = Judge(self._pair, known)

    @contextmanager
    def planner(self, base: Config) -> Iterator[Planner]:
        """Every scenario goes on past a violation, so that a bug of the base hides nothing."""
        planner = AimedPlanner(replace(base, on_violation="continue"), self._change)
        self._names = planner.repro_names
        files, near = self._change.files, engine_files(base)
        engine = f"{subject_for(base).package}/"
        likely = {name: path for name, path in files.items() if name in near or not name.startswith(engine)}
        if self._change.is_large:  # many are of connectors that no scenario imports
            imported = imported_files()
            likely = {name: path for name, path in likely.items() if str(path) in imported}
        with probes_in(likely, if_imported=files):
            yield planner

    def findings(self, hunt: Hunt, results: Iterator[tuple[Config, Trial]]) -> Iterator[Finding | None]:
        for config, trial in results:
            is_sampled = self._arrived % _SAMPLED == 0 or self._arrived in self._names
            compared = trial.failures or trial.refusal is not None or (is_sampled and self._may_differ(trial))
            ticket = self._base.start(config, alone=self._take_turns) if compared else None
            self._pending.append(_Pending(self._arrived, config, trial, ticket))
            self._arrived += 1
            while self._pending and self._is_due(self._pending[0]):
                yield self._judged(hunt, self._pending.popleft())
        while self._pending:
            yield self._judged(hunt, self._pending.popleft())

    def refine(self, finding: Finding, deadline: float | None, save: Callable[[], None]) -> None:
        """A fresh process starts while it is shrunk."""
        with ExitStack() as stack:
            with uninterrupted():
                fresh = stack.enter_context(closing(OtherProcess(self._config, None)))
            attempt = partial(self._attempt, finding.id, try_isolated)
            plain = replace(finding.repro, on_violation="stop")
            trial = attempt(plain, None)
            if trial.finding:
                finding.repro = plain
            else:
                trial = attempt(finding.repro, None)
            trials = subject_for(plain).space.shrink_trials // _SHRINK_SHARE
            with suppress(OutOfTime):
                if trial.finding:
                    shrink_finding(finding, trial, deadline, save, attempt, trials)
            if finding.id in BY_COMPARISON:
                finding.repro = replace(finding.repro, search=replace(plain.search, vary=()))
            again = self._attempt(finding.id, lambda config, _: fresh.try_alone(config), finding.repro, None)
            finding.replayed = again.finding is not None

    def finish(self, hunt: Hunt) -> None:
        hunt.changed_lines = self._change.lines()
        blamed = {finding.id for finding in hunt.findings.values() if not finding.on_base}
        if not blamed:
            hunt.notices += [
                f"{name} was worse after the change in {count:,} scenarios and better in "
                f"{self._judge.better[name]:,}, but not steadily, so it is put down to timing"
                for name, count in self._judge.worse.items()
            ]
        hunt.warnings += self._change.warnings()
        if refusals := self._only_refused_now:
            hunt.warnings.append(
                f"{len(refusals):,} scenarios that the base runs are refused after the change: {refusals[0]}"
            )

    def _may_differ(self, trial: Trial) -> bool:
        return not trial.cut and bool(
            self._change.may_matter_anywhere or self._change.reached_by(trial.lines)
        )

    def _is_due(self, first: _Pending) -> bool:
        if first.ticket is None or self._take_turns or len(self._pending) > 2 * self._jobs:
            return True
        return self._base.has_ended(first.ticket)

    def _judged(self, hunt: Hunt, pending: _Pending) -> Finding | None:
        config, changed = pending.config, pending.changed
        if (number := count_scenario(hunt, changed)) is None:
            return None
        is_rare = self._change.count(changed.lines) <= _SELDOM
        name = self._names.get(pending.number)
        if not any(each.violation.check in ("crash", "progress") for each in changed.failures):
            hunt.good_loads.update({k: n for k, n in changed.coverage.items() if k.startswith("loads.")})
        elif not name:
            hunt.ended_early += 1
        ticket = pending.ticket
        have_differed = self._judge.shifts or self._judge.worse or self._judge.better
        if ticket is None and (is_rare or have_differed) and self._may_differ(changed):
            ticket = self._base.start(config, alone=self._take_turns)
        if ticket is None:
            return None
        base = self._on_base(config, ticket)
        hunt.coverage["gate.compared"] += 1
        if changed.refusal is not None and base.refusal is None and not changed.crash_at_start:
            self._only_refused_now.append(changed.refusal)

        def finding(failure: Failure, on_base: bool) -> Finding:
            found = Finding(failure.id, number, config, failure.violation, failure.story)
            return with_standing(hunt, replace(found, on_base=on_base, shipped_repro=name))

        its_own = worse(changed, base)
        for failure in changed.failures[:1]:
            if failure not in its_own:
                _add(hunt.findings, f"{failure.id} on the base", finding(failure, True))
        for failure in base.failures[:1] if changed.refusal is None else ():
            if not (is_past_the_end(failure, changed) or failure not in worse(base, changed)):
                self._note_fix(hunt, finding(failure, True))
        for failure in {failure.id: failure for failure in its_own}.values():
            if earlier := same_as(hunt, finding(failure, False)):
                earlier.count += 1
        for failure in self._judge.suspects(config, changed, base):
            if same_as(hunt, found := finding(failure, False)):
                continue
            if found.known or self._is_to_blame(config, failure):
                hunt.findings[f"{failure.id} {number}"] = found
                if base.refusal is not None:
                    hunt.notices.append(f"{failure.id} is in what the base refuses to run: {base.refusal}")
                if not found.is_mild:  # the scenario's other failures may be its effects
                    return found if found.is_new else None
        return None

    def _is_to_blame(self, config: Config, failure: Failure) -> bool:
        return self._judge.is_to_blame(self._judge.plainest(config, failure), failure.id)

    def _note_fix(self, hunt: Hunt, finding: Finding) -> None:
        """One id can have several causes, so each shipped repro is a finding of its own."""
        key = f"{finding.id} {finding.shipped_repro}"
        if (finding.id, finding.shipped_repro) in self._doubted_fixes:
            return
        if key in hunt.fixed or self._judge.is_fixed(finding.repro, finding.id):
            _add(hunt.fixed, key, finding)
        else:
            self._doubted_fixes.add((finding.id, finding.shipped_repro))

    def _on_base(self, config: Config, ticket: int) -> Trial:
        if trial := self._base.result(ticket):
            return trial
        self._take_turns = True
        return self._base.try_alone(config)

    def _pair(self, config: Config) -> tuple[Trial, Trial]:
        if not self._take_turns:
            ticket = self._base.start(config, alone=False)
            with ExitStack() as stack:
                with uninterrupted():
                    running = stack.enter_context(closing(IsolatedTrial(config, None, alone=False)))
                while not running.has_ended():
                    watch([running.child])
                changed, base = running.result(), self._base.result(ticket)
            if changed and base:
                return changed, base
            self._take_turns = True
        return try_isolated(config), self._base.try_alone(config)

    def _attempt(
        self, name: str, run: Callable[[Config, float | None], Trial], config: Config, deadline: float | None
    ) -> Trial:
        """A trial that fails only if this scenario is worse after the change in that way."""
        changed = run(config, deadline)
        if (
            name in BY_COMPARISON
            or changed.crash_at_start
            or any(each.id == name for each in changed.failures)
        ):
            for each in worse(changed, self._base.try_alone(config)):
                if each.id == name:
                    return Trial(
                        violation=each.violation, finding=name, story=each.story, fired=changed.fired
                    )
        return Trial(refusal=changed.refusal)


def _add(findings: dict[str, Finding], key: str, finding: Finding) -> None:
    if findings.setdefault(key, finding) is not finding:
        findings[key].count += 1
