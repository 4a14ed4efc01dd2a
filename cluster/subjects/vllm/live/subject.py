"""vLLM with `runtime: ray`: what it can run, and the servers that its stores need."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from importlib.util import find_spec

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.subject import WorkerNode
from cluster.subjects.hosted.blame import as_run_error
from cluster.subjects.limits import refuse_broken
from cluster.subjects.vllm.installed import import_vllm
from cluster.subjects.vllm.limits import LIMITS
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.subject import VllmSubject
from cluster.subjects.vllm.transfer_config import connectors_of, harness_for, leaves, settings_for

_SHORTEST_LEASE_S = 6  # NIXL's heartbeats come a whole number of seconds apart, six to a lease


class LiveVllmSubject(VllmSubject):
    runtimes = ("ray",)
    runs_on_standins = False
    longest_wait_leases = 14  # Mooncake's reader waits a minute longer than its writer

    def settled(self, config: Config) -> Config:
        config = super().settled(config)
        lease_s = max(_SHORTEST_LEASE_S, math.ceil(config.transfer.lease_s))
        return replace(config, transfer=replace(config.transfer, lease_s=lease_s))

    def lacks(self, config: Config) -> set[str]:
        return {"recurrent"}

    def version(self, config: Config) -> str:
        return metadata.version("vllm")

    def import_engine(self, config: Config) -> None:
        import_vllm(options_of(config).allow_untested)

    def check(self, config: Config, layout: Layout) -> None:
        """The driver leaves importing vLLM to the workers, unless it must see a user's class or arguments."""
        refuse_broken(LIMITS, config)
        needs = {"vllm": "vllm", "triton": "triton"}
        for each in connectors_of(config):
            if each.get("kv_connector_module_path") or options_of(config).harness:
                self.import_engine(config)
            harness = harness_for(each, config)
            if harness.needs_gpu:
                raise InputError(
                    f"runtime: {each['kv_connector']} copies through a GPU's driver, and vLLM runs on CPUs "
                    "here; set `runtime: sim`"
                )
            needs |= harness.packages
        if missing := [package for module, package in needs.items() if not find_spec(module)]:
            raise InputError(f"subject: vLLM on Ray needs {', '.join(missing)}; see docs/vllm.md")
        super().check(config, layout)

    @contextmanager
    def servers(self, config: Config, layout: Layout) -> Iterator[Config]:
        roles = set(config.workers.roles().values())
        by_role = {role: each for role in roles if (each := copy.deepcopy(settings_for(config, role)))}
        connectors = [each for settings in by_role.values() for each in leaves(settings)]
        with ExitStack() as stack:
            for name in dict.fromkeys(each["kv_connector"] for each in connectors):
                users = [each for each in connectors if each["kv_connector"] == name]
                stack.enter_context(harness_for(users[0], config).server(users, layout))
            yield with_options(config, kv_transfer_config=by_role)

    def build(self, config: Config, layout: Layout, me: Address, role: Role) -> WorkerNode:
        self.import_engine(config)
        from cluster.subjects.vllm.live.node import LiveVllmNode

        with as_run_error():
            return LiveVllmNode(config, layout, me, role)
