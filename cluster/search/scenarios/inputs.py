"""Draws what a scenario's requests hold besides tokens: a temperature, images, and a prompt in pieces."""

from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.workload import Image, InlineRequest, Piece
from cluster.search.edits import requests_of, with_engine, with_requests
from cluster.search.scenarios.requests import fitted, tokens
from cluster.subjects.registry import subject_for

_SHARE = 0.06  # of the scenarios, for each of the three
_TENANTS_SHARE = 0.2  # for images and pieces, of those with tenants, or the two would seldom meet
_SHORT_CONTEXT_SHARE = 0.12
_OUTGROWN_SHARE = 0.4  # of those with pieces
_SAMPLED_CHOICES_SHARE = 0.5  # of those with `n` above 1, whose choices are otherwise all alike
_MOST_SAMPLED = 64  # tokens in a scenario; each costs milliseconds in Triton's interpreter


def draw_inputs(config: Config, rng: Random) -> Config:
    subject, requests = subject_for(config), list(requests_of(config))
    keys = set(subject.request_keys) - subject.space.unfit_inputs(config)
    sampled = _SAMPLED_CHOICES_SHARE if any(request.n > 1 for request in requests) else _SHARE
    if rng.random() < sampled and "temperature" in keys:
        requests = _with_sampling(requests, rng)
    share = _TENANTS_SHARE if len({request.tenant for request in requests}) > 1 else _SHARE
    if rng.random() < share and "images" in keys and not subject_for(config).has_own_layers(config):
        requests = _with_images(requests, config.engine.block_size, rng)
    if rng.random() < share and "pieces" in keys and not config.capture_experts:
        requests = [_in_pieces(each, config.engine.block_size, rng) for each in requests]
    config = with_requests(config, requests)
    short = _OUTGROWN_SHARE if any(each.pieces for each in requests_of(config)) else _SHORT_CONTEXT_SHARE
    if rng.random() < short and "pieces" in keys and "policies" in config.search.vary:
        return _with_short_context(config, rng)
    return config


def _with_short_context(config: Config, rng: Random) -> Config:
    """The longest request just fits it, and each session's last piece ends at it or beside it."""
    requests, size = list(requests_of(config)), config.engine.block_size
    limit = rng.choice([0, 0, 1]) + max(len(each.prompt_token_ids) + each.max_tokens for each in requests)
    for index, request in enumerate(requests):
        if request.pieces:
            length = limit + min(rng.choice([-1, 0, 1, size]), request.pieces[-1].end - request.max_tokens)
            prompt = request.prompt_token_ids + tokens(rng, length - len(request.prompt_token_ids))
            requests[index] = replace(request, prompt_token_ids=prompt)
    return fitted(with_engine(with_requests(config, requests), max_context=limit))


def _with_sampling(requests: list[InlineRequest], rng: Random) -> list[InlineRequest]:
    left, drawn = _MOST_SAMPLED, list(requests)
    for index in sorted(range(len(requests)), key=lambda index: (-requests[index].n, rng.random())):
        request = requests[index]
        if (tokens := request.max_tokens * request.n * len(request.all_prompts)) <= left:
            drawn[index], left = replace(request, temperature=1, seed=rng.randrange(3)), left - tokens
    return drawn


def _with_images(requests: list[InlineRequest], size: int, rng: Random) -> list[InlineRequest]:
    """All have their placeholders in the same places, so prompts that were alike differ only by an image."""
    places, end = [], 0
    length = len(rng.choice(requests).prompt_token_ids)
    for _ in range(rng.randint(1, 3)):
        offset = end + rng.choice([0, 1, size - 1, size, rng.randrange(max(1, length // 2))])
        end = offset + rng.choice([1, 2, size, size + 1, 1 + rng.randrange(max(1, length // 2))])
        places.append((offset, end - offset))
    return [
        replace(
            each, images=tuple(Image(rng.choice("ab"), *place) for place in places if rng.random() < 0.85)
        )
        for each in requests
    ]


def _in_pieces(request: InlineRequest, size: int, rng: Random) -> InlineRequest:
    """Half of the cuts are at a block's edge or beside it, where the dropped token opens or fills a block."""
    if rng.random() < 0.4:
        return request
    cuts = [rng.randrange(len(request.prompt_token_ids)) for _ in range(rng.randint(1, 3))]
    ends = {rng.choice([cut, (cut // size + 1) * size - rng.randrange(3)]) for cut in cuts}
    pieces = [
        Piece(end, gap_ms=rng.choice([0, 0, 5, 50, 300]), finish=rng.choice(["length", "stop"]))
        for end in sorted(ends)
        if end > 0
    ]
    return replace(request, pieces=tuple(pieces))
