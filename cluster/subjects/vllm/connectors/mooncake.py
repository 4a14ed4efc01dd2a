"""vLLM's Mooncake connector, with which the prefill worker writes the decode worker's blocks."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, ClassVar

from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.protocol.proxy import Proxy
from cluster.standins.net.tcp import HOST
from cluster.standins.patching import assign, find, wrap
from cluster.standins.world import Process
from cluster.subjects.groups import has_kind
from cluster.subjects.hosted.node import LEASE_S
from cluster.subjects.limits import Limit
from cluster.subjects.not_drawn import ADDRESS, HARDWARE, TIMEOUT
from cluster.subjects.proxies import RealProxies
from cluster.subjects.vllm.connectors.drawing import Drawn, Options
from cluster.subjects.vllm.connectors.harness import V1, Sabotage, ShippedHarness, extra_config, kv_role
from cluster.subjects.vllm.connectors.servers import reserve_port
from cluster.subjects.vllm.harness import Settings, SimulatedWorker

_BOOTSTRAP_PORT = 8998
_REGISTRY = f"{V1}.mooncake.transfer_engine_registry"


class Mooncake(ShippedHarness):
    serves: ClassVar[tuple[str, ...]] = ("MooncakeConnector", "MooncakeBaseConnector")
    hands_off = can_fail = True
    packages: ClassVar = {"mooncake": "mooncake-transfer-engine-non-cuda"}
    transfer = "batch_transfer_sync_write"  # the call of the library that moves its KV
    options: ClassVar[Options] = {
        "kv_lease_duration": Drawn((LEASE_S,), 0.35),
        "num_workers": Drawn((1,), 0.35),
        "transfer_mode": Drawn(("layerwise",), 0.25, 36, lambda config, _: not has_kind(config, "ring")),
        "layerwise_transfer_interval": Drawn((2,), 0.3, 36, lambda _, drawn: "transfer_mode" in drawn),
        "canonical_kv": Drawn((True,), since=36),
        "mamba_checkpoint_backoff": "kvrig does not draw this connector with Mamba layers",
        "bootstrap_server_address": ADDRESS,
        "transfer_timeout_s": TIMEOUT,
        **dict.fromkeys(["device_name", "mooncake_protocol", "tent_config", "transfer_engine"], HARDWARE),
    }

    def limits(self, settings: Settings) -> Iterator[Limit]:
        """kvrig writes a ring at the end of its step, so a layer that is sent at once would race with it."""
        layerwise = settings.get("kv_connector_extra_config", {}).get("transfer_mode") == "layerwise"
        yield Limit(
            "groups: kvrig does not run a `ring` with Mooncake's `transfer_mode: layerwise`",
            lambda config: layerwise and has_kind(config, "ring"),
        )

    def kv_roles(self, role: Role, extra: dict[str, Any]) -> tuple[str, ...]:
        return (kv_role(role),) if "transfer_mode" in extra else super().kv_roles(role, extra)

    def proxies(self, settings: Settings) -> RealProxies:
        return dict.fromkeys(("example", "llm-d"), Proxy(dispatch="together", cancels=False))

    def lease_in_words(self, settings: Settings) -> str:
        return f"`VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT`, which is {LEASE_S} s here and 480 s by default"

    def renews_leases(self, settings: Settings) -> bool:
        return "kv_lease_duration" in extra_config(settings)

    def prefill_params(self, name: str, settings: Settings) -> dict[str, Any]:
        return super().prefill_params(name, settings) | {"transfer_id": f"xfer-{name}"}

    def decode_params(self, name: str, returned: dict[str, Any] | None, settings: Settings) -> dict[str, Any]:
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": f"xfer-{name}",
            "remote_engine_id": settings["engine_id"],
            "remote_bootstrap_addr": extra_config(settings)["bootstrap_url"],
        }

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        worker.env |= _serve_bootstrap(settings, _BOOTSTRAP_PORT + worker.number, LEASE_S)
        worker.steps.append(own_transfer_engine)

    def set_up_live(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        os.environ.update(_serve_bootstrap(settings, reserve_port(), round(config.transfer.lease_s)))
        extra_config(settings).setdefault("mooncake_protocol", "tcp")
        mooncake_on_a_cpu()

        def transfer(real: Any, engine: Any, peer: str, local: list[int], *rest: Any) -> Any:
            return -1 if sabotage.strikes_addresses(local) else real(engine, peer, local, *rest)

        def on_loopback(real: Any, server: Any, host: str, *rest: Any, **more: Any) -> None:
            real(server, HOST, *rest, **more)

        wrap(
            {
                f"mooncake.engine:TransferEngine.{self.transfer}": transfer,
                f"{V1}.mooncake.mooncake_connector:MooncakeBootstrapServer.__init__": on_loopback,
            }
        )


def _serve_bootstrap(settings: Settings, port: int, timeout_s: int) -> dict[str, str]:
    """Each prefill worker runs its own server. A hand-off times out after one `transfer.lease_s`, as NIXL's
    does, and not after eight minutes."""
    extra_config(settings).pop("bootstrap_server_address", None)
    extra_config(settings)["bootstrap_url"] = f"http://{HOST}:{port}"
    return {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port), "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(timeout_s)}


def own_transfer_engine(process: Process) -> None:
    """Newer releases share one among the connectors of a process."""
    if find_spec(_REGISTRY):
        process.own(*find(f"{_REGISTRY}:_SHARED")[:2], None)


def mooncake_on_a_cpu() -> None:
    os.environ.setdefault("MC_TCP_BIND_ADDRESS", HOST)
    assign({"torch.accelerator:current_device_index": lambda: 0})
