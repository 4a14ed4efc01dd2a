"""SGLang as its users run it, and how a scenario differs from that, in SGLang's own words."""

from collections.abc import Iterator

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.subject import Defaults, Setting
from cluster.subjects.hosted.node import LEASE_S
from cluster.subjects.limits import with_engine
from cluster.subjects.proxies import habits_beyond_example
from cluster.subjects.roles import by_role
from cluster.subjects.sglang import arguments
from cluster.subjects.sglang.limits import REAL_PROXIES
from cluster.subjects.sglang.options import options_of
from cluster.subjects.sglang.variation import without_option

_NAMED_ELSEWHERE = ("page_size", "disaggregation_transfer_backend")  # the backend is in a finding's title
_ROOMY_TIER = 2  # times the pool: the default of `hicache_ratio`


class SglangDefaults(Defaults):
    step_tokens, running = "chunked_prefill_size", "max_running_requests"

    def block_sizes(self) -> tuple[int, ...]:
        return 1, 16

    def with_block_size(self, config: Config, size: int) -> Config:
        return super().with_block_size(without_option(config, "page_size"), size)

    def clock_speed(self, config: Config) -> float:
        return LEASE_S / config.transfer.lease_s

    def timeouts(self, config: Config) -> dict[float, str]:
        return {30: "30 s", 300: "300 s"}  # it holds a failed transfer's pages, and waits for a peer, so long

    def differences(self, config: Config) -> Iterator[Setting | str]:
        if config.engine.block_size > 1:
            yield Setting("page_size", config.engine.block_size)
        if config.engine.draft_tokens:
            yield Setting("speculative_algorithm", "EAGLE")
        given = {
            role: arguments.choices(config, role)
            | options_of(config).env.of(role)
            | ({"tp_size": ranks} if ranks > 1 else {})
            for role, ranks in config.rank_counts.items()
        }
        yield from by_role(
            {role: {k: v for k, v in own.items() if k not in _NAMED_ELSEWHERE} for role, own in given.items()}
        )
        if 0 < config.offload.blocks < _ROOMY_TIER * config.engine.blocks:
            yield f"a `hicache_ratio` below its default of {_ROOMY_TIER}"
        yield from habits_beyond_example(config, REAL_PROXIES)

    def nearer(self, config: Config) -> Iterator[Config]:
        yield with_engine(config, steps_in_flight=2)
        yield with_engine(config, prefix_cache=True)
        if config.offload.blocks:
            yield replace(config, offload=replace(config.offload, blocks=_ROOMY_TIER * config.engine.blocks))
