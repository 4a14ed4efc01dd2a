"""Grows a shrunk repro to the sizes of a real deployment, as far as its finding survives."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.subject import Defaults
from cluster.protocol.tokens import ALPHABET
from cluster.search.edits import (
    least_pool,
    requests_of,
    rescaled,
    with_engine,
    with_pool,
    with_prompts,
    with_request,
    with_same_outputs,
)
from cluster.search.watchdog import OutOfTime

REAL_WINDOW = 128  # the shortest that a well-known model has
REAL_BATCH = 2048
_PREFIX, _BLOCKS = 512, 1024


def with_long_prompts(config: Config, still_fails: Callable[[Config], bool]) -> Config:
    """It stops growing once `still_fails` runs out of time: a long livelock is slow to tell from work."""
    with suppress(OutOfTime):
        for move in _plain_tokens, _long_prompts:
            config = next(filter(still_fails, move(config)), config)
    return config


def roomy_pool(config: Config) -> int:
    """One that its requests cannot fill, even if each came a few times."""
    size, groups = config.engine.block_size, len(config.groups or ()) or 4
    each = [r.n * (len(p) + r.max_tokens + size) for r in requests_of(config) for p in r.all_prompts]
    return _BLOCKS * -(-2 * groups * sum(each) // (size * _BLOCKS))


def _pools(grown: Config, config: Config) -> Iterator[Config]:
    """A finding may need the pool to run out, so it grows by what one request gained, or two, or three."""
    growth = least_pool(grown) - least_pool(config)
    for users, extra in product(range(1, min(len(requests_of(config)), 3) + 1), (0, 1)):
        yield with_pool(grown, config.engine.blocks + users * growth + extra)


def _plain_tokens(config: Config) -> Iterator[Config]:
    """Only which prompts share which prefix matters, so each stretch that they share becomes one token."""
    prompts = [prompt for request in requests_of(config) for prompt in request.all_prompts]
    labels: dict[tuple[int, ...], int] = {}

    def label(prompt: tuple[int, ...], at: int) -> int:
        first = next(n for n, other in enumerate(prompts) if other[: at + 1] == prompt[: at + 1])
        return labels.setdefault((first,), ALPHABET + len(labels))

    yield with_prompts(config, lambda prompt: tuple(label(prompt, at) for at in range(len(prompt))))


def with_block_size(config: Config, defaults: Defaults, new: int) -> Iterator[Config]:
    """In larger blocks, each length keeps its count of blocks, and its distance from the edge before or the
    edge after. In smaller ones it keeps its tokens."""
    old, engine = config.engine.block_size, config.engine
    if new < old:
        yield with_pool(defaults.with_block_size(config, new), -(-engine.blocks * old // new))
    for near, outputs_grow in (
        product(dict.fromkeys([old // 2, min(1, old // 2), 0]), (False, True)) if new > old else ()
    ):
        scaled = partial(_scaled, old, new, near)
        requests = []
        for request in requests_of(config):
            first, *others = (_stretched(prompt, scaled) for prompt in request.all_prompts)
            end = len(request.prompt_token_ids) + request.max_tokens
            count = scaled(end) - len(first) if outputs_grow else request.max_tokens
            moved = replace(rescaled(request, scaled), experts_from=scaled(request.experts_from))
            requests.append(replace(moved, prompt_token_ids=first, prompts=tuple(others), max_tokens=count))
        groups = config.groups and tuple(replace(g, window=scaled(g.window)) for g in config.groups)
        grown = with_engine(
            replace(with_same_outputs(config, requests), groups=groups),
            max_batched_tokens=min(
                scaled(engine.max_batched_tokens), max(REAL_BATCH, engine.max_batched_tokens)
            ),
            max_context=engine.max_context and scaled(engine.max_context),
        )
        yield with_pool(defaults.with_block_size(grown, new), engine.blocks)


def _scaled(old: int, new: int, near: int, tokens: int) -> int:
    blocks, rest = divmod(tokens, old)
    return blocks * new + (rest if rest <= near else rest + new - old)


def _stretched(prompt: tuple[int, ...], scaled: Callable[[int], int]) -> tuple[int, ...]:
    return tuple(token for at, token in enumerate(prompt) for _ in range(scaled(at + 1) - scaled(at)))


def real_windows(config: Config) -> Iterator[Config]:
    """Prompts grow with the window, or only those that fill it do, or none."""
    windows = [group.window for group in config.groups or () if "window" in group.kind]
    if not windows or max(windows) >= REAL_WINDOW:
        return
    extra = REAL_WINDOW - max(windows)
    grown = []
    for more, shortest in product(
        dict.fromkeys([extra - extra % -config.engine.block_size, extra]), (0, min(windows), 1 << 30)
    ):
        groups = [replace(g, window=g.window + more * ("window" in g.kind)) for g in config.groups or ()]
        grown.append(_pools(replace(_with_prefix(config, more, shortest), groups=tuple(groups)), config))
    for each_in_a_pool in zip(*grown, strict=True):
        yield from each_in_a_pool


def _with_prefix(config: Config, tokens: int, shortest: int = 0) -> Config:
    requests = []
    for request in requests_of(config):
        prompt = request.prompt_token_ids
        prefix = prompt[:1] * (tokens * (len(prompt) >= shortest))
        requests.append(replace(rescaled(request, len(prefix).__add__), prompt_token_ids=prefix + prompt))
    return with_same_outputs(config, requests)


def _long_prompts(config: Config) -> Iterator[Config]:
    longest = max(len(request.prompt_token_ids) for request in requests_of(config))
    for shortest in dict.fromkeys([0, longest]) if longest < _PREFIX else ():
        grown = _with_prefix(config, _PREFIX, shortest)
        if config.engine.blocks >= roomy_pool(config):
            yield with_pool(grown, roomy_pool(grown))
        else:
            yield from _pools(grown, config)


def startable_pools(config: Config) -> Iterator[Config]:
    """A larger pool may need longer requests beside the longest to fill it."""
    yield with_pool(config, config.engine.blocks)
    size = config.engine.block_size
    for blocks, (index, request) in product((1, 2, 3), enumerate(requests_of(config))):
        prompt = request.prompt_token_ids
        yield with_pool(
            with_request(config, index, prompt_token_ids=prompt + prompt[-1:] * blocks * size),
            config.engine.blocks,
        )
