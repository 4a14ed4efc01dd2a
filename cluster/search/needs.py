"""Moves a repro to the engine's own defaults as far as its finding survives, and says what is left."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from math import copysign

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import BUILTIN_MODELS, ENGINES_OWN_MODELS, Config, Engine
from cluster.protocol.layout import Group
from cluster.protocol.subject import Defaults, Setting
from cluster.search import enlarge, moves
from cluster.search.edits import (
    least_pool,
    only_requests,
    requests_of,
    with_delays,
    with_engine,
    with_fault,
    with_pool,
)
from cluster.search.private import blanked
from cluster.search.variations import variations
from cluster.search.wording import clock_speed, delays_in_words, fault_in_words, takes_time, timeouts_ms

_MOST_TRIES = 6  # of the ways to grow one size, or to drop a batch of requests
_JUST_UNDER = 0.99
_BRIEF_MS = 600  # on the engine's clock: about three steps
_LAYERS = {
    "window": "sliding-window layers",
    "private_window": "sliding-window layers that are never cached",
    "ring": "a circular KV buffer",
    "recurrent": "Mamba layers",
}
_MOVES = (
    moves.fewer_faults,
    moves.fewer_delays,
    moves.simpler_layout,
    moves.simpler_model,
    moves.plainer_clients,
    moves.simpler_policies,
)


def differences(config: Config, defaults: Defaults) -> list[str]:
    """All in which a scenario departs from a healthy deployment at the engine's defaults."""
    return [
        *_model(config),
        *[each if isinstance(each, str) else _text(each) for each in defaults.differences(config)],
        *_load(config, defaults),
        *[fault_in_words(config, fault) for fault in config.faults],
        *delays_in_words(config),
    ]


class NeedFinder:
    def __init__(self, config: Config, defaults: Defaults, take: Callable[[Config], bool]) -> None:
        """`take` runs a scenario, and makes it the repro if it is the same finding."""
        self._best, self._defaults, self._take = config, defaults, take

    def run(self) -> tuple[str, ...]:
        self._real_sizes()
        self._drop_differences()
        self._shortest_faults()
        needs = differences(self._best, self._defaults)
        if self._best.engine.blocks < least_pool(self._best):
            needs.append("a KV pool too small for `max_model_len`, with which the engine would not start")
        return tuple(dict.fromkeys(needs))

    def _first(self, candidates: Iterable[Config]) -> bool:
        found = next(filter(self._take, candidates), None)
        self._best = found or self._best
        return found is not None

    def _varied(self, candidate: Config) -> bool:
        """Added requests go again as far as they can, in ever smaller batches, and then so may any other."""
        if not self._first(variations(candidate)):
            return False
        own = len(requests_of(candidate))
        size = len(requests_of(self._best)) - own
        while size > 1:
            size, stop = -(-size // 2), len(requests_of(self._best))
            least = own if size > 1 else 0
            for end in range(stop, least, -size)[:_MOST_TRIES]:
                kept = [
                    n for n in range(len(requests_of(self._best))) if not max(least, end - size) <= n < end
                ]
                self._first([only_requests(self._best, kept)] if kept else [])
        return True

    def _real_sizes(self) -> None:
        if self._best.engine.blocks < least_pool(self._best):
            self._first(islice(enlarge.startable_pools(self._best), _MOST_TRIES))
        for size in self._defaults.block_sizes():
            ways = list(enlarge.with_block_size(self._best, self._defaults, size))
            if not ways or self._first(ways) or self._varied(ways[0]):
                break
        self._first(islice(enlarge.real_windows(self._best), 2 * _MOST_TRIES))

    def _shortest_faults(self) -> None:
        """Each is made brief, and failing that just too short for a timeout, to see if it must outlast it."""
        speed = clock_speed(self._best)
        for longest_ms in _BRIEF_MS / speed, *[_JUST_UNDER * each for each in timeouts_ms(self._best)]:
            while self._first(_shorter(self._best, round(longest_ms, 2))):
                pass

    def _drop_differences(self) -> None:
        needed: set[str] = set()
        while self._drop_one(needed):
            pass

    def _drop_one(self, needed: set[str]) -> bool:
        """Variations are for one difference at a time, and each gets them once."""
        before = differences(self._best, self._defaults)
        for candidate in self._nearer():
            after = differences(candidate, self._defaults)
            dropped = set(before) - set(after)
            if len(after) >= len(before) or dropped & needed:
                continue
            if self._first([candidate]):
                return True
            if len(dropped) == 1:
                if self._varied(candidate):
                    return True
                needed |= dropped
        return False

    def _nearer(self) -> Iterator[Config]:
        config, engine = self._best, self._best.engine
        yield from (with_pool(each, each.engine.blocks) for each in self._defaults.nearer(config))
        yield with_pool(config, enlarge.roomy_pool(config))
        yield with_engine(config, max_seqs=max(Engine().max_seqs, _sequences(config)))
        yield with_pool(with_engine(config, max_batched_tokens=_roomy_batch(config)), engine.blocks)
        yield with_delays(replace(config, cost=moves.PLAIN_COST), config.cost.delays)
        for key in "prefill_ms", "decode_ms", "latency_ms", "turn_ms", "link_gbps":
            yield replace(config, cost=replace(config.cost, **{key: getattr(moves.PLAIN_COST, key)}))
        if config.model in BUILTIN_MODELS and config.model not in ENGINES_OWN_MODELS:
            groups = describe(config).layout.groups
            for index in range(len(groups)):
                yield replace(config, groups=groups[:index] + groups[index + 1 :] or (Group("full"),))
        for move in _MOVES:
            yield from (with_pool(each, each.engine.blocks) for each in move(config))


def _shorter(config: Config, longest_ms: float) -> Iterator[Config]:
    delays = config.cost.delays
    for index, fault in enumerate(config.faults):
        if takes_time(fault) and abs(fault.ms) > longest_ms:
            yield with_fault(config, index, replace(fault, ms=copysign(longest_ms, fault.ms)))
        if fault.for_ms > longest_ms:
            yield with_fault(config, index, replace(fault, for_ms=longest_ms))
    for index, delay in enumerate(delays):
        if delay.ms > longest_ms:
            yield with_delays(config, [*delays[:index], replace(delay, ms=longest_ms), *delays[index + 1 :]])


def _text(setting: Setting) -> str:
    value = blanked(setting.name, setting.value)
    shown = value if isinstance(value, str) and value.isidentifier() else json.dumps(value, default=str)
    return f"{setting.name}: {shown}{f' (on {setting.role})' * (setting.role != 'all')}"


def _model(config: Config) -> Iterator[str]:
    layout = describe(config).layout
    if config.model not in BUILTIN_MODELS:
        return  # the user's own is not varied
    if layout.latent:
        yield "a model with MLA"
    if config.model == "tiny-sparse-mla":
        yield "a model with a sparse-attention indexer"
    if config.model in ENGINES_OWN_MODELS and layout.has_state:
        yield "a model with linear attention"
    for number, group in enumerate(layout.groups):
        if group.kind in _LAYERS:
            is_toy = "window" in group.kind and all(
                each.window < enlarge.REAL_WINDOW for each in layout.groups
            )
            yield f"a model with {_LAYERS[group.kind]}{f' of only {group.window} tokens' * is_toy}"
        elif any(each.kind == "full" for each in layout.groups[:number]):
            yield "a model with several groups of full attention"


def _load(config: Config, defaults: Defaults) -> Iterator[str]:
    """A small limit in a repro stands for load that reaches the limit, whatever its value."""
    engine = config.engine
    for role in config.rank_counts:
        if (count := getattr(config.workers, role)) > 1:
            yield f"{count} {role} workers"
    if engine.blocks < enlarge.roomy_pool(config):
        yield "load that fills the KV pool"
    if engine.max_seqs < max(Engine().max_seqs, _sequences(config)):
        yield f"load that reaches `{defaults.running}`"
    if engine.max_batched_tokens < _roomy_batch(config):
        yield f"load that reaches `{defaults.step_tokens}`"


def _sequences(config: Config) -> int:
    return sum(request.n * len(request.all_prompts) for request in requests_of(config))


def _roomy_batch(config: Config) -> int:
    tokens = sum(r.n * (len(prompt) + r.max_tokens) for r in requests_of(config) for prompt in r.all_prompts)
    return enlarge.REAL_BATCH * -(-tokens // enlarge.REAL_BATCH)
