"""Edits one part of a scenario, and keeps the rest in step with it."""

from collections.abc import Callable, Collection, Iterable
from itertools import takewhile
from operator import eq
from typing import Any

from msgspec.structs import replace

from cluster.engine.kv.groups import blocks_needed, why_it_cannot_fit
from cluster.model.describe import describe
from cluster.protocol.config import Config, Ranks, Workers
from cluster.protocol.cost import Delay
from cluster.protocol.faults import Fault
from cluster.protocol.tokens import with_output
from cluster.protocol.workload import Image, InlineRequest, Piece
from cluster.subjects.registry import subject_for

_LARGE_TIER = 2048  # blocks


def requests_of(config: Config) -> tuple[InlineRequest, ...]:
    return config.workload.requests or ()


def with_requests(config: Config, requests: Collection[InlineRequest]) -> Config:
    return replace(config, workload=replace(config.workload, requests=tuple(map(_fitting, requests))))


def _fitting(request: InlineRequest) -> InlineRequest:
    """Without the images and pieces that its prompt, as it now is, cannot have."""
    while (request.images or request.pieces) and (misfit := next(request.misfits(), None)):
        key, index, _ = misfit
        each = getattr(request, key)
        request = replace(request, **{key: each[:index] + each[index + 1 :]})
    return request


def with_request(config: Config, index: int, **changes: Any) -> Config:
    requests = list(requests_of(config))
    request = replace(requests[index], **changes)
    requests[index] = replace(request, experts_from=min(request.experts_from, *map(len, request.all_prompts)))
    return with_requests(config, requests)


def with_prompts(config: Config, change: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Config:
    return with_same_outputs(
        config,
        [
            replace(
                each, prompt_token_ids=change(each.prompt_token_ids), prompts=tuple(map(change, each.prompts))
            )
            for each in requests_of(config)
        ],
    )


def with_same_outputs(config: Config, changed: Iterable[InlineRequest]) -> Config:
    """Another prompt gets another output. Each request still stops at the same output token, and a prompt
    that held another request's output still does."""
    pairs = list(zip(requests_of(config), changed, strict=True))
    requests = [new for _, new in pairs]
    for index in sorted(range(len(pairs)), key=lambda index: len(pairs[index][0].prompt_token_ids)):
        old, new = pairs[index][0], requests[index]
        was, now = (with_output(each.prompt_token_ids, each.max_tokens) for each in (old, new))
        start, new_start = len(old.prompt_token_ids), len(new.prompt_token_ids)
        stop = next((n for n, token in enumerate(was[start:]) if token in old.stop_token_ids), None)
        if stop is not None and now[new_start + stop] not in new.stop_token_ids:
            requests[index] = replace(new, stop_token_ids=(now[new_start + stop],))
        for other, (later, _) in enumerate(pairs):
            if list(later.prompt_token_ids[: start + 1]) == was[: start + 1]:
                prompt = requests[other].prompt_token_ids
                held = sum(takewhile(bool, map(eq, was, later.prompt_token_ids)))
                end = min(len(prompt), len(now) if held == len(was) else new_start + held - start)
                requests[other] = replace(requests[other], prompt_token_ids=(*now[:end], *prompt[end:]))
    fitted = [replace(r, experts_from=min(r.experts_from, *map(len, r.all_prompts))) for r in requests]
    return with_requests(config, fitted)


def rescaled(request: InlineRequest, place: Callable[[int], int]) -> InlineRequest:
    """Its images and pieces, moved to where each position goes when its prompt is stretched or squeezed."""
    images = [Image(i.id, place(i.offset), max(1, place(i.end) - place(i.offset))) for i in request.images]
    pieces = [replace(piece, end=place(piece.end)) for piece in request.pieces]
    return replace(request, images=tuple(images), pieces=tuple(pieces))


def with_fault(config: Config, index: int, *faults: Fault) -> Config:
    return replace(config, faults=(*config.faults[:index], *faults, *config.faults[index + 1 :]))


def with_engine(config: Config, **changes: Any) -> Config:
    return replace(config, engine=replace(config.engine, **changes))


def with_delays(config: Config, delays: Iterable[Delay]) -> Config:
    return replace(config, cost=replace(config.cost, delays=tuple(delays)))


def with_workers(config: Config, workers: Workers) -> Config:
    """A delay between parties that are gone goes with them."""
    roles = workers.roles()
    parties = {None, "driver", *roles, *roles.values()}
    delays = [delay for delay in config.cost.delays if {delay.sender, delay.receiver} <= parties]
    return with_ranks(replace(with_delays(config, delays), workers=workers), config.ranks)


def with_ranks(config: Config, ranks: Ranks) -> Config:
    """Only the roles that have workers keep theirs. A fault on a rank that is gone moves to the last one."""
    config = replace(config, ranks=Ranks(**{role: ranks.of(role) for role in config.rank_counts}))
    faults = [
        replace(fault, rank=min(fault.rank, config.ranks_in_reach(fault) - 1)) if fault.rank else fault
        for fault in config.faults
    ]
    return replace(config, faults=tuple(faults))


def only_requests(config: Config, kept: Collection[int]) -> Config:
    """Faults and delays follow their requests."""
    requests = requests_of(config)
    places: dict[int | None, int | None] = {None: None, **{old: new for new, old in enumerate(kept)}}
    faults = tuple(replace(f, request=places[f.request]) for f in config.faults if f.request in places)
    delays = [replace(d, request=places[d.request]) for d in config.cost.delays if d.request in places]
    return replace(with_delays(with_requests(config, [requests[i] for i in kept]), delays), faults=faults)


def least_blocks(config: Config) -> int:
    layout, engine = describe(config).layout, subject_for(config).sizing(config)
    return max(blocks_needed(layout, engine, *size[:2]) for size in _sizes(config))


def least_pool(config: Config) -> int:
    """With which the engine would also start outside kvrig."""
    defaults = subject_for(config).defaults
    return max(least_blocks(config), defaults.least_pool(config) if defaults else 0)


def with_pool(config: Config, blocks: int) -> Config:
    """Of at least so many blocks. An offload tier stays as much larger than the pool as it was, up to a size
    that is still quick to set up."""
    blocks = max(blocks, least_pool(config))
    tier = -(-config.offload.blocks * blocks // config.engine.blocks)
    tier = min(tier, max(config.offload.blocks, 2 * blocks, _LARGE_TIER))
    return with_engine(replace(config, offload=replace(config.offload, blocks=tier)), blocks=blocks)


def page_copy_ms(config: Config) -> float:
    cost, layout = config.cost, describe(config).layout
    return (
        ((cost.kv_bytes_per_token or 0) * layout.block_size or layout.page_bytes) * 8 / cost.link_gbps / 1e6
    )


def fits(config: Config) -> bool:
    layout, engine = describe(config).layout, subject_for(config).sizing(config)
    return not any(why_it_cannot_fit(layout, engine, *size) for size in _sizes(config))


def _sizes(config: Config) -> set[tuple[int, int, tuple[Piece, ...]]]:
    requests = requests_of(config)
    return {(len(prompt), each.max_tokens, each.pieces) for each in requests for prompt in each.all_prompts}
