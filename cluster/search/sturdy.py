"""What makes a repro likelier to fail on real workers too, whose speed and tokens are not the simulator's."""

from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.cost import Cost
from cluster.protocol.faults import TARGETS, Fault, When, points
from cluster.protocol.tokens import ALPHABET, with_output
from cluster.search.edits import requests_of, with_request, with_requests
from cluster.search.moves import PLAIN_COST

_WIDE_MS = 900
_LATE_POINTS: tuple[When, ...] = ("handoff", "loading", "decode")

# They bracket a built-in model on a laptop, idle or busy.
OTHER_TIMINGS = (
    PLAIN_COST,
    # Heavy pages on a fast link make zeroing slow, as it is on a compute lane that is slow to wake.
    Cost(
        prefill_ms=(12, 0, 0), decode_ms=(2, 0, 0), latency_ms=0.5, kv_bytes_per_token=10**10, link_gbps=1e7
    ),
    Cost(prefill_ms=(2, 0, 0), decode_ms=(12, 0, 0), latency_ms=4),
    Cost(prefill_ms=(30, 0, 0), decode_ms=(30, 0, 0), latency_ms=10),
    Cost(prefill_ms=(100, 0, 0), decode_ms=(100, 0, 0), latency_ms=60),
)


def at_other_speeds(config: Config) -> list[Config]:
    """At each other speed, as on real weights: prompts keep what they share, but none continues an output,
    and none stops. A scenario that fails in all of these depends on its gates, not on timing."""
    requests = [
        replace(r, prompt_token_ids=tuple(ALPHABET + t for t in r.prompt_token_ids), stop_token_ids=())
        for r in requests_of(config)
    ]
    return [replace(with_requests(config, requests), cost=cost) for cost in OTHER_TIMINGS]


def sturdier(config: Config) -> Iterator[Config]:
    """A prompt that spells out its own output. Then wider gaps: arrivals together or far apart, and a
    longer, moved or added fault for slow hardware."""
    requests, faults = requests_of(config), config.faults
    for index, earlier in enumerate(requests):
        for count in range(1, min(earlier.max_tokens, 2 * config.engine.block_size) + 1):
            prompt = tuple(with_output(earlier.prompt_token_ids, count))
            yield with_request(config, index, prompt_token_ids=prompt)
    long = tuple(replace(fault, ms=max(_WIDE_MS, fault.ms)) for fault in faults)
    variants = [faults, long]
    for index, when in product(range(len(faults)), _LATE_POINTS):
        if when in points(faults[index].kind):
            variants.append((*long[:index], replace(long[index], when=when, at_ms=None), *long[index + 1 :]))
    for variant in variants[1:] if len(faults) < 3 else ():
        for request, when, lane in product(range(len(requests)), _LATE_POINTS, TARGETS["stall"]):
            stall = Fault(kind="stall", when=when, request=request, target=lane, ms=_WIDE_MS)
            variants.append((*variant, stall))
    together = tuple(replace(request, at_ms=0) for request in requests)
    apart = tuple(replace(request, at_ms=_WIDE_MS // 3 * place) for place, request in enumerate(requests))
    second_wave = tuple(replace(r, at_ms=_WIDE_MS // 3 * (r.at_ms > requests[0].at_ms)) for r in requests)
    for variant, arrivals in product(variants, (requests, together, apart, second_wave)):
        yield replace(with_requests(config, arrivals), faults=variant, cost=PLAIN_COST)
