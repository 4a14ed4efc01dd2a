"""Draws a scenario's faults. It switches most kinds off, so that the few left strike often."""

from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.faults import (
    ARMED_KINDS,
    CALL_KINDS,
    COUNTED,
    FATAL_CALLS,
    HAND_OFF_CALLS,
    LASTING_KINDS,
    RANK_KINDS,
    STORE_CALLS,
    TARGETS,
    WORKER_KINDS,
    Fault,
    FaultKind,
    Target,
    When,
    points,
)
from cluster.search.edits import requests_of
from cluster.search.scenarios.setups import Shape
from cluster.subjects.registry import contract_for, subject_for

_COMMON_KINDS: tuple[FaultKind, ...] = ("abort", "error", "transfer_fail", "delay", "drop", "stall", "retry")
_POINT_WEIGHTS: dict[When, float] = {"loading": 2.5, "preempted": 0.5, "recomputing": 0.5}
# Most of a request's calls are made early, and a fault waits for its call.
_CALL_POINT_WEIGHTS: dict[When, float] = _POINT_WEIGHTS | {"queued": 6, "handoff": 3}
_RECOVERY: tuple[When, ...] = ("preempted", "recomputing")
_FEW_REQUESTS = 12


def draw_faults(config: Config, rng: Random, shape: Shape) -> Config:
    config = replace(config, faults=())
    if not config.search.kinds:
        return config
    busy = shape == "busy"
    kinds = [draw_kind(config, rng) for _ in range(8 if busy else rng.randint(1, 3))]
    count = len(requests_of(config))
    unlucky = rng.randrange(count) if not busy and rng.random() < 0.25 else None  # it gets them all
    for _ in range(count if busy else rng.choice([0, 1, 2, 3, 4, 4, 5, 6, 6, 8])):
        request = rng.randrange(count) if unlucky is None else unlucky
        fault = draw_fault(config, rng, rng.choice(kinds), request)
        if config.faults and rng.random() < 0.2:
            fault = _beside(fault, config.faults[-1])
        elif rng.random() < 0.12:
            cost = config.cost
            lifetime_ms = 2 * cost.prefill_ms[0] + 4 * (cost.decode_ms[0] + cost.latency_ms + cost.turn_ms)
            fault = at_time(fault, requests_of(config)[request].at_ms + rng.uniform(0, lifetime_ms))
        elif fault.when in _RECOVERY:
            fault = in_recovery(fault, rng)
        elif count > _FEW_REQUESTS and fault.kind not in WORKER_KINDS:
            fault = replace(fault, request=None, rate=rng.choice([0.03, 0.1, 0.3]), after_others=False)
        config = replace(config, faults=(*config.faults, fault))
    return config


def _beside(fault: Fault, other: Fault) -> Fault:
    """Two faults at one point reach what neither can alone."""
    if other.request is None or other.when not in points(fault.kind):
        return fault
    return replace(fault, request=other.request, when=other.when, after=other.after, after_others=False)


def draw_kind(config: Config, rng: Random) -> FaultKind:
    def weight(kind: FaultKind) -> float:
        if kind in ARMED_KINDS and config.workers.colocated and not config.offload.blocks:
            return 0.3  # only a connector of the user's has anything for it to strike
        if kind == "kill" and max(config.workers.prefill, config.workers.decode) > 1:
            return 4  # it is what tells one peer from another
        return 2 if kind in _COMMON_KINDS else 1

    return rng.choices(config.search.kinds, list(map(weight, config.search.kinds)))[0]


def draw_fault(config: Config, rng: Random, kind: FaultKind, request: int) -> Fault:
    weights = _CALL_POINT_WEIGHTS if kind in CALL_KINDS else _POINT_WEIGHTS
    when = rng.choices(points(kind), [weights.get(point, 1) for point in points(kind)])[0]
    lease_ms = config.transfer.lease_s * 1000
    ms = min(rng.choice([2, 50, 50, 1.5 * lease_ms, 3 * lease_ms]), 3_600_000)
    if kind in CALL_KINDS and not kind.endswith("_delay"):
        ms = min(ms, 50)  # it only holds a copy at `loading`, and a long hold is a `stall`
    steps = requests_of(config)[request].max_tokens
    after = rng.choice([0, 0, 1, rng.randrange(steps) if when == "decode" else 2])
    fault = Fault(
        kind=kind,
        when=when,
        request=request,
        target=_target(config, rng, kind),
        worker=rng.choice([None, None, "prefill", "decode"]) if kind in WORKER_KINDS else None,
        after=after if when in COUNTED[:2] or (when in COUNTED and rng.random() < 0.2) else 0,
        after_others=any(fault.request == request for fault in config.faults) and rng.random() < 0.25,
        ms=-ms if kind == "clock_skew" and rng.random() < 0.3 else ms,
    )
    if subject_for(config).runs_on_standins:
        lasts = kind in LASTING_KINDS and rng.random() < 0.3
        for_ms = min(rng.choice([20, 0.4 * lease_ms, 1.5 * lease_ms]), 3_600_000) if lasts else 0
        fault = replace(fault, for_ms=for_ms, preempt=kind != "reset" or rng.random() < 0.6)
    contract = contract_for(config)
    ranks = config.ranks_in_reach(fault) if contract.ranks_share_operations or contract.names_ranks else 1
    if ranks > 1 and kind in RANK_KINDS and rng.random() < 0.7:
        return replace(fault, rank=rng.randrange(ranks))
    return fault


def _target(config: Config, rng: Random, kind: FaultKind) -> Target | None:
    if kind not in TARGETS:
        return None
    if kind in CALL_KINDS:
        calls = STORE_CALLS if config.workers.colocated or rng.random() < 0.15 else HAND_OFF_CALLS
        drawn = {"any", *calls} - (set(FATAL_CALLS) - set(subject_for(config).space.survives(config)))
        return rng.choice([each for each in TARGETS[kind] if each in drawn])
    leases = config.transfer.mode == "pull" and not config.workers.colocated
    return rng.choice([*TARGETS[kind], TARGETS[kind][0]]) if leases or kind == "stall" else TARGETS[kind][0]


def in_recovery(fault: Fault, rng: Random) -> Fault:
    """Nobody knows beforehand who will be preempted, so it strikes whoever is."""
    when = rng.choice(_RECOVERY)
    if when not in points(fault.kind):
        return fault
    return replace(fault, when=when, request=None, after=0, after_others=False)


def at_time(fault: Fault, at_ms: float) -> Fault:
    if fault.kind == "reject":  # it has no time but the request's arrival
        return fault
    return replace(fault, at_ms=round(max(0, at_ms), 2), when=None, after=0, after_others=False)
