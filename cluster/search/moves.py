"""Small changes that make a scenario plainer. The shrinker tries each; the mutator takes one at random."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.model.slicing import fitting_ranks
from cluster.protocol.config import Config, Offload, Workers
from cluster.protocol.cost import Cost
from cluster.protocol.faults import points
from cluster.protocol.workload import InlineRequest
from cluster.search.edits import (
    least_blocks,
    only_requests,
    requests_of,
    rescaled,
    with_delays,
    with_engine,
    with_fault,
    with_ranks,
    with_request,
    with_requests,
    with_workers,
)
from cluster.subjects.registry import subject_for

Move = Callable[[Config], Iterator[Config]]

LEASE_S = 0.5  # short enough to run out under a fault, long enough to hold in a live replay
PLAIN_COST = Cost(prefill_ms=(3, 0, 0), decode_ms=(3, 0, 0), latency_ms=1)
_LONGEST_GAP_MS = 24  # eight steps at that cost
_MOST_PARTNERS = 8


def fewer_requests(config: Config) -> Iterator[Config]:
    """The last first: those that come after the violation cannot matter."""
    count = len(requests_of(config))
    size = count // 2
    while size:
        for stop in range(count, 0, -size):
            yield only_requests(config, [index for index in range(count) if not stop - size <= index < stop])
        size //= 2


def retimed_pairs(config: Config, victim: int) -> Iterator[Config]:
    """Some requests only pass the time until two others meet, so none of them can go alone. This keeps the
    request of the violation and one more, and tries each gap of a few steps between the two."""
    others = [index for index in range(len(requests_of(config))) if index != victim]
    for gap_ms, other in product(range(_LONGEST_GAP_MS), others[-_MOST_PARTNERS:]):
        pair = replace(only_requests(config, [other, victim]), cost=PLAIN_COST)
        pair = with_request(with_request(pair, 0, at_ms=0), 1, at_ms=gap_ms)
        yield with_engine(pair, blocks=min(config.engine.blocks, 2 * least_blocks(pair)))


def fewer_faults(config: Config) -> Iterator[Config]:
    yield replace(config, faults=())
    count = len(config.faults)
    for size in (count // 2, 1) if count > 4 else (1,):
        for start in range(0, count, size):
            yield replace(config, faults=config.faults[:start] + config.faults[start + size :])


def fewer_delays(config: Config) -> Iterator[Config]:
    delays = config.cost.delays
    yield with_delays(config, ())
    for index in range(len(delays)):
        yield with_delays(config, delays[:index] + delays[index + 1 :])


def simpler_faults(config: Config) -> Iterator[Config]:
    """A point holds at any speed, so it is plainer than a time."""
    for index, fault in enumerate(config.faults):
        for when in points(fault.kind) if fault.at_ms is not None else ():
            yield with_fault(config, index, replace(fault, at_ms=None, when=when))
        for change in {"after": 0}, {"after_others": False}, {"worker": None}, {"rank": None}, {"ms": 50}:
            yield with_fault(config, index, replace(fault, **change))
        yield with_fault(config, index, replace(fault, for_ms=0))
        yield with_fault(config, index, replace(fault, preempt=True))


def simpler_layout(config: Config) -> Iterator[Config]:
    yield with_workers(config, Workers(colocated=1))
    if not config.workers.colocated:
        yield with_workers(config, Workers(prefill=1, decode=1))
    for role, ranks in config.rank_counts.items():
        for fewer in {1, ranks // 2} - {0, ranks}:
            if fewer in fitting_ranks(describe(config).architecture):
                yield with_ranks(config, replace(config.ranks, **{role: fewer}))
    yield replace(config, offload=Offload())
    yield replace(config, offload=Offload(blocks=config.offload.blocks))
    yield replace(config, transfer=replace(config.transfer, mode="pull"))
    yield from subject_for(config).space.simpler(config)


def simpler_model(config: Config) -> Iterator[Config]:
    yield replace(config, capture_experts=False)
    if config.model == "tiny-moe" and config.groups and not config.capture_experts:
        yield replace(config, model="tiny-hybrid")
    groups = config.groups or ()
    for index in range(len(groups) if len(groups) > 1 else 0):
        yield replace(config, groups=(*groups[:index], *groups[index + 1 :]))


def simpler_policies(config: Config) -> Iterator[Config]:
    yield replace(config, transfer=replace(config.transfer, on_failure="recompute"))
    for change in {"draft_tokens": 0}, {"steps_in_flight": 1}, {"max_seqs": 64}, {"max_batched_tokens": 512}:
        yield with_engine(config, **change)


def simpler_timing(config: Config) -> Iterator[Config]:
    yield replace(config, thread_order=0)
    yield with_delays(replace(config, cost=PLAIN_COST), config.cost.delays)
    yield replace(config, cost=replace(config.cost, turn_ms=0))
    yield replace(config, transfer=replace(config.transfer, lease_s=min(LEASE_S, config.transfer.lease_s)))


def simpler_arrivals(config: Config) -> Iterator[Config]:
    """Where requests must not overlap, a gate says so better than gaps, which a busy machine can close."""
    workload, requests = config.workload, requests_of(config)
    yield replace(config, workload=replace(workload, passes=1))
    yield replace(config, workload=replace(workload, concurrency=None))
    if any(request.at_ms for request in requests):
        together = tuple(replace(request, at_ms=0) for request in requests)
        yield with_requests(config, together)
        yield replace(config, workload=replace(workload, requests=together, concurrency=1))


def shorter_requests(config: Config) -> Iterator[Config]:
    size, requests = config.engine.block_size, requests_of(config)
    if len(requests) > 4:  # all at once, as one at a time would use up the trials
        for most in 1, 2, size + 2:
            yield with_requests(config, [replace(r, max_tokens=min(most, r.max_tokens)) for r in requests])
        yield with_requests(config, [replace(r, stop_token_ids=(), experts_from=0) for r in requests])
    for index, request in enumerate(requests):
        prompt, most = request.prompt_token_ids, request.max_tokens
        for count in 1, 2, most // 2, most - size, most - 1:
            if 0 < count < most:
                yield with_request(config, index, max_tokens=count)
        for length in len(prompt) // 2, len(prompt) - size, len(prompt) - 1:
            if length >= (size if request.prompts else 1):  # a call's prompts keep a block each
                first, *others = (each[:length] for each in request.all_prompts)
                yield with_request(config, index, prompt_token_ids=first, prompts=tuple(others))
        yield with_request(config, index, stop_token_ids=())
        yield with_request(config, index, experts_from=0, wants_experts=True)
        yield with_request(config, index, at_ms=0)


_PLAIN_CLIENTS: tuple[dict[str, Any], ...] = (
    {"n": 1}, {"prompts": ()}, {"priority": 0}, {"adapter": None}, {"cache_salt": None},
    {"temperature": 0, "seed": None}, {"images": ()}, {"pieces": ()},
)  # fmt: skip


def plainer_clients(config: Config) -> Iterator[Config]:
    requests = requests_of(config)
    for plain in _PLAIN_CLIENTS:
        yield with_requests(config, [replace(request, **plain) for request in requests])
        for index in range(len(requests) if len(requests) <= 4 else 0):
            yield with_request(config, index, **plain)
    for index, request in enumerate(requests):
        for n in 2, request.n - 1:
            yield with_request(config, index, n=max(1, min(n, request.n)))
        alone = [replace(request, prompt_token_ids=each, prompts=(), n=1) for each in request.all_prompts]
        first, *others = alone * request.n
        yield with_requests(config, [*requests[:index], first, *requests[index + 1 :], *others])
        for fewer in request.prompts[:1], request.prompts[1:]:
            yield with_request(config, index, prompts=fewer)
        length = len(request.prompt_token_ids)
        yield with_request(config, index, prompts=tuple(prompt[:length] for prompt in request.prompts))
        yield from (with_request(config, index, **changes) for changes in _plainer_inputs(request))


def _plainer_inputs(request: InlineRequest) -> Iterator[dict[str, Any]]:
    images, pieces = request.images, request.pieces
    for at, image in enumerate(images):
        for plainer in (), (replace(image, offset=0),), (replace(image, length=1),):
            yield {"images": (*images[:at], *plainer, *images[at + 1 :])}
    for at, piece in enumerate(pieces):
        for fewer in (), (replace(piece, gap_ms=0),), (replace(piece, finish="length"),):
            yield {"pieces": (*pieces[:at], *fewer, *pieces[at + 1 :])}


def smaller_blocks(config: Config) -> Iterator[Config]:
    """Every length keeps its count of blocks, and its place at or beside a block's edge."""
    old, new = config.engine.block_size, 4
    if old <= new:
        return

    def scaled(tokens: int) -> int:
        blocks, rest = divmod(tokens, old)
        return blocks * new + (new - 1 if rest == old - 1 else min(rest, new - 2))

    requests = []
    for request in requests_of(config):
        prompt, length = request.prompt_token_ids, len(request.prompt_token_ids)
        kept = tuple(prompt[at // new * old + at % new] for at in range(scaled(length)))
        count = max(1, scaled(length + request.max_tokens) - len(kept))
        start = scaled(request.experts_from)
        moved = rescaled(request, scaled)
        requests.append(replace(moved, prompt_token_ids=kept, max_tokens=count, experts_from=start))
    groups = config.groups and tuple(replace(group, window=scaled(group.window)) for group in config.groups)
    config = replace(with_requests(config, requests), groups=groups)
    yield with_engine(config, block_size=new, max_batched_tokens=scaled(config.engine.max_batched_tokens))


def tighter_pool(config: Config) -> Iterator[Config]:
    """With one request fewer too: a bug that needs a full pool may not need the request that filled it."""
    count = len(requests_of(config))
    for dropped in reversed(range(count if 2 < count <= 8 else 0)):
        fewer = only_requests(config, [index for index in range(count) if index != dropped])
        yield with_engine(fewer, blocks=min(config.engine.blocks, least_blocks(fewer)))
    least = least_blocks(config)
    for blocks in (least, (least + config.engine.blocks) // 2) if count > 2 else ():
        yield with_engine(config, blocks=blocks)
