"""Edits one part of a scenario, and keeps the rest in step with it."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from msgspec.structs import replace

from cluster.engine.kv.groups import blocks_needed, why_it_cannot_fit
from cluster.model.describe import describe
from cluster.protocol.config import Config, Ranks, Workers
from cluster.protocol.cost import Delay
from cluster.protocol.faults import Fault
from cluster.protocol.workload import Image, InlineRequest, Piece
from cluster.subjects.registry import subject_for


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


def fits(config: Config) -> bool:
    layout, engine = describe(config).layout, subject_for(config).sizing(config)
    return not any(why_it_cannot_fit(layout, engine, *size) for size in _sizes(config))


def _sizes(config: Config) -> set[tuple[int, int, tuple[Piece, ...]]]:
    requests = requests_of(config)
    return {(len(prompt), each.max_tokens, each.pieces) for each in requests for prompt in each.all_prompts}
