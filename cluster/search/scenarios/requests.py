"""Draws a scenario's requests, which favour shared prefixes and lengths at block and window edges."""

import math
from random import Random

from msgspec.structs import replace

from cluster.engine.kv.groups import why_it_cannot_fit
from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.layout import Layout
from cluster.protocol.tokens import ALPHABET, with_output
from cluster.protocol.workload import InlineRequest, Workload
from cluster.search.edits import least_blocks, requests_of, with_engine, with_requests
from cluster.search.scenarios.setups import Shape
from cluster.subjects.registry import subject_for

_LONGEST_WINDOW = 64  # in blocks; no prompt reaches for the edge of a longer one


def edges_of(layout: Layout, blocks: int) -> list[int]:
    """The ends of the first blocks, and of each window."""
    size = layout.block_size
    windows = [group.window for group in layout.groups if 0 < group.window <= _LONGEST_WINDOW * size]
    return [size * count for count in range(1, blocks + 1)] + windows


def tokens(rng: Random, count: int) -> tuple[int, ...]:
    return tuple(rng.choices(range(ALPHABET), k=count))


def _between(rng: Random, low: int, high: int) -> int:
    """Small ones are the likeliest, so that a few can be very large for little on average."""
    return round(low * float((high / low) ** (rng.random() ** 1.5)))


def draw_workload(config: Config, rng: Random, shape: Shape) -> Config:
    layout = describe(config).layout
    size = layout.block_size
    count = {
        "busy": rng.randint(8, 12),
        "crowded": rng.randint(4, 8),
        "wide": _between(rng, 10, 160),
        "long": rng.randint(4, 14),
        "many": _between(rng, 16, 320),
    }.get(shape, rng.randint(2, 7))
    blocks = {"crowded": 10, "wide": 3, "long": _between(rng, 5, 48), "real": rng.choice([3, 5, 12])}
    edges = edges_of(layout, blocks.get(shape, 5))[3 * (shape == "crowded") :]
    stems = [tokens(rng, max(edges) + 1) for _ in range(rng.randint(1, 3 + count // 8))]
    # A large scenario has arrivals for as long as it is large, or its size would coincide with nothing.
    step_ms, longest = math.ceil(config.cost.decode_ms[0] + config.cost.turn_ms), _between(rng, 40, 600)
    spreads = {"wide": [0, 3 * step_ms, 8 * step_ms], "busy": [10, 60, 300], "long": [longest * step_ms]}
    spread_ms = rng.choice(spreads.get(shape, [0, 10, 30, 60, 300, 1500]))
    requests: list[InlineRequest] = []
    for _ in range(count):
        length = max(1, rng.choice(edges) + rng.choice([-1, 0, 0, 1]))
        shared = rng.choice([0, length, length, rng.randint(0, length)])
        if shape == "crowded":
            shared = rng.choice([0, length // 3, length // 2])
        prompt = rng.choice(stems)[:shared] + tokens(rng, length - shared)
        at_ms: float = rng.randint(0, spread_ms)
        if requests and shape != "wide" and rng.random() < 0.15:
            earlier = rng.choice(requests)
            prompt, at_ms = next_turn(earlier, rng.randint(0, 2)), earlier.at_ms + rng.choice([50, 400])
        request = draw_request(config, rng, prompt, at_ms)
        if shape == "long" and (not requests or rng.random() < 0.05):
            request = replace(request, max_tokens=longest, at_ms=0, stop_token_ids=())
        elif shape == "wide":  # so that the first are still running when the last have begun
            request = replace(request, max_tokens=min(request.max_tokens, size) + 5)
        requests.append(request)
    concurrency = rng.choice([None] * 12 + [1, 2, 3]) if shape not in ("wide", "busy", "long") else None
    if shape in ("many", "crowded"):
        concurrency = rng.choice([2, 3, 4, 8])
    passes = 2 if shape in ("tiny", "crowded") and rng.random() < 0.08 else 1
    requests.sort(key=lambda request: request.at_ms)
    if concurrency:
        requests = [replace(request, at_ms=0) for request in requests]
    return with_workload(config, Workload(requests=tuple(requests), concurrency=concurrency, passes=passes))


def draw_request(config: Config, rng: Random, prompt: tuple[int, ...], at_ms: float) -> InlineRequest:
    size, length = config.engine.block_size, len(prompt)
    to_edge = min(size - length % size, 16)
    experts_from = rng.choice([0, None, length, rng.randint(0, length)])
    return InlineRequest(
        prompt_token_ids=prompt,
        max_tokens=rng.choice([1, 2, 3, to_edge, to_edge + 1, to_edge + min(size, 4), 9]),
        at_ms=at_ms,
        stop_token_ids=(rng.randrange(ALPHABET),) if rng.random() < 0.25 else (),
        experts_from=(experts_from or 0) if config.capture_experts else 0,
        wants_experts=experts_from is not None or not config.capture_experts,
    )


def next_turn(earlier: InlineRequest, more: int) -> tuple[int, ...]:
    """A prompt that can hit the blocks that an earlier request's output filled."""
    return (*with_output(earlier.prompt_token_ids, earlier.max_tokens), *range(more))


def with_workload(config: Config, workload: Workload) -> Config:
    """A fault or delay that names a request means nothing in another workload."""
    faults = tuple(fault for fault in config.faults if fault.request is None)
    delays = tuple(delay for delay in config.cost.delays if delay.request is None)
    return replace(config, workload=workload, faults=faults, cost=replace(config.cost, delays=delays))


def fitted(config: Config) -> Config:
    """Shortens the requests that the search made, to the model's context and to a pool that it may not
    vary. The pool grows only if they must stay, or if other groups or policies need more for the shortest."""
    vary = config.search.vary
    if "workload" in vary:
        layout, engine = describe(config).layout, subject_for(config).sizing(config)
        engine = replace(engine, blocks=1 << 30) if "pool" in vary else engine
        requests = []
        for request in requests_of(config):
            prompt, count, pieces = request.prompt_token_ids, request.max_tokens, request.pieces
            while len(prompt) + count > 2 and why_it_cannot_fit(layout, engine, len(prompt), count, pieces):
                prompt, count, pieces = prompt[: (len(prompt) + 1) // 2], (count + 1) // 2, ()
            others = tuple(each[: len(prompt)] for each in request.prompts)
            start = min([request.experts_from, len(prompt), *map(len, others)])
            requests.append(
                replace(
                    request, prompt_token_ids=prompt, prompts=others, max_tokens=count, experts_from=start
                )
            )
        config = with_requests(config, requests)
    return with_engine(config, blocks=max(config.engine.blocks, least_blocks(config)))
