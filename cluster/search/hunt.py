"""Tries scenario after scenario, groups those that fail into findings, and shrinks the new ones."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from cluster.findings.ids import covers, full_id
from cluster.findings.severity import is_milder, severity_of
from cluster.findings.shipped import looks_like
from cluster.findings.traits import as_run
from cluster.protocol.config import Config
from cluster.protocol.errors import RunError, cause_in_words
from cluster.protocol.known_failure import Severity
from cluster.protocol.results import Finding, Hunt, Progress, Violation
from cluster.search import runner
from cluster.search.harm import whole_story
from cluster.search.isolated import is_isolated
from cluster.search.plan import Planner
from cluster.search.probes import probes_in
from cluster.search.shrink import Attempt, Shrinker
from cluster.search.sources import files_for_feedback
from cluster.search.trial import Trial
from cluster.search.warm_up import warm_up
from cluster.search.watchdog import OutOfTime

_SAVE_EVERY_S = 1


class Search:
    """What a hunt runs, and what it makes of the results. The merge gate has its own."""

    _last: Trial  # of the latest scenario, for the shrinker

    @contextmanager
    def planner(self, base: Config) -> Iterator[Planner]:
        with ExitStack() as stack:

            def put_probes_in() -> None:
                if is_isolated(base):  # kvrig's own engine marks its rare branches instead
                    stack.enter_context(probes_in(files_for_feedback(base)))

            yield Planner(base, put_probes_in)

    def trials(self, planner: Planner, limit: float, jobs: int, end: float | None) -> runner.Results:
        return runner.trials(planner, limit, jobs, end)

    def findings(self, hunt: Hunt, results: Iterator[tuple[Config, Trial]]) -> Iterator[Finding | None]:
        """For each scenario that is counted, its finding if that is new."""
        for config, trial in results:
            finding = _count(hunt, config, trial)
            self._last = trial
            yield finding

    def refine(self, finding: Finding, deadline: float | None, save: Callable[[], None]) -> None:
        with suppress(OutOfTime):
            shrinker = shrink_finding(finding, self._last, deadline, save)
            finding.needs = shrinker.needs()
            finding.story = whole_story(finding.repro, finding.violation, deadline) or finding.story
        save()

    def finish(self, hunt: Hunt) -> None:
        """However it ended."""


def hunt(
    base: Config,
    scenarios: int | None,
    seconds: float | None = None,
    jobs: int = 1,
    keep_going: bool = False,
    on_progress: Progress | None = None,
    known: Collection[str] = (),
    on_finding: Callable[[Hunt, Finding], None] = lambda hunt, finding: None,
    search: Search | None = None,
    severity: Severity = "slow",
) -> Hunt:
    """`on_finding` is called as soon as a new finding is reached, and again as its repro gets better."""
    result = Hunt(coverage=Counter(), refusals=Counter(), expected=frozenset(known), severity=severity)
    search = search or Search()
    if is_isolated(base):
        warm_up(base)
    end = time.monotonic() + seconds if seconds else None
    deadline = None if end is None else end + runner.GRACE_S
    try:
        with (
            search.planner(base) as planner,
            closing(search.trials(planner, scenarios or math.inf, jobs, end)) as results,
        ):
            for finding in search.findings(result, results):
                if finding:
                    on_finding(result, finding)
                    if not keep_going:
                        results.close()  # the other processes would only slow the shrinking
                    search.refine(finding, deadline, partial(on_finding, result, finding))
                if on_progress:
                    on_progress(result.scenarios, scenarios or result.scenarios + 1)
                if finding and not keep_going:
                    break
    except KeyboardInterrupt:
        result.stopped = "interrupted"
    except RunError as error:
        result.stopped = str(error)
    except Exception as error:
        if not any(finding.is_new for finding in result.findings.values()):
            raise
        result.stopped = cause_in_words(error)  # what it has found stands
    search.finish(result)
    if not (result.stopped or result.scenarios):
        result.stopped = "no scenario ended in time; raise --seconds"
    return result


def count_scenario(result: Hunt, trial: Trial) -> int | None:
    """Returns its number, unless it was cut."""
    if trial.cut:
        result.cut += 1
        return None
    result.scenarios += 1
    result.coverage.update(trial.coverage)
    if trial.refusal is not None:
        result.refusals[trial.refusal] += 1
    return result.scenarios - 1


def _count(result: Hunt, config: Config, trial: Trial) -> Finding | None:
    """Returns the finding, if it is a new one."""
    if (number := count_scenario(result, trial)) is None:
        return None
    if not trial.finding or not trial.violation:
        result.good_loads.update({key: n for key, n in trial.coverage.items() if key.startswith("loads.")})
        return None
    finding = with_standing(result, Finding(trial.finding, number, config, trial.violation, trial.story))
    finding.is_mild &= all(_is_mild(each.violation, result) for each in trial.failures)
    shipped = looks_like(replace(finding, repro=as_run(config, {index for index, _ in trial.fired})))
    finding.is_limit = bool(shipped and shipped.fails.documented_limit)
    if earlier := same_as(result, finding):
        earlier.count += 1
        return None
    result.findings[f"{finding.id} {number}"] = finding
    return finding if finding.is_new else None


def with_standing(result: Hunt, finding: Finding) -> Finding:
    """Notes what `--known` and `--severity` say of it."""
    finding.known = any(covers(name, finding.id, finding.repro) for name in result.expected)
    finding.is_mild = _is_mild(finding.violation, result)
    return finding


def _is_mild(violation: Violation, result: Hunt) -> bool:
    """Wrong KV never is: with a little more or less traffic, it is another request's."""
    return all(is_milder(severity_of(violation), than) for than in (result.severity, "wrong-kv"))


def same_as(result: Hunt, finding: Finding) -> Finding | None:
    """The earlier one that it counts towards. One that was passed over never stands for one that is not."""
    alike = (
        each
        for each in result.findings.values()
        if (each.id, each.known, each.is_mild, each.is_limit, each.on_base)
        == (finding.id, finding.known, finding.is_mild, finding.is_limit, finding.on_base)
    )
    return next(
        (each for each in alike if covers(full_id(each.id, each.repro), each.id, finding.repro)), None
    )


def shrink_finding(
    finding: Finding,
    trial: Trial,
    deadline: float | None,
    save: Callable[[], None],
    attempt: Attempt | None = None,
    trials: int | None = None,
) -> Shrinker:
    saved = time.monotonic()

    def on_better(config: Config, better: Trial) -> None:
        nonlocal saved
        assert better.violation
        finding.repro, finding.violation, finding.story = config, better.violation, better.story
        if time.monotonic() - saved > _SAVE_EVERY_S:
            save()
            saved = time.monotonic()

    shrinker = Shrinker(finding.repro, trial, deadline, on_better, attempt, trials)
    shrinker.run()
    finding.shrunk = True
    save()
    return shrinker
