"""The ways to make a scenario from one that ran a changed line, so that the line meets another state."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from cluster.protocol.config import Config, Dimension
from cluster.protocol.faults import ARMED_KINDS, CALL_KINDS, WORKER_KINDS, Fault, FaultKind, points
from cluster.protocol.tokens import with_output
from cluster.search.edits import least_blocks, requests_of, with_engine, with_requests
from cluster.search.novelty import Moment
from cluster.search.scenarios import scenario
from cluster.search.scenarios.faults import draw_fault
from cluster.search.scenarios.mutate import mutate
from cluster.search.scenarios.requests import draw_request, fitted, tokens
from cluster.subjects.registry import SUBJECTS, subject_for

_TRAFFIC: tuple[Dimension, ...] = ("workload", "faults", "timing", "pool", "proxy")
_MORE: tuple[tuple[Dimension, ...], ...] = ((), ("policies",), ("policies", "groups"))
_FAMILIES = (WORKER_KINDS, ARMED_KINDS, CALL_KINDS)  # the kinds in none of them end a request
_MOST_FAULTS = 6


class Parent(NamedTuple):
    config: Config
    moment: Moment  # at which it ran the line
    fault: Fault | None  # the one of its faults that seems to lead there
    base: Config  # the hunt's
    number: int  # of the scenario to be made


class Way(NamedTuple):
    share: float
    make: Callable[[Parent, Random], Config]
    """It gives the parent back if it does not apply."""


def _mutated(parent: Parent, rng: Random) -> Config:
    return mutate(parent.config, parent.moment, rng)


def _other_traffic(parent: Parent, rng: Random) -> Config:
    return _redrawn(parent, (*_TRAFFIC, *rng.choice(_MORE)))


def _one_kind_of_fault(parent: Parent, rng: Random) -> Config:
    """That fault or one like it, with other traffic. Alone, it leaves the checks less to excuse."""
    fault, kinds = parent.fault, parent.base.search.kinds
    if not fault or fault.kind not in kinds or "faults" not in parent.base.search.vary:
        return parent.config
    alike = [
        each for each in kinds if all((each in family) == (fault.kind in family) for family in _FAMILIES)
    ]
    kind = rng.choice([fault.kind, *[rng.choice(alike)] * 2])
    child = _redrawn(parent, (*_TRAFFIC, *rng.choice(_MORE[:2])), (kind,))
    if fault.when in points(kind) and rng.random() < 0.7:  # at the same point, of most of its requests
        count = len(requests_of(child))
        struck = rng.sample(range(count), min(count // 2 + 1, _MOST_FAULTS))
        drawn = [replace(draw_fault(child, rng, kind, each), when=fault.when, after=0) for each in struck]
        child = replace(child, faults=tuple(replace(each, after_others=False) for each in drawn))
    return child


def _other_setup(parent: Parent, rng: Random) -> Config:
    """The same requests and faults, on other workers and connectors."""
    config, base = parent.config, parent.base
    if not {"layout", "groups", "policies", "faults"} <= set(base.search.vary):
        return config
    if SUBJECTS[base.subject].options:
        config = replace(config, **{base.subject: getattr(base, base.subject)})
    plain = replace(config, faults=(), proxy=base.proxy, cost=replace(config.cost, delays=()))
    drawn = _redrawn(parent._replace(config=plain), ("layout", "policies", "proxy"))
    faults = [replace(each, rank=None) for each in config.faults if each.kind in drawn.search.kinds]
    return replace(drawn, faults=tuple(faults))


def _other_endings(parent: Parent, rng: Random) -> Config:
    """Each request stops on one of its first tokens, or has only one. Each way to end has its own code."""
    if "workload" not in parent.base.search.vary:
        return parent.config
    requests = [
        replace(each, stop_token_ids=(with_output(each.prompt_token_ids, rng.choice([1, 1, 2]))[-1],))
        if rng.random() < 0.8
        else replace(each, max_tokens=1)
        for each in requests_of(parent.config)
    ]
    return with_requests(parent.config, requests)


def _crowded(parent: Parent, rng: Random) -> Config:
    """Loads are held up, while new prompts take every block of the pools and stores."""
    config, at_ms = parent.config, parent.moment.at_ms
    search, cost = config.search, config.cost
    if config.workload.concurrency or not {"workload", "pool", "timing"} <= set(search.vary):
        return config
    length = max(len(each.prompt_token_ids) for each in requests_of(config))
    step_ms = cost.prefill_ms[0] + cost.latency_ms + cost.turn_ms
    rivals = [
        draw_request(
            config, rng, tokens(rng, length), round(at_ms + number * rng.choice([1, 4]) * step_ms, 2)
        )
        for number in range(rng.randint(2, 6))
    ]
    crowd = fitted(with_requests(config, [*requests_of(config), *[replace(r, max_tokens=1) for r in rivals]]))
    if (
        not subject_for(config).named_connectors(parent.base)
        and "layout" in search.vary
        and rng.random() < 0.7
    ):
        crowd = subject_for(config).space.with_small_stores(crowd, rng.choice([4, 8, 16]))
    hold = Fault(kind="evict", when="loading", rate=1, ms=60 * step_ms)  # the mildest that holds a load
    if "faults" in search.vary and hold.kind in search.kinds:
        crowd = replace(crowd, faults=(*rng.choice([(), config.faults]), hold))
    return with_engine(crowd, blocks=crowd.engine.blocks + rng.choice([0, 0, least_blocks(crowd)]))


def _redrawn(parent: Parent, wanted: tuple[Dimension, ...], kinds: tuple[FaultKind, ...] = ()) -> Config:
    base = parent.base
    vary = tuple(each for each in wanted if each in base.search.vary)
    search = replace(base.search, vary=vary, faults=kinds or base.search.faults)
    kept = replace(parent.config, search=search, seed=base.seed)
    if "workload" in vary or "faults" in vary:
        kept = replace(kept, faults=base.faults, proxy=base.proxy, cost=base.cost)
    if "workload" in vary:
        kept = replace(kept, workload=base.workload)
    return replace(scenario(kept, parent.number), search=base.search)


WAYS = {
    "mutated": Way(3, _mutated),
    "other traffic": Way(1.5, _other_traffic),
    "one kind of fault": Way(3, _one_kind_of_fault),
    "other set-up": Way(1.5, _other_setup),
    "other endings": Way(1.5, _other_endings),
    "crowded": Way(2, _crowded),
}
