"""vLLM's NIXL connectors: decode reads the prefill worker's blocks, or prefill writes decode's."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.standins.net.tcp import HOST
from cluster.standins.patching import wrap
from cluster.subjects.groups import has_kind
from cluster.subjects.hosted.node import LEASE_S
from cluster.subjects.limits import Limit
from cluster.subjects.vllm.connectors.harness import (
    V1,
    Harness,
    Sabotage,
    Settings,
    SimulatedWorker,
    extra_config,
)
from cluster.subjects.vllm.connectors.servers import reserve_port
from cluster.subjects.vllm.model.shape import KV_HEADS


class Nixl(Harness):
    serves: ClassVar[tuple[str, ...]] = ("NixlConnector", "NixlPullConnector", "NixlBaseConnector")
    hands_off = runs_with_ranks = can_fail = True
    share = 2
    packages: ClassVar = {"nixl": "nixl"}

    def suits_mamba(self, config: Config) -> bool:
        return True

    def limits(self, settings: Settings) -> Iterator[Limit]:
        yield Limit(
            "ranks: with a `ring`, vLLM's NIXL cannot go between one rank and several",
            _splits_a_ring,
            {
                "layout": lambda config: _with_ranks(
                    config,
                    prefill=max(KV_HEADS, config.ranks.prefill),
                    decode=max(KV_HEADS, config.ranks.decode),
                )
            },
        )
        yield Limit(
            f"ranks: without Mamba layers, vLLM's NIXL cannot go from more than {KV_HEADS} ranks to fewer",
            lambda config: _merges_replicas(config, config.ranks.prefill, config.ranks.decode),
            {"layout": partial(_with_ranks, prefill=KV_HEADS)},
        )

    def set_up_live(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        os.environ.update(VLLM_NIXL_SIDE_CHANNEL_HOST=HOST, VLLM_NIXL_SIDE_CHANNEL_PORT=str(reserve_port()))
        os.environ.setdefault("UCX_TLS", "tcp,self,sm")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        extra_config(settings).setdefault("kv_lease_duration", round(config.transfer.lease_s))

        def prepare(real: Any, *arguments: Any, notif_msg: bytes = b"", **keywords: Any) -> Any:
            if sabotage.strikes(notif_msg.decode()):
                raise ConnectionError("an injected transfer_fail")
            return real(*arguments, notif_msg=notif_msg, **keywords)

        wrap({f"{V1}.nixl.base_worker:NixlWrapper.make_prepped_xfer": prepare})


class NixlPush(Nixl):
    serves = ("NixlPushConnector", "NixlConnector")
    releases_unread = False  # by design, a lease that no decode worker registers for just runs out
    share = 1

    def fits(self, settings: Settings) -> bool:
        mode = settings.get("kv_connector_extra_config", {}).get("transfer_mode")
        return bool(settings["kv_connector"] != "NixlConnector" or mode == "push")

    def limits(self, settings: Settings) -> Iterator[Limit]:
        yield from super().limits(settings)
        yield Limit(  # here it is the prefill worker that makes the handshake
            f"ranks: without Mamba layers, vLLM's NIXL cannot push to more than {KV_HEADS} ranks from fewer",
            lambda config: _merges_replicas(config, config.ranks.decode, config.ranks.prefill),
            {"layout": partial(_with_ranks, decode=KV_HEADS)},
        )

    def prefill_params(self, name: str, settings: Settings) -> dict[str, Any]:
        """From 0.36 the two sides are paired by `transfer_id`. Earlier releases ignore it."""
        return super().prefill_params(name, settings) | {"transfer_id": f"xfer-{name}"}

    def decode_params(self, name: str, returned: dict[str, Any] | None, settings: Settings) -> dict[str, Any]:
        return (returned or {}) | {"transfer_id": f"xfer-{name}"}

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """The watchdog's default is eight minutes, and a wait of two lease times counts as a hang."""
        extra_config(settings).setdefault("push_registration_timeout", 1.5 * LEASE_S)


def _with_ranks(config: Config, **counts: int) -> Config:
    return replace(config, ranks=replace(config.ranks, **counts))


def _splits_a_ring(config: Config) -> bool:
    """vLLM refuses it at each handshake, so every load would fail."""
    unlike = (config.ranks.prefill < KV_HEADS) != (config.ranks.decode < KV_HEADS)
    return unlike and not config.workers.colocated and has_kind(config, "ring")


def _merges_replicas(config: Config, remote: int, local: int) -> bool:
    return (
        not config.workers.colocated and remote > max(KV_HEADS, local) and not has_kind(config, "recurrent")
    )
