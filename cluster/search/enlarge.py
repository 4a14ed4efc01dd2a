"""Grows a shrunk repro to the sizes of a real deployment, as far as its finding survives."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product

from msgspec.structs import replace

from cluster.protocol.config import Config, Engine
from cluster.protocol.tokens import ALPHABET
from cluster.search.edits import least_blocks, requests_of, rescaled, with_engine, with_request, with_requests
from cluster.search.watchdog import OutOfTime
from cluster.subjects.registry import subject_for

_BLOCK_SIZE, _WINDOW, _PREFIX, _BLOCKS, _BATCH = 16, 128, 512, 1024, 2048


def enlarge(config: Config, still_fails: Callable[[Config], bool]) -> Config:
    """It stops growing once `still_fails` runs out of time: a long livelock is slow to tell from work."""
    with suppress(OutOfTime):
        for move in _MOVES:
            config = next(filter(still_fails, move(config)), config)
    return config


def _least(config: Config) -> int:
    exporter = subject_for(config).exporter
    return max(least_blocks(config), exporter.least_pool(config) if exporter else 0)


def _with_pool(config: Config, blocks: int) -> Config:
    """An offload tier stays as much larger than the pool as it was."""
    blocks = max(blocks, _least(config))
    tier = -(-config.offload.blocks * blocks // config.engine.blocks)
    return with_engine(replace(config, offload=replace(config.offload, blocks=tier)), blocks=blocks)


def _with_prompts(config: Config, change: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Config:
    changed = [replace(each, prompt_token_ids=change(each.prompt_token_ids)) for each in requests_of(config)]
    return with_requests(config, changed)


def _pools(grown: Config, config: Config) -> Iterator[Config]:
    """A finding may need the pool to run out, so it grows by what one request gained, or two, or three."""
    growth = _least(grown) - _least(config)
    for users, extra in product(range(1, min(len(requests_of(config)), 3) + 1), (0, 1)):
        yield _with_pool(grown, config.engine.blocks + users * growth + extra)


def _plain_tokens(config: Config) -> Iterator[Config]:
    """Only which prompts share which prefix matters, so each stretch that they share becomes one token."""
    prompts = [request.prompt_token_ids for request in requests_of(config)]
    labels: dict[tuple[int, ...], int] = {}

    def label(prompt: tuple[int, ...], at: int) -> int:
        first = next(n for n, other in enumerate(prompts) if other[: at + 1] == prompt[: at + 1])
        return labels.setdefault((first,), ALPHABET + len(labels))

    yield _with_prompts(config, lambda prompt: tuple(label(prompt, at) for at in range(len(prompt))))


def _real_blocks(config: Config) -> Iterator[Config]:
    """Each length keeps its count of blocks, and its distance from the edge before or the edge after."""
    old, new = config.engine.block_size, _BLOCK_SIZE
    for near in range(old // 2, -1, -1) if old < new else ():

        def scaled(tokens: int, near: int = near) -> int:
            blocks, rest = divmod(tokens, old)
            return blocks * new + (rest if rest <= near else rest + new - old)

        def stretched(prompt: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(t for at, t in enumerate(prompt) for _ in range(scaled(at + 1) - scaled(at)))

        for outputs_grow in False, True:
            requests = []
            for request in requests_of(config):
                prompt, end = request.prompt_token_ids, len(request.prompt_token_ids) + request.max_tokens
                count = scaled(end) - scaled(len(prompt)) if outputs_grow else request.max_tokens
                moved = rescaled(request, scaled)
                requests.append(replace(moved, prompt_token_ids=stretched(prompt), max_tokens=count))
            groups = config.groups and tuple(replace(g, window=scaled(g.window)) for g in config.groups)
            batch = min(scaled(config.engine.max_batched_tokens), _BATCH)
            grown = replace(with_requests(config, requests), groups=groups)
            grown = with_engine(grown, block_size=new, max_batched_tokens=batch)
            yield _with_pool(grown, config.engine.blocks)


def _real_windows(config: Config) -> Iterator[Config]:
    """Prompts grow with the window, or only those that fill it do, or none."""
    windows = [group.window for group in config.groups or () if "window" in group.kind]
    if not windows or max(windows) >= _WINDOW:
        return
    extra = _WINDOW - max(windows)
    for more, shortest in product(
        dict.fromkeys([extra, extra - extra % -_BLOCK_SIZE]), (0, min(windows), 1 << 30)
    ):
        groups = [replace(g, window=g.window + more * ("window" in g.kind)) for g in config.groups or ()]
        grown = replace(_with_prefix(config, more, shortest), groups=tuple(groups))
        yield from _pools(grown, config)


def _with_prefix(config: Config, tokens: int, shortest: int = 0) -> Config:
    requests = []
    for request in requests_of(config):
        prompt = request.prompt_token_ids
        prefix = prompt[:1] * (tokens * (len(prompt) >= shortest))
        requests.append(replace(rescaled(request, len(prefix).__add__), prompt_token_ids=prefix + prompt))
    return with_requests(config, requests)


def _long_prompts(config: Config) -> Iterator[Config]:
    longest = max(len(request.prompt_token_ids) for request in requests_of(config))
    for shortest in dict.fromkeys([0, longest]) if longest < _PREFIX else ():
        yield from _pools(_with_prefix(config, _PREFIX, shortest), config)


def _large_pool(config: Config) -> Iterator[Config]:
    yield _with_pool(config, max(config.engine.blocks, _BLOCKS))


def _large_batches(config: Config) -> Iterator[Config]:
    grown = with_engine(config, max_batched_tokens=_BATCH, max_seqs=Engine().max_seqs)
    yield _with_pool(grown, config.engine.blocks)


def _startable_pool(config: Config) -> Iterator[Config]:
    """A larger pool may need longer requests beside the longest to fill it."""
    yield _with_pool(config, config.engine.blocks)
    size = config.engine.block_size
    for blocks, (index, request) in product((1, 2, 3), enumerate(requests_of(config))):
        prompt = request.prompt_token_ids
        yield _with_pool(
            with_request(config, index, prompt_token_ids=prompt + prompt[-1:] * blocks * size),
            config.engine.blocks,
        )


_MOVES = (
    _startable_pool,
    _plain_tokens,
    _real_blocks,
    _real_windows,
    _long_prompts,
    _large_pool,
    _large_batches,
)
