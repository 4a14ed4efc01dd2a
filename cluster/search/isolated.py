"""Tries a scenario of foreign code in a process of its own, which leaves nothing behind for the next."""

import time
from contextlib import ExitStack, closing

from msgspec.structs import replace

from cluster.interrupts import uninterrupted
from cluster.protocol.config import Config
from cluster.protocol.results import Violation
from cluster.runtime.fatal import patience_s
from cluster.runtime.isolation.child import Child, Watcher, watch
from cluster.runtime.isolation.foreign import runs_foreign_code
from cluster.runtime.isolation.leftovers import Leftovers
from cluster.search.trial import Trial, fatal_trial, try_scenario, try_watched
from cluster.search.watchdog import OutOfTime
from cluster.workload.items import inline_items


class IsolatedTrial:
    """It starts at once. One that is not `alone` gives no result if it would create a file."""

    def __init__(self, config: Config, deadline: float | None, alone: bool = True) -> None:
        self.config = config
        self._deadline = deadline
        self._late_pulses: int | None = None  # as first seen past the deadline
        self._cut = False
        self._leftovers = Leftovers(alone)
        self.child = Child(self._work, patience_s(config, inline_items(config)))

    def has_ended(self) -> bool:
        """Past the deadline it is cut once it shows life. One that shows none may be a finding."""
        is_late = self._deadline is not None and time.monotonic() > self._deadline
        if is_late and not (self.child.done or self._cut):
            self._cut = self._late_pulses not in (None, self.child.pulses)
            self._late_pulses = self._late_pulses or self.child.pulses
        return self.child.done or self._cut

    def result(self) -> Trial | None:
        """Once it has ended. None if it must be run again, alone."""
        with closing(self):
            if self._cut:
                return Trial(cut=True)
            if self._leftovers.must_run_alone():
                return None
            outcome = self.child.result()
        return fatal_trial(self.config, outcome) if isinstance(outcome, Violation) else outcome

    def close(self) -> None:
        with uninterrupted():
            self.child.close()
            self._leftovers.clear()

    def _work(self, watcher: Watcher) -> Trial:
        self._leftovers.track()
        return try_watched(self.config, watcher.pulse)


def try_isolated(config: Config, deadline: float | None = None) -> Trial:
    """As `try_scenario`, which serves for kvrig's own engine: that keeps no state, and is quicker so."""
    if not is_isolated(config):
        return try_scenario(config, deadline)
    with ExitStack() as stack:
        with uninterrupted():
            running = stack.enter_context(closing(IsolatedTrial(config, deadline)))
        while not running.has_ended():
            watch([running.child])
        trial = running.result()
    assert trial
    if trial.cut:
        raise OutOfTime
    return trial


def is_isolated(config: Config) -> bool:
    return runs_foreign_code(replace(config, runtime="sim"))
