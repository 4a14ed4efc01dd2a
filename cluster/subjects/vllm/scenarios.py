"""How a hunt draws its scenarios for vLLM, and how the shrinker makes them plainer."""

from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config, Offload, Workers
from cluster.protocol.ids import Role
from cluster.protocol.subject import SearchSpace
from cluster.protocol.tokens import ALPHABET
from cluster.protocol.workload import InlineRequest
from cluster.subjects.groups import groups_of
from cluster.subjects.limits import repaired, with_call_faults, with_engine
from cluster.subjects.vllm.connectors.harness import Settings
from cluster.subjects.vllm.installed import release_of
from cluster.subjects.vllm.limits import LIMITS, limits_on, without_mamba
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.simulator import import_for_simulator
from cluster.subjects.vllm.transfer_config import (
    chain,
    connectors_of,
    harness_for,
    kv_role,
    leaves,
    shipped_harnesses,
)

_MOST_REQUESTS = 16
_MOST_TOKENS = 40
_DRAFTING_SHARE = 0.15  # drafts run in Triton's interpreter, which is slow


class VllmSpace(SearchSpace):
    shrink_trials = 200
    busy_opening = 0  # a busy scenario would spend those trials, and minutes, and still not be small

    def nearest_supported(self, config: Config, rng: Random) -> Config:
        release = release_of(import_for_simulator(options_of(config).allow_untested))
        vary, config = config.search.vary, with_call_faults(config)
        if "groups" in vary:
            config = _with_real_shapes(config, rng)
        if "policies" in vary:
            config = _with_policies(config, rng)
        if "layout" in vary and not options_of(config).connector:
            config = _with_connectors(config, release, rng)
        if "groups" in vary and not all(
            harness_for(each).suits_mamba(config) for each in connectors_of(config)
        ):
            config = without_mamba(config)
        return repaired(lambda each: [*LIMITS, *limits_on(release, each)], config)

    def suit_workload(self, config: Config, rng: Random) -> Config:
        return _with_returning_prompts(_cut_down(config), rng)

    def simpler(self, config: Config) -> Iterator[Config]:
        yield from _fewer_connectors(config)
        yield with_options(config, mixed_precision=False)
        if not options_of(config).connector:
            yield with_options(config, extra_config={})


def _with_real_shapes(config: Config, rng: Random) -> Config:
    """No model has blocks or windows of one token, and vLLM's connectors crash or hang on them."""
    groups = tuple(replace(group, window=2) if group.window == 1 else group for group in groups_of(config))
    config = replace(config, model=config.model if config.capture_experts else "tiny-dense", groups=groups)
    config = with_engine(config, block_size=max(2, config.engine.block_size))
    return with_options(config, mixed_precision=rng.random() < 0.7)


def _with_policies(config: Config, rng: Random) -> Config:
    if rng.random() < 0.4:  # so that most steps end in mid-block
        config = with_engine(config, max_batched_tokens=config.engine.block_size + 1)
    if config.offload.blocks and not options_of(config).connector and rng.random() < 0.5:
        config = with_options(
            config, extra_config={"offload_prompt_only": False} | options_of(config).extra_config
        )
    return config if rng.random() < _DRAFTING_SHARE else with_engine(config, draft_tokens=0)


def _drawn(hands_off: bool, count: int, config: Config, release: int, rng: Random) -> list[Settings]:
    """Each less its `kv_role`."""
    harnesses = [
        each for each in shipped_harnesses() if each.hands_off == hands_off for _ in range(each.share)
    ]
    found: list[Settings] = []
    for harness in rng.sample(harnesses, len(harnesses)):
        if not harness.why_unavailable(release) and (extra := harness.draw(config, rng)) is not None:
            settings: Settings = {"kv_connector": harness.serves[0]}
            settings |= {"kv_connector_extra_config": extra} if extra else {}
            if all(limit.repairs or not limit.broken(config) for limit in harness.limits(settings)):
                found.append(settings)
    return found[:count]


def _with_connectors(config: Config, release: int, rng: Random) -> Config:
    """A user's connectors stay, and the workers are fitted to them."""
    options, workers = options_of(config), config.workers
    given = options.kv_transfer_config
    if given and not set(workers.roles().values()) <= set(given):
        count = rng.choice([1, 1, 2])
        workers = Workers(colocated=count) if "colocated" in given else Workers(prefill=count, decode=1)
    if not given:
        hand_off = [] if workers.colocated else _drawn(True, 1, config, release, rng)
        count = rng.choice([0, 0, 1] if hand_off else [1, 1, 1, 2])
        stores = [each | {"kv_role": "kv_both"} for each in _drawn(False, count, config, release, rng)]
        given = {}
        for role in dict.fromkeys(workers.roles().values()):
            mine = [each | {"kv_role": kv_role(role)} for each in hand_off]
            given[role] = chain(stores + mine if config.offload.first else mine + stores) or {}
    options = replace(options, kv_transfer_config=given, extra_config={})
    return replace(config, workers=workers, offload=Offload(), vllm=options)


def _cut_down(config: Config) -> Config:
    """A real step costs milliseconds, so the search's largest workloads would take up most of a hunt."""
    requests = [
        replace(each, max_tokens=min(each.max_tokens, _MOST_TOKENS))
        for each in (config.workload.requests or ())[:_MOST_REQUESTS]
    ]
    return replace(config, workload=replace(config.workload, requests=tuple(requests)))


def _with_returning_prompts(config: Config, rng: Random) -> Config:
    """A store is read only for a prompt that has left the pool. So push some out, and ask for them again."""
    requests = list(config.workload.requests or ())
    if all(harness_for(each).hands_off for each in connectors_of(config)) or rng.random() < 0.2:
        return config
    returning = rng.choices(requests, [len(each.prompt_token_ids) for each in requests], k=rng.randint(1, 3))
    length, at_ms = max(len(each.prompt_token_ids) for each in requests), requests[-1].at_ms
    others = [tuple(rng.choices(range(ALPHABET), k=length)) for _ in range(rng.randint(1, 2))]
    for request in [*[InlineRequest(prompt_token_ids=each, max_tokens=1) for each in others], *returning]:
        at_ms += 0 if config.workload.concurrency else rng.choice([0, 20, 150, 400])
        requests.append(replace(request, at_ms=at_ms))
    return replace(config, workload=replace(config.workload, requests=tuple(requests)))


def _fewer_connectors(config: Config) -> Iterator[Config]:
    options = options_of(config)
    given, roles = options.kv_transfer_config, set(config.workers.roles().values())

    def changed(settings: dict[Role, Settings], workers: Workers = config.workers) -> Config:
        return replace(config, workers=workers, vllm=replace(options, kv_transfer_config=settings))

    if set(given) - roles:
        yield changed({role: each for role, each in given.items() if role in roles})
    for role, settings in given.items():
        found = list(leaves(settings))
        stores = [each for each in found if not harness_for(each).hands_off]
        if role != "colocated" and (alone := chain(stores)) and len(stores) < len(found):
            yield changed({"colocated": alone}, Workers(colocated=1))
        for store in stores:
            if rest := chain([each for each in found if each is not store]):
                yield changed(given | {role: rest})
        for place, each in enumerate(found):
            extra = each.get("kv_connector_extra_config", {})
            for key in extra if len(extra) > 1 else ():
                plainer = each | {"kv_connector_extra_config": {k: v for k, v in extra.items() if k != key}}
                if key not in harness_for(each).needed_options:
                    yield changed(given | {role: chain([*found[:place], plainer, *found[place + 1 :]]) or {}})
