"""The same set-up and faults, under other traffic and other timing.

A repro is cut down until nothing is to spare, so it may pass at another setting only because its few
requests no longer meet. These give the finding another chance before the setting is called needed.
"""

from collections.abc import Iterator
from itertools import cycle

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.tokens import ALPHABET
from cluster.protocol.workload import InlineRequest
from cluster.search.edits import page_copy_ms, requests_of, with_prompts, with_requests

_NEWCOMERS = 10
_LONGEST_STEP_MS = 3  # that the timing is varied by; a slower one may be the finding's own cause


def variations(config: Config) -> Iterator[Config]:
    step_ms = min(_LONGEST_STEP_MS, config.cost.prefill_ms[0] or 1)
    busy = _with_traffic(_ending_in_mid_block(config), step_ms)
    yield busy
    yield with_slow_copies(busy, 2 * step_ms)
    yield with_slow_copies(_with_traffic(config, step_ms), 2 * step_ms)
    for gap_ms in step_ms / 2, 2 * step_ms:
        requests = [replace(r, at_ms=r.at_ms + n * gap_ms) for n, r in enumerate(requests_of(config))]
        latency_ms = config.cost.latency_ms * gap_ms / step_ms
        yield with_requests(replace(config, cost=replace(config.cost, latency_ms=latency_ms)), requests)


def _with_traffic(config: Config, gap_ms: float) -> Config:
    """Other users' prompts follow the first arrival, one in each step, and the last if that is much later."""
    requests = requests_of(config)
    longest = max(len(request.prompt_token_ids) for request in requests)
    first_ms, last_ms = (extreme(request.at_ms for request in requests) for extreme in (min, max))
    starts = [first_ms, last_ms] if last_ms > first_ms + _NEWCOMERS * gap_ms else [first_ms]
    times = [start + step * gap_ms for start in starts for step in range(1, _NEWCOMERS + 1)]
    newcomers = [
        InlineRequest(prompt_token_ids=(ALPHABET + number,) * longest, max_tokens=tokens, at_ms=at_ms)
        for number, (at_ms, tokens) in enumerate(zip(times, cycle((1, 2))))
    ]
    return with_requests(config, [*requests, *newcomers])


def _ending_in_mid_block(config: Config) -> Config:
    """As most real prompts do. Their last block is not cached, so the pool reuses it sooner."""
    size = config.engine.block_size

    def moved(prompt: tuple[int, ...]) -> tuple[int, ...]:
        return (prompt + prompt[-1:] * size)[: (len(prompt) - 1) // size * size + (size + 1) // 2]

    return with_prompts(config, moved)


def with_slow_copies(config: Config, page_ms: float) -> Config:
    link_gbps = config.cost.link_gbps * min(1, page_copy_ms(config) / page_ms)
    return replace(config, cost=replace(config.cost, link_gbps=float(f"{link_gbps:.2g}")))
