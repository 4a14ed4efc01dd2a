"""Changes a scenario a little, around the moment at which it reached a rare state."""

from collections.abc import Callable
from itertools import islice
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config, Dimension
from cluster.protocol.faults import ARMED_KINDS, Fault
from cluster.search import edits, moves
from cluster.search.edits import requests_of, with_engine, with_fault, with_request, with_requests
from cluster.search.moves import Move
from cluster.search.novelty import Moment
from cluster.search.scenarios import setups
from cluster.search.scenarios.faults import at_time, draw_fault, draw_kind, in_recovery
from cluster.search.scenarios.requests import draw_request, fitted, next_turn, tokens
from cluster.subjects.registry import subject_for

Mutation = Callable[[Config, Random, int, float], Config]
"""Takes the index of the request that reached the state, and the time."""

_MOST_FAULTS = 10
_MOST_CANDIDATES = 32  # of one move, which on a large workload has thousands


def mutate(config: Config, moment: Moment, rng: Random) -> Config:
    """It may come out the same, or as something that the subject refuses."""
    vary = [d for d in config.search.vary if d != "faults" or config.search.kinds]
    allowed = [(weight, change) for dimension, weight, change in _MUTATIONS if dimension in vary]
    if moment.preempts and "faults" in vary and rng.random() < 0.5:  # too rare a chance to leave to luck
        for kind in rng.choices(config.search.kinds, k=2):
            config = _with_one_more(config, in_recovery(draw_fault(config, rng, kind, 0), rng))
    for _ in range(rng.choice([1, 1, 2, 2, 3, 4]) if allowed else 0):
        (change,) = rng.choices([change for _, change in allowed], [weight for weight, _ in allowed])
        count = len(requests_of(config))
        aimed = moment.request is not None and rng.random() < 0.75
        request = (moment.request or 0) % count if aimed else rng.randrange(count)
        config = change(config, rng, request, moment.at_ms)
    return fitted(edits.with_ranks(config, config.ranks))


def _fault_at_the_moment(config: Config, rng: Random, request: int, at_ms: float) -> Config:
    """It is sent early by the time that it takes to arrive, and lands just before or after."""
    cost = config.cost
    at_ms += rng.choice([-0.01, 0.01, 0.01, rng.uniform(0, cost.decode_ms[0])]) - cost.latency_ms
    at_ms -= rng.choice([0, cost.turn_ms])
    # An armed fault waits for its operation, so a time does little for it.
    kind = min([draw_kind(config, rng) for _ in range(3)], key=ARMED_KINDS.__contains__)
    return _with_one_more(config, at_time(draw_fault(config, rng, kind, request), at_ms))


def _fault_on_the_request(config: Config, rng: Random, request: int, _: float) -> Config:
    return _with_one_more(config, draw_fault(config, rng, draw_kind(config, rng), request))


def _with_one_more(config: Config, fault: Fault) -> Config:
    return replace(config, faults=(*config.faults[1 - _MOST_FAULTS :], fault))


def _other_fault(config: Config, rng: Random, request: int, _: float) -> Config:
    """The same kind elsewhere, or another kind for the same request."""
    if not config.faults:
        return config
    index = rng.randrange(len(config.faults))
    old = config.faults[index]
    kind = rng.choice([old.kind, draw_kind(config, rng)])
    return with_fault(
        config, index, draw_fault(config, rng, kind, request if old.request is None else old.request)
    )


def _rival(config: Config, rng: Random, request: int, at_ms: float) -> Config:
    """A request that wants the same blocks, or any, at that moment or after it."""
    model = requests_of(config)[request]
    prompt, size = model.prompt_token_ids, config.engine.block_size
    shared = prompt[: rng.randint(0, len(prompt))]
    prompt = rng.choice([prompt, shared + tokens(rng, size), tokens(rng, len(prompt)), next_turn(model, 1)])
    at_ms = max(
        0, at_ms + rng.choice([-2, -1, -1, 0, 1, 30]) * (config.cost.prefill_ms[0] + config.cost.latency_ms)
    )
    rival = draw_request(config, rng, prompt, 0 if config.workload.concurrency else round(at_ms, 2))
    return with_requests(config, [*requests_of(config), rival])


def _other_size(config: Config, rng: Random, request: int, _: float) -> Config:
    old, size = requests_of(config)[request], config.engine.block_size
    step = rng.choice([-size, -1, 1, size])
    if rng.random() < 0.5:
        return with_request(config, request, max_tokens=max(1, old.max_tokens + step))
    prompt = (old.prompt_token_ids + tokens(rng, size))[: max(1, len(old.prompt_token_ids) + step)]
    return with_request(config, request, prompt_token_ids=prompt)


def _other_arrival(config: Config, rng: Random, request: int, at_ms: float) -> Config:
    if config.workload.concurrency:
        return replace(config, workload=replace(config.workload, concurrency=rng.randint(1, 4)))
    return with_request(config, request, at_ms=round(max(0, at_ms - rng.uniform(0, 30)), 2))


def _other_pool(config: Config, rng: Random, *_: float) -> Config:
    return with_engine(config, blocks=max(1, config.engine.blocks + rng.choice([-4, -2, -1, -1, 1, 2])))


def _other_speeds(config: Config, rng: Random, *_: float) -> Config:
    """One of them: a step's, the link's or a message's."""
    drawn = setups.draw_timing(config, rng).cost
    names = rng.choice(
        [["prefill_ms"], ["decode_ms"], ["link_gbps", "kv_bytes_per_token"], ["latency_ms"], ["turn_ms"]]
    )
    return replace(config, cost=replace(config.cost, **{name: getattr(drawn, name) for name in names}))


def _other_policy(config: Config, rng: Random) -> Config:
    drawn = setups.draw_policies(config, rng)
    name = rng.choice(["max_batched_tokens", "max_seqs", "steps_in_flight", "prefix_cache", "draft_tokens"])
    return replace(with_engine(config, **{name: getattr(drawn.engine, name)}), transfer=drawn.transfer)


def _other_layout(config: Config, rng: Random) -> Config:
    name = rng.choice(["workers", "transfer", "offload"])
    return replace(config, **{name: getattr(setups.draw_layout(config, rng), name)})


def _other_model(config: Config, rng: Random) -> Config:
    return with_engine(setups.draw_groups(config, rng), block_size=config.engine.block_size)


def _setup(change: Callable[[Config, Random], Config]) -> Mutation:
    """The subject has the last word on a set-up."""

    def mutation(config: Config, rng: Random, *_: float) -> Config:
        config = subject_for(config).space.nearest_supported(change(config, rng), rng)
        faults = config.faults
        if "faults" in config.search.vary:
            faults = tuple(fault for fault in faults if fault.kind in config.search.kinds)
        return edits.with_workers(replace(config, faults=faults), config.workers)

    return mutation


def _plainer(move: Move) -> Callable[..., Config]:
    return lambda config, rng, *_: rng.choice(list(islice(move(config), _MOST_CANDIDATES)) or [config])


_MUTATIONS: list[tuple[Dimension, float, Mutation]] = [
    ("faults", 5, _fault_at_the_moment),
    ("faults", 5, _fault_on_the_request),
    ("faults", 2, _other_fault),
    ("faults", 1, _plainer(moves.fewer_faults)),
    ("workload", 3, _rival),
    ("workload", 2, _other_size),
    ("workload", 1, _other_arrival),
    ("workload", 1, _plainer(moves.fewer_requests)),
    ("workload", 0.5, _plainer(moves.shorter_requests)),
    ("pool", 1, _other_pool),
    ("pool", 0.5, lambda config, *_: with_engine(config, blocks=edits.least_blocks(config))),
    ("timing", 1.5, _other_speeds),
    ("timing", 1.5, lambda config, rng, request, _: setups.add_delay(config, rng, request)),
    ("timing", 0.5, _plainer(moves.fewer_delays)),
    ("policies", 2, _setup(_other_policy)),
    ("layout", 1.5, _setup(_other_layout)),
    ("layout", 0.3, _setup(setups.draw_ranks)),
    ("groups", 1.5, _setup(_other_model)),
]
