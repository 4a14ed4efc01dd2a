"""Which scenarios SGLang can run, by which rules it is judged, and what to make of a violation."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace

from cluster.protocol.config import BUILTIN_MODELS, Config, Engine
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.results import Violation
from cluster.protocol.subject import Contract, ExportedTest, Exporter, Replay, Subject, WorkerNode
from cluster.subjects.hosted.node import telling_frees
from cluster.subjects.limits import refuse_broken
from cluster.subjects.proxies import behaviour, who_can_cause
from cluster.subjects.sglang import arguments, installed
from cluster.subjects.sglang.defaults import SglangDefaults
from cluster.subjects.sglang.limits import LIMITS, REAL_PROXIES, with_page_size
from cluster.subjects.sglang.options import SglangOptions, options_of
from cluster.subjects.sglang.scenarios import SglangSpace
from cluster.subjects.sglang.simulator import import_sglang

_PASSES = 3  # over each token: one, and room for the copies that go with it
_LIMITS = {
    "write-outlives-hold": "This is a limit that SGLang documents: it holds a failed transfer's pages for at "
    "most 30 s (see `resolve_deferred_releases`). ",
}


class SglangExporter(Exporter):
    def export(self, config: Config, violation: Violation, replay: Replay) -> ExportedTest:
        from cluster.subjects.sglang.export.pytest_file import export

        return export(config, violation, replay)

    def passed_on(self, section: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for key in "args", "env":
            yield from section.get(key, {}).values()


class SglangSubject(Subject):
    options = SglangOptions
    runtimes = ("sim",)
    runs_on_standins = True
    package = "sglang"
    security_contact = "https://github.com/sgl-project/sglang/security/advisories/new"
    tenant_keys = ("cache_salt", "adapter")
    proxy_keys = ("like", "cancels", "retry")
    space = SglangSpace()
    defaults = SglangDefaults()
    exporter = SglangExporter()

    def contract(self, config: Config) -> Contract:
        # The requests that a retraction spares get a token, so only an optimistic prefill starts again.
        attempts = options_of(config).args.of("prefill").get("optimistic_prefill_attempts") or 0
        return Contract(
            shows_caches=False,
            shows_leases=False,
            ranks_share_operations=False,
            names_ranks=True,
            runs_the_model=False,
            uses_kvrigs_transports=False,
            cancels_prefill=bool(behaviour(config.proxy, REAL_PROXIES).cancels),
            always_pushes=True,
            unzeroed=("full", "window"),
            longest_wait_leases=16,  # 300 s for a transfer and 30 s for its writer to stop, each noticed late
            most_recomputes=_PASSES + int(attempts),
        )

    def lacks(self, config: Config) -> set[str]:
        return {"recurrent"}

    def notices(self, config: Config) -> list[str]:
        if config.model in BUILTIN_MODELS:
            return []
        return [
            "model: sglang gets this model's KV cache groups, each as two small layers, and not its own "
            "layers, heads or precision"
        ]

    def version(self, config: Config) -> str:
        return installed.version()

    def named_connectors(self, config: Config) -> list[str]:
        named = "disaggregation_transfer_backend" in options_of(config).args.of("prefill")
        return [arguments.backend(config)] if named and not config.workers.colocated else []

    def connectors(self, config: Config) -> list[str]:
        return [] if config.workers.colocated else [arguments.backend(config)]

    def settled(self, config: Config) -> Config:
        return with_page_size(config)

    def telling_frees(self) -> AbstractContextManager[None]:
        return telling_frees()

    def note_on_proxy(self, config: Config) -> str:
        return who_can_cause(config, REAL_PROXIES)

    def build(self, config: Config, layout: Layout, me: Address, role: Role) -> WorkerNode:
        import_sglang(options_of(config).allow_untested)
        from cluster.subjects.sglang.node import SglangNode

        return SglangNode(config, layout, me, role)

    def check(self, config: Config, layout: Layout) -> None:
        refuse_broken(LIMITS, config)
        import_sglang(options_of(config).allow_untested)
        from cluster.subjects.sglang.settings import check_settings

        check_settings(config)

    def sizing(self, config: Config) -> Engine:
        """With pages of 1, a decode worker allocates the whole prompt in its window pool."""
        return (
            replace(config.engine, max_batched_tokens=1 << 30)
            if config.engine.block_size == 1
            else config.engine
        )

    def explain(self, violation: Violation, counters: Mapping[str, int]) -> str:
        needs = [key.removeprefix("option.") for key in counters if key.startswith("option.")]
        limit = _LIMITS.get(violation.rule, "")
        return f"{limit}This run's options other than SGLang's defaults: {', '.join(needs) or 'none'}."
