"""vLLM with `worker: real`: which scenarios it can run, and how they are drawn and made simpler."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.results import Violation
from cluster.protocol.subject import ExportedTest, WorkerNode, refuse_first
from cluster.subjects.vllm.installed import import_vllm
from cluster.subjects.vllm.options import options_of
from cluster.subjects.vllm.real import ranks_and_states
from cluster.subjects.vllm.real.connectors import leaves, settings_for, support_for
from cluster.subjects.vllm.real.scenarios import (
    cut_down,
    fewer_connectors,
    most_drafts,
    with_connectors,
    with_drafts_and_experts,
    with_returning_prompts,
)
from cluster.subjects.vllm.subject import VllmSubject, layout_refusals


class RealVllmSubject(VllmSubject):
    shrink_trials = 200
    busy_opening = 0  # a busy scenario would spend those trials, and minutes, and still not be small
    longest_wait_leases = 5  # a lease runs out, and then Mooncake's reader waits for three

    @staticmethod
    def is_chosen(config: Config) -> bool:
        return config.subject == "vllm" and options_of(config).worker == "real"

    def prepare(self, config: Config) -> None:
        _install(options_of(config).allow_untested)
        for role in config.workers.roles().values():
            for each in leaves(settings_for(config, role)):
                support_for(each["kv_connector"]).install()

    def build(self, config: Config, layout: Layout, me: Address, role: Role) -> WorkerNode:
        self.prepare(config)
        from cluster.subjects.vllm.real.node import RealVllmNode

        return RealVllmNode(config, layout, me, role)

    def check(self, config: Config, layout: Layout) -> None:
        options, roles = options_of(config), sorted(set(config.workers.roles().values()))
        given = options.kv_transfer_config
        refusals = {
            **layout_refusals(layout),
            "engine.draft_tokens: they must fit `engine.max_batched_tokens`, and a ring beside its window": (
                config.engine.draft_tokens > most_drafts(config, layout.groups)
            ),
            "transfer.mode: leave it at `pull`, and name NixlPushConnector in `vllm.kv_transfer_config`": (
                config.transfer.mode != "pull"
            ),
            "faults: `clock_skew` does not apply to vLLM, which reads a monotonic clock": any(
                fault.kind == "clock_skew" for fault in config.faults
            ),
            "vllm.mixed_precision: needs two groups": options.mixed_precision and len(layout.groups) < 2,
            "vllm.model_runner: the real worker runs model runner 2": options.model_runner != 2,
            "vllm.copies: the real worker runs the connector's own worker half; to model that half, set "
            "`runtime: sim` and `vllm.worker: modelled`": options.copies,
            f"vllm.connector: {options.connector!r} is not of the form module:name": (
                options.connector and options.connector.count(":") != 1
            ),
            "offload.blocks: `vllm.connector` takes the offload tier's place, so leave this at 0": (
                options.connector and config.offload.blocks and not given
            ),
            "vllm.kv_transfer_config: it names every connector, so leave out `offload`, `vllm.connector` and "
            "`vllm.extra_config`": given
            and (config.offload.blocks or options.connector or options.extra_config),
        }
        refuse_first(refusals)
        for role in roles:
            found = list(leaves(settings_for(config, role)))
            if given and not (found and all(isinstance(each.get("kv_connector"), str) for each in found)):
                raise InputError(
                    f"vllm.kv_transfer_config.{role}: name a `kv_connector` for the {role} workers"
                )
            for each in found:
                support_for(each["kv_connector"]).check(each, config)
        self.prepare(config)
        refuse_first(ranks_and_states.refusals(config, layout.groups, self._release(config)))

    def lacks(self, config: Config) -> set[str]:
        return set() if config.runtime == "sim" else super().lacks(config)

    def named_connectors(self, config: Config) -> list[str]:
        options = options_of(config)
        names = [
            each["kv_connector"] for role in options.kv_transfer_config.values() for each in leaves(role)
        ]
        return list(dict.fromkeys(names)) or super().named_connectors(config)

    def explain(self, violation: Violation, counters: Mapping[str, int]) -> str:
        if violation.check == "race" and counters.get("mark.transfer_timed_out"):
            return "A Mooncake transfer timed out in this run, and Mooncake does not cancel one."
        return super().explain(violation, counters)

    def notices(self, config: Config) -> list[str]:
        return []

    def narrow(self, config: Config, rng: Random) -> Config:
        self.prepare(config)
        drawn = with_connectors(super().narrow(config, rng), rng)
        if "groups" in config.search.vary:
            # No model has blocks of one token. A one-token prompt is then a whole hit, loaded for ever.
            drawn = replace(drawn, engine=replace(drawn.engine, block_size=max(2, drawn.engine.block_size)))
        drawn = with_drafts_and_experts(drawn, config, self._release(config), rng)
        options = options_of(drawn)
        mixed = options.mixed_precision and len(drawn.groups or ()) > 1
        drawn = replace(drawn, vllm=replace(options, model_runner=2, mixed_precision=mixed))
        return ranks_and_states.with_ranks_and_states(drawn, config, self._release(config))

    def suit_workload(self, config: Config, rng: Random) -> Config:
        return with_returning_prompts(cut_down(config), rng)

    def least_pool(self, config: Config) -> int:
        from cluster.subjects.vllm.real.export.pytest_file import least_pool

        return least_pool(config)

    def export(self, config: Config, violation: Violation, replay: Callable[[], object]) -> ExportedTest:
        from cluster.subjects.vllm.real.export.pytest_file import export

        return export(config, violation, replay)

    def simpler(self, config: Config) -> Iterator[Config]:
        yield from fewer_connectors(config)
        yield from super().simpler(config)

    def _release(self, config: Config) -> int:
        return int(self.version(config).split(".")[1])


@cache
def _install(allow_untested: bool) -> None:
    if find_spec("vllm"):
        for package in ("greenlet", "triton"):
            if not find_spec(package):
                raise InputError(f"vllm.worker: the real worker needs `pip install {package}`")
        import_module("cluster.subjects.standins.replaced").install()  # before vLLM makes its locks
        import_module("cluster.subjects.standins.nixl").install()
    import_vllm(allow_untested)
    from cluster.subjects.vllm.real.replaced import install_for_simulator

    install_for_simulator()
