"""vLLM in the simulator: what it can run, by which rules it is judged, and what to make of a violation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace

from cluster.parts import load_object
from cluster.protocol.config import BUILTIN_MODELS, Config, Engine
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.proxy import Proxy
from cluster.protocol.results import Violation
from cluster.protocol.subject import Contract, ExportedTest, Exporter, Replay, ShortTest, Subject, WorkerNode
from cluster.protocol.workload import INPUT_KEYS
from cluster.subjects.groups import groups_of, has_kind
from cluster.subjects.hosted.node import telling_frees
from cluster.subjects.limits import refuse_broken
from cluster.subjects.proxies import who_can_cause
from cluster.subjects.vllm.connectors.harness import V1
from cluster.subjects.vllm.defaults import VllmDefaults
from cluster.subjects.vllm.honoured_args import sorted_args
from cluster.subjects.vllm.installed import release_of
from cluster.subjects.vllm.limits import LIMITS, limits_on
from cluster.subjects.vllm.options import VllmOptions, options_of
from cluster.subjects.vllm.parallelism import most, split_of, with_whole_servers
from cluster.subjects.vllm.real_model import context_of, has_real_layers
from cluster.subjects.vllm.scenarios import VllmSpace
from cluster.subjects.vllm.serve_args import args_of, config_of, settled
from cluster.subjects.vllm.simulator import import_for_simulator
from cluster.subjects.vllm.transfer_config import (
    connectors_of,
    harness_for,
    leaves,
    proxy_of,
    real_proxies,
    settings_for,
    shipped_harnesses,
    usual_name,
)


class VllmExporter(Exporter):
    def export(self, config: Config, violation: Violation, replay: Replay) -> ExportedTest:
        from cluster.subjects.vllm.export.pytest_file import export

        return export(config, violation, replay)

    def short_test(self, config: Config, replay_of: Callable[[Config], Replay]) -> ShortTest | None:
        from cluster.subjects.vllm.export.scheduler_test.source import short_test

        return short_test(config, replay_of)

    def passed_on(self, section: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield section["extra_config"]
        for settings in section["kv_transfer_config"].values():
            yield from (each.get("kv_connector_extra_config", {}) for each in leaves(settings))


class VllmSubject(Subject):
    package = "vllm"
    security_contact = "https://github.com/vllm-project/vllm/security/advisories/new"
    options = VllmOptions
    runtimes: tuple[str, ...] = ("sim",)
    runs_on_standins = True
    tenant_keys = ("cache_salt", "adapter", "priority")
    request_keys = INPUT_KEYS
    proxy_keys = Proxy.__struct_fields__
    space = VllmSpace()
    defaults = VllmDefaults()
    exporter = VllmExporter()
    lazy_imports = (
        "cluster.subjects.vllm.calls",
        "cluster.subjects.vllm.model.mamba",
        "cluster.subjects.vllm.model.real_layers",
        "cluster.subjects.vllm.worker_layout",
        "vllm.model_executor.models.deepseek_v2",
        "vllm.model_executor.models.qwen3_next",
        f"{V1}.mooncake.mooncake_connector",
        f"{V1}.mooncake_store.connector",
        f"{V1}.moriio.moriio_connector",
        f"{V1}.multi_connector",
        f"{V1}.nixl",
        f"{V1}.offloading_connector",
        f"{V1}.simple_cpu_offload_connector",
        "vllm.model_executor.layers.quantization.online.base",
        "vllm.v1.kv_offload.cpu.spec",
        "vllm.v1.worker.gpu.model_states.mamba_hybrid",
    )
    longest_wait_leases = 5  # a lease runs out, and then Mooncake's reader waits for three

    def contract(self, config: Config) -> Contract:
        """In one precision, what an earlier request left under the mask is finite, so vLLM leaves it."""
        zeroes = has_kind(config, "recurrent") or options_of(config).mixed_precision
        settings = settings_for(config, "colocated" if config.workers.colocated else "decode") or {}
        policy = settings.get("kv_load_failure_policy", config.transfer.on_failure)
        return Contract(
            # vLLM loads from the first connector that has any of the prompt, and computes the rest. It
            # refuses a hit whose routed experts it lacks.
            hands_off_prompts=harness_for(next(leaves(settings), {}), config).hands_off
            and not config.capture_experts,
            recomputes_failed_loads=policy == "recompute",
            shows_caches=False,
            shows_leases=False,
            ranks_share_operations=False,
            names_ranks=True,
            runs_the_model=False,
            uses_kvrigs_transports=False,
            draws_tokens=True,
            fans_out=True,
            cancels_prefill=bool(config.workers.colocated) or config.proxy.surely_cancels,
            unzeroed=("ring",) if zeroes else tuple(group.kind for group in groups_of(config)),
            longest_wait_leases=self.longest_wait_leases,
        )

    def version(self, config: Config) -> str:
        return import_for_simulator(options_of(config).allow_untested)

    def settled(self, config: Config) -> Config:
        """A model that has its own layers is under test, so a hunt draws no other."""
        config = with_whole_servers(settled(config))
        vary = tuple(each for each in config.search.vary if each != "groups" or not has_real_layers(config))
        return replace(config, search=replace(config.search, vary=vary))

    def as_seen_by(self, role: Role, config: Config, layout: Layout) -> tuple[Config, Layout]:
        config = config_of(config, role)
        layout = replace(layout, block_size=config.engine.block_size)
        if has_real_layers(config):
            self.import_engine(config)
            from cluster.subjects.vllm.worker_layout import with_real_groups

            config, layout = with_real_groups(config, layout, role)
        size = layout.block_size * split_of(config, role).decode_context
        in_part = args_of(config, role).get("prefix_match_unit", size) < size
        return config, replace(layout, block_size=size, partial_hits=in_part)

    def has_own_layers(self, config: Config) -> bool:
        return has_real_layers(config)

    def max_context(self, config: Config, layout: Layout) -> int:
        limits = [context_of(config) if has_real_layers(config) else layout.max_context]
        for role in config.rank_counts:
            if "max_model_len" in args_of(config, role):
                self.import_engine(config)
                limits.append(sorted_args(config, role).passed["max_model_len"])
        return min(each for each in limits if each > 0)  # vLLM takes -1 for as many as fit

    def import_engine(self, config: Config) -> None:
        self.version(config)

    def check(self, config: Config, layout: Layout) -> None:
        by_role = [config_of(config, role) for role in config.rank_counts]
        for each in by_role:
            refuse_broken(LIMITS, each)
        release, options = release_of(self.version(config)), options_of(config)
        if options.connector:
            load_object("vllm.connector", options.connector)
        if options.copies and not callable(load_object("vllm.copies", options.copies)):
            raise InputError(f"vllm.copies: {options.copies!r} is not a function")
        for role in config.rank_counts:
            if path := args_of(config, role).get("scheduler_cls"):
                load_object("vllm.args: `scheduler_cls`", ":".join(path.rsplit(".", 1)))
        named = [settings for each in by_role for settings in connectors_of(each)]
        if options.harness and not any(harness_for(each, config).own for each in named):
            raise InputError(
                f"vllm.harness: the `serves` of {options.harness} must be a tuple that names a connector of "
                "`vllm.kv_transfer_config`"
            )
        refuse_broken(limits_on(release, config), config)
        self._idle_args(config)
        for role in config.rank_counts:
            self.as_seen_by(role, config, layout)

    def _idle_args(self, config: Config) -> list[str]:
        if not options_of(config).args:
            return []
        self.import_engine(config)
        return sorted({name for role in config.rank_counts for name in sorted_args(config, role).idle})

    def sizing(self, config: Config) -> Engine:
        """A window keeps its blocks for every step in flight."""
        engines = [config_of(config, role).engine for role in config.rank_counts]
        size, stages = config.engine.block_size, most(config, "pipeline")
        return replace(
            config.engine,
            blocks=min(each.blocks // -(-size // each.block_size) for each in engines),
            max_batched_tokens=max(
                each.max_batched_tokens * (each.steps_in_flight + stages - 1) for each in engines
            )
            + 1,
        )

    def notices(self, config: Config) -> list[str]:
        found = self._connector_notices(config)
        if config.model not in BUILTIN_MODELS and not has_real_layers(config):
            found.append(
                "model: vLLM gets its groups as two small layers each. Its own KV cache specs need "
                "vLLM 0.36, and no `groups`, `capture_experts` or `vllm.mixed_precision`"
            )
        if idle := self._idle_args(config):
            found.append(f"vllm.args: these change nothing that kvrig runs: {', '.join(idle)}")
        if unused := options_of(config).args.keys() - {"all", *config.rank_counts}:
            found.append(f"vllm.args: there are no {' or '.join(sorted(unused))} workers to take theirs")
        return found

    def _connector_notices(self, config: Config) -> list[str]:
        options, draws_layout = options_of(config), "layout" in config.search.vary
        if options.connector and (config.workers.decode or draws_layout):
            return [
                f"vLLM's NixlConnector, not {options.connector}, hands KV from prefill to decode. It is "
                f"asked {'second' if config.offload.first else 'first'} (see offload.first). To test a "
                "connector that hands off by itself, name it in `vllm.kv_transfer_config`"
            ]
        if options.connector or options.kv_transfer_config or not draws_layout:
            return []
        release = release_of(self.version(config))
        reasons = {
            each.serves[0]: each.why_unavailable(release) for each in shipped_harnesses() if each.share
        }
        return [f"a hunt leaves {name} out: {reason}" for name, reason in reasons.items() if reason]

    def named_connectors(self, config: Config) -> list[str]:
        options = options_of(config)
        names = [
            each["kv_connector"] for role in options.kv_transfer_config.values() for each in leaves(role)
        ]
        return [options.connector.rpartition(":")[2]] if options.connector else list(dict.fromkeys(names))

    def connectors(self, config: Config) -> list[str]:
        return sorted({usual_name(each) for each in connectors_of(config)})

    def build(self, config: Config, layout: Layout, me: Address, role: Role) -> WorkerNode:
        self.version(config)
        from cluster.subjects.vllm.node import VllmNode

        return VllmNode(config, layout, me, role)

    def telling_frees(self) -> AbstractContextManager[None]:
        return telling_frees()

    def note_on_proxy(self, config: Config) -> str:
        return who_can_cause(replace(config, proxy=proxy_of(config)), real_proxies(config))

    def explain(self, violation: Violation, counters: Mapping[str, int]) -> str:
        if counters.get("mark.completion_repeated"):
            return "A `duplicate` fault broke vLLM's contract: a connector reported a load twice."
        if counters.get("mark.ended_with_error"):
            return "An `error` fault broke vLLM's contract: its API server can only abort a request."
        if violation.check == "race" and counters.get("mark.transfer_timed_out"):
            return "A Mooncake transfer timed out in this run, and Mooncake does not cancel one."
        return ""
