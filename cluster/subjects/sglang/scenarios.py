"""How a hunt draws its scenarios for SGLang, and how the shrinker makes them plainer."""

from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.subject import SearchSpace
from cluster.subjects.limits import repaired, with_call_faults, with_engine
from cluster.subjects.proxies import drawn_proxy, plainer_proxies
from cluster.subjects.sglang import variation
from cluster.subjects.sglang.arguments import is_hybrid
from cluster.subjects.sglang.limits import LIMITS, REAL_PROXIES

_MOST_CHUNKS = 24
_MLA_SHARE = 0.45  # of the models without a window


class SglangSpace(SearchSpace):
    folders = ("srt/managers", "srt/mem_cache", "srt/disaggregation")
    shrink_trials = 150

    def nearest_supported(self, config: Config, rng: Random) -> Config:
        vary, config = config.search.vary, with_call_faults(config)
        if "groups" in vary:
            config = replace(config, model="tiny-dense")
            if (
                config.engine.block_size <= 4 and rng.random() < 0.2
            ):  # its default, with an allocator of its own
                config = with_engine(config, block_size=1)
        config = repaired(lambda _: LIMITS, replace(config, transfer=replace(config.transfer, mode="push")))
        if "groups" in vary and not is_hybrid(config) and rng.random() < _MLA_SHARE:
            config = repaired(lambda _: LIMITS, replace(config, model="tiny-mla"))
        return variation.draw(config, rng) if "policies" in vary else config

    def suit_workload(self, config: Config, rng: Random) -> Config:
        """A step takes SGLang milliseconds, so large workloads are cut."""
        workload, size = config.workload, config.engine.block_size
        requests = [
            replace(each, max_tokens=min(each.max_tokens, 40)) for each in (workload.requests or ())[:10]
        ]
        if rng.random() < 0.2:  # it retracts only requests that decode together and outgrow their pool
            requests = [
                replace(each, at_ms=0, max_tokens=each.max_tokens + rng.randint(2, 8)) for each in requests
            ]
        elif (
            config.offload.blocks and rng.random() < 0.4
        ):  # and loads from its host tier only what it evicted
            requests, workload = requests[:4], replace(workload, passes=2, concurrency=rng.choice([1, 2]))
        elif "policies" in config.search.vary and rng.random() < 0.2:  # and queues them behind a full batch
            requests = [replace(each, at_ms=0, max_tokens=max(each.max_tokens, 3)) for each in requests]
            config = replace(config, engine=replace(config.engine, max_seqs=rng.choice([1, 1, 2])))
        chunk = -(-sum(len(each.prompt_token_ids) for each in requests) // (_MOST_CHUNKS * size)) * size
        if "policies" in config.search.vary and chunk > config.engine.max_batched_tokens:
            config = replace(config, engine=replace(config.engine, max_batched_tokens=chunk))
        return replace(config, workload=replace(workload, requests=tuple(requests)))

    def draw_clients(self, config: Config, rng: Random) -> Config:
        if "proxy" in config.search.vary and not config.workers.colocated:
            return replace(config, proxy=drawn_proxy(REAL_PROXIES, rng))
        return config

    def simpler(self, config: Config) -> Iterator[Config]:
        if config.model == "tiny-mla":
            yield replace(config, model="tiny-dense")
        yield from plainer_proxies(config, REAL_PROXIES)
        yield from variation.plainer(config)
