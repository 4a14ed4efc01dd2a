"""The boundary pass: every length beside each block and window edge, over every pair of features.

It needs no luck and no fault, and most real bugs are such arithmetic.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, product
from random import Random

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.model.slicing import fitting_ranks
from cluster.protocol.config import Config, Dimension, Engine, Offload, Ranks, Workers
from cluster.protocol.layout import Group
from cluster.protocol.workload import InlineRequest, Workload
from cluster.search.edits import least_blocks, with_engine, with_ranks
from cluster.search.moves import LEASE_S, PLAIN_COST
from cluster.search.scenarios.requests import edges_of, fitted, next_turn, tokens, with_workload
from cluster.subjects.registry import subject_for

_SIZE = 4
_PATTERNS = ("alone", "again", "evicted", "together")


def _adding(group: Group) -> Callable[[Config], Config]:
    def add(config: Config) -> Config:
        return replace(config, groups=(*[g for g in config.groups or () if g.kind != group.kind], group))

    return add


def _tier(**changes: bool) -> Callable[[Config], Config]:
    return lambda config: replace(config, offload=replace(config.offload, blocks=64, **changes))


def _unequal_ranks(config: Config) -> Config:
    counts = fitting_ranks(describe(config).architecture)[:3]
    return with_ranks(config, Ranks(prefill=counts[-1], colocated=counts[-1]))


_FEATURES: list[tuple[Dimension, Callable[[Config], Config]]] = [
    ("layout", lambda config: replace(config, workers=Workers(colocated=1))),
    ("layout", lambda config: replace(config, transfer=replace(config.transfer, mode="push"))),
    ("layout", _tier()),
    ("layout", _tier(synchronous=True)),
    ("layout", _tier(first=True)),
    ("groups", lambda config: replace(config, groups=(Group("window", _SIZE + 1),))),
    ("groups", _adding(Group("window", 2 * _SIZE))),
    ("groups", _adding(Group("private_window", _SIZE + 2))),
    ("groups", _adding(Group("ring", _SIZE - 1))),
    ("groups", lambda config: replace(config, model="tiny-moe", capture_experts=True)),
    ("policies", lambda config: with_engine(config, max_batched_tokens=config.engine.block_size + 1)),
    ("policies", lambda config: with_engine(config, steps_in_flight=2)),
    ("policies", lambda config: with_engine(config, draft_tokens=2)),
    ("policies", lambda config: with_engine(config, prefix_cache=False)),
]
_OPTIONAL: dict[str, tuple[Dimension, Callable[[Config], Config]]] = {
    "recurrent": ("groups", _adding(Group("recurrent"))),
    "ranks": ("layout", _unequal_ranks),
}


def boundary_scenarios(base: Config) -> Iterator[Config]:
    """Each set-up takes its turn, in an order from the seed, so any stretch of the pass is a fair sample."""
    if "workload" not in base.search.vary:
        return
    rng = Random(f"{base.seed}/boundary")
    optional = [feature for name, feature in _OPTIONAL.items() if name not in subject_for(base).lacks(base)]
    features = [change for dimension, change in _FEATURES + optional if dimension in base.search.vary]
    pairs = [(), *[(change,) for change in features], *combinations(features, 2)]
    rng.shuffle(pairs)
    turns = [_scenarios(base, pair, Random(rng.random())) for pair in pairs]
    while turns:
        for turn in list(turns):
            if config := next(turn, None):
                yield config
            else:
                turns.remove(turn)


def _scenarios(
    base: Config, features: tuple[Callable[[Config], Config], ...], rng: Random
) -> Iterator[Config]:
    setup = _plain(base)
    for change in features:
        setup = change(setup)
    setup = subject_for(setup).space.nearest_supported(setup, rng)
    edges = edges_of(describe(setup).layout, 3)
    lengths = sorted({1, *[max(1, edge + step) for edge in edges for step in (-1, 0, 1)]})
    cases = list(product(lengths, _PATTERNS))
    rng.shuffle(cases)
    for length, pattern in cases:
        config = fitted(with_workload(setup, _workload(setup, rng, length, pattern)))
        if "pool" in base.search.vary:  # tight, except where the point is a hit in the pool
            config = with_engine(config, blocks=least_blocks(config) * (3 if pattern == "again" else 1))
        yield config


def _plain(base: Config) -> Config:
    """Every feature off, as far as the search may say."""
    config, vary = replace(base, runtime="sim", checks=True), base.search.vary
    if "layout" in vary:
        transfer = replace(config.transfer, mode="pull")
        config = replace(config, workers=Workers(prefill=1, decode=1), transfer=transfer, offload=Offload())
        config = with_ranks(config, Ranks())
    if "groups" in vary:
        config = replace(config, model="tiny-hybrid", groups=(Group("full"),), capture_experts=False)
        config = with_engine(config, block_size=_SIZE)
    if "policies" in vary:
        size, blocks = config.engine.block_size, config.engine.blocks
        engine = Engine(block_size=size, blocks=blocks, max_batched_tokens=16 * size, steps_in_flight=1)
        config = replace(config, engine=engine)
    if "timing" in vary:
        config = replace(config, cost=PLAIN_COST, transfer=replace(config.transfer, lease_s=LEASE_S))
    return replace(config, faults=()) if "faults" in vary else config


def _workload(config: Config, rng: Random, length: int, pattern: str) -> Workload:
    """Outputs end at the next block's edge, or just past it."""
    size = config.engine.block_size
    to_edge = size - length % size
    prompt, other = tokens(rng, length), tokens(rng, length)

    def request(prompt: tuple[int, ...], count: int) -> InlineRequest:
        return InlineRequest(prompt_token_ids=prompt, max_tokens=count)

    at_edge, past_edge = request(prompt, to_edge), request(prompt, to_edge + 1)
    requests = {
        "alone": [request(prompt, to_edge + size + 2)],
        "again": [at_edge, past_edge, request(next_turn(past_edge, 1), 2)],
        "evicted": [past_edge, request(other, to_edge + 1), request((*prompt, other[0]), 2)],
        "together": [request(prompt, to_edge + 2), request(other, to_edge + 2), request(prompt, 1)],
    }[pattern]
    return Workload(requests=tuple(requests), concurrency=1 if pattern in ("again", "evicted") else None)
