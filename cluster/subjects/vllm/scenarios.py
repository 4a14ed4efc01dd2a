"""How a hunt draws its scenarios for vLLM, and how the shrinker makes them plainer."""

from collections.abc import Iterator
from functools import partial
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.faults import Fault, Target
from cluster.protocol.layout import Group
from cluster.protocol.subject import SearchSpace
from cluster.protocol.tokens import ALPHABET, with_output
from cluster.protocol.workload import InlineRequest
from cluster.subjects.groups import groups_of, has_kind
from cluster.subjects.hosted.host_tables import LONGEST_KEPT_S
from cluster.subjects.hosted.node import LEASE_S
from cluster.subjects.limits import repaired, with_call_faults, with_engine
from cluster.subjects.proxies import drawn_proxy, plainer_proxies
from cluster.subjects.vllm.connector_search import (
    plainer_connectors,
    with_connectors,
    with_drawn_options,
    with_store_sizes,
)
from cluster.subjects.vllm.deployment_search import (
    plainer_deployments,
    with_a_deployment,
    with_a_model,
    with_branches,
    with_quick_kernels,
)
from cluster.subjects.vllm.installed import release_of
from cluster.subjects.vllm.limits import LIMITS, limits_on, with_groups, without_mamba
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.parallel_limits import parallel_limits_on
from cluster.subjects.vllm.parallel_search import with_like_dealing, with_parallelism
from cluster.subjects.vllm.real_model import has_real_layers
from cluster.subjects.vllm.serve_args import args_of, with_args, without_each_arg
from cluster.subjects.vllm.simulator import import_for_simulator
from cluster.subjects.vllm.speculation import has_draft_kv
from cluster.subjects.vllm.transfer_config import (
    connectors_of,
    harness_for,
    real_proxies,
)

_MOST_REQUESTS = 16
_MOST_TOKENS = 40
_DRAFTING_SHARE = 0.15  # drafts run in Triton's interpreter, which is slow
_QUEUES_SHARE = 0.2
_KEPT_IDS_SHARE = 0.3
_LATER_SHARE = 0.5
_MUCH_LATER_SHARE = 0.3  # of those
_MONITORED_SHARE = 0.15
_CALLS_SHARE = 0.1  # of the scenarios have a request with several prompts or choices


class VllmSpace(SearchSpace):
    folders = ("v1/core", "v1/kv_offload", "v1/simple_kv_offload", "distributed/kv_transfer")
    shrink_trials = 200
    busy_opening = 0  # a busy scenario would spend those trials, and minutes, and still not be small

    def nearest_supported(self, config: Config, rng: Random) -> Config:
        release = release_of(import_for_simulator(options_of(config).allow_untested))
        vary, config = config.search.vary, with_call_faults(config)
        if "groups" in vary:
            config = _with_real_shapes(config, release, rng)
        if "policies" in vary:
            config = _with_policies(config, rng)
        config = with_parallelism(config, release, rng)
        named = options_of(config).kv_transfer_config
        if "layout" in vary and not options_of(config).connector:
            config = with_connectors(config, release, rng)
        if "groups" in vary and not all(
            harness_for(each, config).suits_mamba(config) for each in connectors_of(config)
        ):
            config = without_mamba(config)
        if "groups" in vary and not all(
            harness_for(each, config).suits_groups(config, each) for each in connectors_of(config)
        ):
            config = with_groups(config, (Group("full"),))
        config = repaired(lambda each: [*LIMITS, *limits_on(release, each)], config)
        config = with_like_dealing(config)
        deployed = with_a_deployment(config, release, rng)
        if not any(limit.broken(deployed) for limit in [*LIMITS, *limits_on(release, deployed)]):
            config = deployed
        if named and "options" in vary:
            config = repaired(partial(parallel_limits_on, release), with_drawn_options(config, release, rng))
        return config

    def unfit_inputs(self, config: Config) -> set[str]:
        return (
            {"images", "pieces"} if has_draft_kv(config) else {"images"} if has_real_layers(config) else set()
        )

    def suit_workload(self, config: Config, rng: Random) -> Config:
        return _with_next_turns(_with_returning_prompts(with_branches(_cut_down(config), rng), rng), rng)

    def draw_clients(self, config: Config, rng: Random) -> Config:
        if "workload" in config.search.vary and rng.random() < _CALLS_SHARE:
            config = _with_a_call(config, rng)
        if "proxy" in config.search.vary and not config.workers.colocated:
            config = _with_a_proxy(config, rng)
        if "timing" in config.search.vary and not config.workers.colocated and rng.random() < _QUEUES_SHARE:
            config = _with_long_queues(config) if rng.random() < 0.5 else _with_long_prefills(config, rng)
        if "timing" in config.search.vary:
            config = with_quick_kernels(config)
        if "layout" in config.search.vary and not config.workers.colocated:
            config = with_options(config, keeps_engine_id=rng.random() < _KEPT_IDS_SHARE)
        if "workload" in config.search.vary and config.faults and rng.random() < _LATER_SHARE:
            config = _with_later_requests(config, rng)
        if "policies" in config.search.vary and rng.random() < _MONITORED_SHARE:
            config = _with_monitoring(config)
        return config

    def survives(self, config: Config) -> list[Target]:
        release = release_of(import_for_simulator(options_of(config).allow_untested))
        connectors = [(each, harness_for(each, config)) for each in connectors_of(config)]
        stores = [its.survives_stream_errors(each, release) for each, its in connectors if not its.hands_off]
        hand_offs = [its.survives_lost_connections(release) for _, its in connectors if its.hands_off]
        answers: dict[Target, list[bool]] = {"stream": stores, "connection": hand_offs}
        return [target for target, each in answers.items() if each and all(each)]

    def with_small_stores(self, config: Config, blocks: int) -> Config:
        return with_store_sizes(super().with_small_stores(config, blocks), blocks)

    def simpler(self, config: Config) -> Iterator[Config]:
        yield from plainer_proxies(config, real_proxies(config))
        yield from plainer_connectors(config)
        yield from plainer_deployments(config)
        yield from without_each_arg(config)
        yield with_options(config, mixed_precision=False)
        yield with_options(config, keeps_engine_id=False)
        yield with_engine(config, max_context=None)
        if not options_of(config).connector:
            yield with_options(config, extra_config={})
        extra = options_of(config).extra_config
        for key in extra:
            yield with_options(config, extra_config={name: extra[name] for name in extra if name != key})


def _with_real_shapes(config: Config, release: int, rng: Random) -> Config:
    """No model has blocks or windows of one token, and vLLM's connectors crash or hang on them."""
    config = with_engine(config, block_size=max(2, config.engine.block_size))
    if has_real_layers(config):
        return config
    groups = tuple(replace(group, window=2) if group.window == 1 else group for group in groups_of(config))
    config = replace(config, model=config.model if config.capture_experts else "tiny-dense", groups=groups)
    return with_a_model(with_options(config, mixed_precision=rng.random() < 0.7), release, rng)


def _with_policies(config: Config, rng: Random) -> Config:
    if rng.random() < 0.4:  # so that most steps end in mid-block
        config = with_engine(config, max_batched_tokens=config.engine.block_size + 1)
    if config.offload.blocks and not options_of(config).connector and rng.random() < 0.5:
        config = with_options(
            config, extra_config={"offload_prompt_only": False} | options_of(config).extra_config
        )
    return (
        config
        if rng.random() < _DRAFTING_SHARE or has_draft_kv(config)
        else with_engine(config, draft_tokens=0)
    )


def _with_monitoring(config: Config) -> Config:
    """Statistics and KV events, unless the config has a say in them. The events are made, and not sent."""
    wanted = {
        "kv_cache_metrics": True,
        "kv_cache_metrics_sample": 1.0,
        "kv_events_config": {"enable_kv_cache_events": True, "publisher": "null"},
    }
    is_set = any(name in args_of(config, role) for role in config.rank_counts for name in wanted)
    return config if is_set else with_args(config, "all", **wanted)


def _with_a_proxy(config: Config, rng: Random) -> Config:
    """A real one, with what its clients, its network or a user's own changes may add."""
    proxy = drawn_proxy(real_proxies(config), rng)
    if proxy.dispatch and rng.random() < 0.3:
        proxy = replace(proxy, dispatch="decode_first")
    if rng.random() < 0.2:
        proxy = replace(proxy, cancels=None)
    if rng.random() < 0.1:
        proxy = replace(proxy, repeats_ids=True)
    if rng.random() < 0.3:
        proxy = replace(proxy, retry=rng.choice(["both", "both_same_id"]))
    return repaired(lambda _: LIMITS, replace(config, proxy=proxy))


def _with_long_queues(config: Config) -> Config:
    """On a busy decode worker a request can wait for longer than a lease, with no fault."""
    if "policies" in config.search.vary:
        config = with_engine(config, max_seqs=min(config.engine.max_seqs, 2))
    return replace(config, cost=replace(config.cost, decode_ms=(_slow_step_ms(config), 0, 0)))


def _with_long_prefills(config: Config, rng: Random) -> Config:
    """A long prompt, or one behind others, can outlast the timeouts of a decode leg that left with it."""
    if "policies" in config.search.vary:
        engine = config.engine
        tokens = engine.block_size if has_kind(config, "recurrent") else max(2, engine.block_size // 2)
        least = max(tokens, engine.draft_tokens + 1)
        config = with_engine(config, max_batched_tokens=min(engine.max_batched_tokens, least))
    step_ms = rng.choice([1, 3]) * _slow_step_ms(config)
    return replace(config, cost=replace(config.cost, prefill_ms=(step_ms, 0, 0)))


def _slow_step_ms(config: Config) -> int:
    """Half the time between two heartbeats."""
    return round(config.transfer.lease_s * 1000 / 12)


def _with_later_requests(config: Config, rng: Random) -> Config:
    """They take the blocks that a long fault's timeouts free, show whether the workers recover, and read back
    what was stored meanwhile."""
    requests, lease_ms = list(config.workload.requests or ()), 1000 * config.transfer.lease_s
    if config.workload.concurrency:
        return config
    gaps = [rng.choice([0.3, 0.6, 1.2, 1.2]) for _ in range(rng.randint(2, 4))]
    gaps += [LONGEST_KEPT_S / LEASE_S + 1] * (rng.random() < _MUCH_LATER_SHARE)
    at_ms = max(each.at_ms for each in requests)
    stores = not all(harness_for(each, config).hands_off for each in connectors_of(config))
    if stores and "faults" in config.search.vary and "evict" in config.search.kinds:
        eviction = Fault(kind="evict", at_ms=at_ms + gaps[0] * lease_ms - 1, worker="prefill")
        config = replace(config, faults=(*config.faults, eviction))
    struck = {fault.request for fault in config.faults}
    weights = [3 if index in struck else 1 for index in range(len(requests))]
    for gap, earlier in zip(gaps, rng.choices(requests, weights, k=len(gaps)), strict=True):
        prompt, at_ms = earlier.prompt_token_ids, round(at_ms + gap * lease_ms)
        if rng.random() < (0.2 if stores else 0.7):
            prompt = tuple(rng.choices(range(ALPHABET), k=len(prompt)))
        count = min(2, earlier.max_tokens)
        requests.append(
            replace(earlier, prompt_token_ids=prompt, max_tokens=count, at_ms=at_ms, n=1, prompts=())
        )
    return replace(config, workload=replace(config.workload, requests=tuple(requests)))


def _with_a_call(config: Config, rng: Random) -> Config:
    requests = list(config.workload.requests or ())
    index = rng.randrange(len(requests))
    first = requests[index].prompt_token_ids
    if rng.random() < 0.5:
        requests[index] = replace(requests[index], n=rng.choice([2, 2, 3, 6]))
    else:
        others = [each.prompt_token_ids for each in rng.choices(requests, k=rng.randint(1, 2))]
        prompts = tuple(each[: len(first)] for each in others)  # so that they fit the pool
        requests[index] = replace(requests[index], prompts=prompts, experts_from=0)
    return replace(config, workload=replace(config.workload, requests=tuple(requests)))


def _cut_down(config: Config) -> Config:
    """A real step costs milliseconds, so the search's largest workloads would take up most of a hunt."""
    requests = [
        replace(each, max_tokens=min(each.max_tokens, _MOST_TOKENS))
        for each in (config.workload.requests or ())[:_MOST_REQUESTS]
    ]
    return replace(config, workload=replace(config.workload, requests=tuple(requests)))


def _with_next_turns(config: Config, rng: Random) -> Config:
    """KV is read back only for a prompt that begins with an earlier one and all of its output."""
    requests = list(config.workload.requests or ())
    if not any(harness_for(each, config).reads_back(each) for each in connectors_of(config)):
        return config
    for earlier in rng.choices(requests, k=rng.randint(1, 3)):
        reply = with_output(earlier.prompt_token_ids, earlier.max_tokens)
        prompt = (*reply, *rng.choices(range(ALPHABET), k=rng.randint(1, 4)))
        at_ms = 0 if config.workload.concurrency else earlier.at_ms + rng.choice([100, 300, 600])
        requests.append(replace(earlier, prompt_token_ids=prompt, at_ms=at_ms))
    return replace(config, workload=replace(config.workload, requests=tuple(requests)))


def _with_returning_prompts(config: Config, rng: Random) -> Config:
    """A store is read only for a prompt that has left the pool. So push some out, and ask for them again."""
    requests = list(config.workload.requests or ())
    if all(harness_for(each, config).hands_off for each in connectors_of(config)) or rng.random() < 0.2:
        return config
    returning = rng.choices(requests, [len(each.prompt_token_ids) for each in requests], k=rng.randint(1, 3))
    length, at_ms = max(len(each.prompt_token_ids) for each in requests), requests[-1].at_ms
    others = [tuple(rng.choices(range(ALPHABET), k=length)) for _ in range(rng.randint(1, 2))]
    for request in [*[InlineRequest(prompt_token_ids=each, max_tokens=1) for each in others], *returning]:
        at_ms += 0 if config.workload.concurrency else rng.choice([0, 20, 150, 400])
        requests.append(replace(request, at_ms=at_ms))
    return replace(config, workload=replace(config.workload, requests=tuple(requests)))
