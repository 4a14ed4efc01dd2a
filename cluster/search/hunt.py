"""Tries scenario after scenario, groups those that fail into findings, and shrinks the new ones."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import closing, suppress

from cluster.protocol.config import Config
from cluster.protocol.errors import RunError, cause_in_words
from cluster.protocol.results import Finding, Hunt, Progress
from cluster.search import runner
from cluster.search.isolated import is_isolated
from cluster.search.plan import Planner
from cluster.search.shrink import Shrinker
from cluster.search.trial import Trial
from cluster.search.warm_up import warm_up
from cluster.search.watchdog import OutOfTime

_SAVE_EVERY_S = 1


def hunt(
    base: Config,
    scenarios: int | None,
    seconds: float | None = None,
    jobs: int = 1,
    keep_going: bool = False,
    on_progress: Progress | None = None,
    known: Collection[str] = (),
    on_finding: Callable[[Hunt, Finding], None] = lambda hunt, finding: None,
) -> Hunt:
    """`on_finding` is called as soon as a new finding is reached, and again as its repro gets better."""
    result = Hunt(coverage=Counter(), refusals=Counter(), expected=frozenset(known))
    if is_isolated(base):
        warm_up(base)
    end = time.monotonic() + seconds if seconds else None
    deadline = None if end is None else end + runner.GRACE_S
    try:
        with closing(runner.trials(Planner(base), scenarios or math.inf, jobs, end)) as results:
            for config, trial in results:
                finding = _count(result, config, trial)
                if finding:
                    on_finding(result, finding)
                    if not keep_going:
                        results.close()  # the other processes would only slow the shrinking
                    with suppress(OutOfTime):
                        _shrink(finding, trial, deadline, lambda: on_finding(result, finding))  # noqa: B023
                if on_progress:
                    on_progress(result.scenarios, scenarios or result.scenarios + 1)
    except KeyboardInterrupt:
        result.stopped = "interrupted"
    except RunError as error:
        result.stopped = str(error)
    except Exception as error:
        if all(finding.known for finding in result.findings.values()):
            raise
        result.stopped = cause_in_words(error)  # what it has found stands
    if not (result.stopped or result.scenarios):
        result.stopped = "no scenario ended in time; raise --seconds"
    return result


def _count(result: Hunt, config: Config, trial: Trial) -> Finding | None:
    """Returns the finding, if it is a new one."""
    if trial.cut:
        result.cut += 1
        return None
    number = result.scenarios
    result.scenarios += 1
    result.coverage.update(trial.coverage)
    if trial.refusal is not None:
        result.refusals[trial.refusal] += 1
    if not trial.finding or not trial.violation:
        result.good_loads.update({key: n for key, n in trial.coverage.items() if key.startswith("loads.")})
        return None
    if trial.finding in result.findings:
        result.findings[trial.finding].count += 1
        return None
    known = trial.finding in result.expected
    finding = Finding(trial.finding, number, config, trial.violation, trial.story, known=known)
    result.findings[finding.id] = finding
    return None if known else finding


def _shrink(finding: Finding, trial: Trial, deadline: float | None, save: Callable[[], None]) -> None:
    saved = time.monotonic()

    def on_better(config: Config, better: Trial) -> None:
        nonlocal saved
        assert better.violation
        finding.repro, finding.violation, finding.story = config, better.violation, better.story
        if time.monotonic() - saved > _SAVE_EVERY_S:
            save()
            saved = time.monotonic()

    Shrinker(finding.repro, trial, deadline, on_better).run()
    finding.shrunk = True
    save()
