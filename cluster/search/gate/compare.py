"""Says in what one tree's run of a scenario is worse than the other's."""

import math
from collections.abc import Iterator
from itertools import cycle
from random import Random
from typing import Literal

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.results import Violation
from cluster.search.edits import least_blocks, with_engine
from cluster.search.trial import Failure, Trial
from cluster.subjects.registry import subject_for

LESS_REUSE = "reuse/less-than-the-base"
MORE_EXPIRIES = "leak/more-expiries-than-the-base"
BY_COMPARISON = (LESS_REUSE, MORE_EXPIRIES)
"""No check sees these in one tree's run."""

# A factor and a number of blocks. In another pool, a stale block is reused at another moment.
_POOLS = ((1, 0), (0, 0), (1, 1), (1, 0), (0.75, 0), (1, -1))


def worse(this: Trial, other: Trial) -> list[Failure]:
    """The failures that `other` lacks or has later; if neither has any, what it does better."""
    if this.crash_at_start and other.refusal is None and not other.cut:
        return [this.crash_at_start]
    if this.failures or other.failures or this.refusal is not None or other.refusal is not None:
        return [each for each in this.failures if not any(_covers(theirs, each) for theirs in other.failures)]
    found = []
    mine, theirs = (each.coverage["mark.lease_expired"] for each in (this, other))
    if mine > theirs:
        message = f"hand-offs whose blocks came back only by timing out: {mine}, where the base has {theirs}"
        found.append(_by_comparison("leak", MORE_EXPIRIES, message))
    if this.reuse < other.reuse:
        message = f"less KV is reused or handed off: {this.reuse}, where the base has {other.reuse}"
        found.append(_by_comparison("reuse", LESS_REUSE, message))
    return found


def _by_comparison(check: Literal["leak", "reuse"], name: str, message: str) -> Failure:
    rule = name.partition("/")[2]
    note = "Every check holds, so `kvrig run` passes. To see it again, hunt the repro with the same --base."
    return Failure(name, Violation(check, message, note=note, rule=rule), [f"1. {message}"])


def _covers(theirs: Failure, mine: Failure) -> bool:
    """A crash is known by how far the run got, since moving a line changes its id."""
    if theirs.violation.check == mine.violation.check == "crash":
        return mine.ended >= theirs.ended if mine.id == theirs.id else mine.steps == theirs.steps
    return (theirs.id, theirs.violation.request) == (mine.id, mine.violation.request)


def is_past_the_end(failure: Failure, other: Trial) -> bool:
    """Whether the other run stopped before it could have had this one. A livelock takes thousands of steps
    to be sure of, so how far a run got is told by the requests that have ended too."""
    stops = [each for each in other.failures if each.violation.check in ("crash", "progress")]
    at_the_end = failure.violation.check == "leak"
    return any(at_the_end or each.steps <= failure.steps or each.ended <= failure.ended for each in stops)


def variants(config: Config) -> Iterator[Config]:
    """Endless. The same requests and faults, with what a harmless change may shift shifted."""
    rng, cost, blocks = Random(0), config.cost, config.engine.blocks
    least = min(blocks, least_blocks(config))

    def shifted(value: float, spread: float) -> float:
        return round(value * math.pow(spread, rng.uniform(-1, 1)), 4)

    for factor, more in cycle(_POOLS):
        spread = rng.choice([1.1, 1.3, 2])
        speeds = replace(
            cost,
            prefill_ms=(shifted(cost.prefill_ms[0], spread), *cost.prefill_ms[1:]),
            decode_ms=(shifted(cost.decode_ms[0], spread), *cost.decode_ms[1:]),
            latency_ms=shifted(cost.latency_ms, spread),
        )
        order = rng.randrange(1000) if subject_for(config).runs_on_standins else 0
        changed = replace(config, cost=speeds, thread_order=order)
        yield with_engine(changed, blocks=max(least, round(blocks * factor) + more))
