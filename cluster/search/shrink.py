"""Makes a failing scenario as small as it can be while it is still the same finding."""

from collections.abc import Callable, Iterator
from hashlib import blake2b
from itertools import islice

from msgspec.structs import replace

from cluster.protocol.config import Config, Search
from cluster.protocol.faults import WORKER_KINDS, Fault
from cluster.protocol.results import NEVER_RETURNS
from cluster.search import edits, moves
from cluster.search.isolated import try_isolated
from cluster.search.moves import Move
from cluster.search.needs import NeedFinder, differences
from cluster.search.sturdy import OTHER_TIMINGS, at_other_speeds, sturdier
from cluster.search.trial import Trial, is_as_bad
from cluster.subjects.registry import subject_for

# Those that take the most away for the fewest trials come first.
_MOVES: tuple[Move, ...] = (
    moves.fewer_requests,
    moves.fewer_faults,
    moves.fewer_delays,
    moves.plainer_clients,
    moves.smaller_blocks,
    moves.simpler_layout,
    moves.simpler_model,
    moves.simpler_policies,
    moves.simpler_timing,
    moves.simpler_arrivals,
    moves.shorter_requests,
    moves.simpler_faults,
    moves.tighter_pool,
)

_NEEDS_TRIALS = 150
_FEW_REQUESTS = 3

Attempt = Callable[[Config, float | None], Trial]
"""Tries a scenario, by a deadline."""


class _Spent(Exception):
    """The budget of trials is."""


class Shrinker:
    """Greedy. It calls `on_better` with each repro that it takes, so it can be stopped at any time."""

    def __init__(
        self,
        config: Config,
        trial: Trial,
        deadline: float | None,
        on_better: Callable[[Config, Trial], None],
        attempt: Attempt | None = None,
        trials: int | None = None,
    ) -> None:
        self._best, self._first = replace(config, search=Search()), trial
        self._latest = trial
        self._deadline, self._on_better = deadline, on_better
        self._attempt = attempt or try_isolated
        self._defaults = subject_for(config).defaults
        self._budget = trials or subject_for(config).space.shrink_trials
        self._tried: dict[bytes, Trial] = {}
        self._taken = {_key(self._best)}  # so that two moves cannot undo each other for ever
        self._level = 0  # at how many other timings the best must fail

    def run(self) -> None:
        """Raises `OutOfTime` at the deadline."""
        if self._first.violation and self._first.violation.rule == NEVER_RETURNS:
            return  # each trial would take the watchdog's whole time
        try:
            self._offer(self._with_faults_that_fired())
            self._reduce()
            if "ray" in subject_for(self._best).runtimes:  # its trials are quick, too
                if self._retime():
                    self._reduce()
                while self._harden():
                    self._reduce()
        except _Spent:
            pass

    def needs(self) -> tuple[str, ...] | None:
        """Moves the repro to the engine's defaults. Raises `OutOfTime` at the deadline."""
        if not self._defaults or (self._first.violation and self._first.violation.rule == NEVER_RETURNS):
            return None
        self._budget = _NEEDS_TRIALS
        self._taken.clear()
        try:
            return NeedFinder(self._best, self._defaults, self._offer).run()
        except _Spent:
            return None

    def _with_faults_that_fired(self) -> Config:
        """A rate becomes the requests that it struck, so that removing a request moves no fault."""
        faults, count = self._best.faults, len(edits.requests_of(self._best))
        struck = sorted({(index, request % count) for index, request in self._first.fired})
        return replace(self._best, faults=tuple(_aimed(faults[index], request) for index, request in struck))

    def _reduce(self) -> None:
        while sum(map(self._apply, _MOVES)):
            pass

    def _apply(self, move: Move) -> bool:
        """After a success it goes on from the same place: what failed before it would likely fail again."""
        place, improved = 0, False
        while True:
            candidates = enumerate(islice(filter(self._is_as_real, move(self._best)), place, None), place)
            found = next((number for number, candidate in candidates if self._offer(candidate)), None)
            if found is None:
                return improved
            place, improved = found, True

    def _retime(self) -> bool:
        count, violation = len(edits.requests_of(self._best)), self._latest.violation
        if count <= _FEW_REQUESTS or not violation or violation.request is None or violation.request < 0:
            return False
        return any(map(self._offer, moves.retimed_pairs(self._best, violation.request % count)))

    def _is_as_real(self, candidate: Config) -> bool:
        """Another project's engine is not shrunk away from its defaults, or to a pool that it refuses."""
        if not self._defaults:
            return True
        now, then = self._best, candidate
        if then.engine.block_size < now.engine.block_size or _missing_blocks(then) > _missing_blocks(now):
            return False
        return len(differences(then, self._defaults)) <= len(differences(now, self._defaults))

    def _harden(self) -> bool:
        """Take a scenario, even a larger one, that fails at more of the other timings."""
        self._level = start = sum(self._failures(self._best))
        while self._level < len(OTHER_TIMINGS):
            self._level += 1
            if not any(map(self._offer, sturdier(self._best))):
                self._level -= 1
                break
            self._level = sum(self._failures(self._best))
        return self._level > start

    def _offer(self, candidate: Config) -> bool:
        if candidate == self._best or _key(candidate) in self._taken or not edits.fits(candidate):
            return False
        connectors = subject_for(candidate).connectors
        if not set(connectors(candidate)) <= set(connectors(self._best)):
            return False  # its id would no longer cover the scenario that it came from
        trial = self._try(candidate)
        if not is_as_bad(trial, self._first) or not self._is_sturdy(candidate):
            return False
        self._best, self._latest = candidate, trial
        self._taken.add(_key(candidate))
        self._on_better(candidate, trial)
        return True

    def _is_sturdy(self, candidate: Config) -> bool:
        passes = (failed for failed in self._failures(candidate) if not failed)
        return not self._level or next(islice(passes, len(OTHER_TIMINGS) - self._level, None), True)

    def _failures(self, config: Config) -> Iterator[bool]:
        assert self._first.violation
        for other in at_other_speeds(config):
            violation = self._try(other).violation
            yield violation is not None and violation.check == self._first.violation.check

    def _try(self, config: Config) -> Trial:
        key = _key(config)
        if key not in self._tried:
            if self._budget <= 0:
                raise _Spent
            self._tried[key] = trial = self._attempt(config, self._deadline)
            self._budget -= trial.refusal is None
            trial.reached.clear()
            trial.lines.clear()
        return self._tried[key]


def _missing_blocks(config: Config) -> int:
    return max(0, edits.least_pool(config) - config.engine.blocks)


def _aimed(fault: Fault, request: int) -> Fault:
    strikes_once = (
        fault.at_ms is not None and fault.kind in WORKER_KINDS and fault.request is fault.rate is None
    )
    return fault if strikes_once else replace(fault, rate=None, request=request)


def _key(config: Config) -> bytes:
    return blake2b(repr(config).encode(), digest_size=16).digest()
