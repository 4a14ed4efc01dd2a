"""The same set-up and faults, under other traffic and other timing.

A repro is cut down until nothing is to spare, so it may pass at another setting only because its few
requests no longer meet. These give the finding another chance before the setting is called needed.
"""

from collections.abc import Iterator
from itertools import count, cycle, islice

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.tokens import ALPHABET
from cluster.protocol.workload import InlineRequest
from cluster.search.edits import requests_of, with_prompts, with_requests

_NEWCOMERS = 6
_LONGEST_STEP_MS = 3  # that the timing is varied by; a slower one may be the finding's own cause


def variations(config: Config) -> Iterator[Config]:
    step_ms = min(_LONGEST_STEP_MS, config.cost.prefill_ms[0] or 1)
    yield _with_traffic(_off_block_edges(config), step_ms)
    yield _with_slow_copies(_with_traffic(config, step_ms), step_ms)
    for gap_ms in step_ms / 2, 2 * step_ms:
        requests = [replace(r, at_ms=r.at_ms + n * gap_ms) for n, r in enumerate(requests_of(config))]
        latency_ms = config.cost.latency_ms * gap_ms / step_ms
        yield with_requests(replace(config, cost=replace(config.cost, latency_ms=latency_ms)), requests)


def _with_traffic(config: Config, gap_ms: float) -> Config:
    """Other users' prompts follow each arrival, one in each step."""
    requests = requests_of(config)
    longest = max(len(request.prompt_token_ids) for request in requests)
    arrivals = dict.fromkeys(request.at_ms for request in requests)
    times = islice((at_ms + step * gap_ms for step in count(1) for at_ms in arrivals), _NEWCOMERS)
    newcomers = [
        InlineRequest(prompt_token_ids=(ALPHABET + number,) * longest, max_tokens=tokens, at_ms=at_ms)
        for number, (at_ms, tokens) in enumerate(zip(sorted(times), cycle((1, 2))))
    ]
    return with_requests(config, [*requests, *newcomers])


def _off_block_edges(config: Config) -> Config:
    """Most real prompts end inside a block. That block is not cached, so the pool reuses it sooner."""
    size = config.engine.block_size
    return with_prompts(
        config, lambda prompt: prompt if len(prompt) % size else prompt[: len(prompt) - size // 2]
    )


def _with_slow_copies(config: Config, page_ms: float) -> Config:
    cost, layout = config.cost, describe(config).layout
    page_bytes = (cost.kv_bytes_per_token or 0) * layout.block_size or layout.page_bytes
    return replace(config, cost=replace(cost, link_gbps=min(cost.link_gbps, page_bytes * 8 / page_ms / 1e6)))
