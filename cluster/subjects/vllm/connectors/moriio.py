"""vLLM's MoRIIO connector, which writes the decode worker's blocks, or with `read_mode` reads prefill's."""

import mmap
from collections.abc import Iterator
from random import Random
from typing import Any, ClassVar

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.protocol.proxy import Proxy
from cluster.standins.net.tcp import HOST
from cluster.standins.patching import find, one_for_each_process
from cluster.standins.world import Process
from cluster.subjects.groups import groups_of, has_kind
from cluster.subjects.limits import Limit
from cluster.subjects.not_drawn import ADDRESS, HARDWARE, TIMEOUT
from cluster.subjects.proxies import RealProxies
from cluster.subjects.vllm.connectors.drawing import Drawn, Options
from cluster.subjects.vllm.connectors.harness import V1, ShippedHarness, extra_config, kv_role
from cluster.subjects.vllm.harness import Settings, SimulatedWorker
from cluster.subjects.vllm.model.shape import heads_held
from cluster.subjects.vllm.parallelism import Place, Split, has_experts, most, split_of
from cluster.subjects.vllm.serve_args import LAYOUT, with_args

_MEMORY_PAGE_BYTES = 4096
_PORTS_APART = 32  # for each engine, since every rank listens on the first port plus its number
_PORTS = {"prefill": 10000, "decode": 20000, "colocated": 30000}


class Moriio(ShippedHarness):
    serves = ("MoRIIOConnector",)
    hands_off = needs_gpu = True
    options: ClassVar[Options] = {
        "read_mode": Drawn((True,), 0.4),
        **dict.fromkeys(["backend", "num_workers", "post_batch_size", "qp_per_transfer"], HARDWARE),
        **dict.fromkeys(["defer_timeout", "recv_abort_timeout", "transfer_timeout"], TIMEOUT),
        **dict.fromkeys(
            ["remote_dp_size_local", "remote_hosts"], "all of a server's engines are on one host"
        ),
        **dict.fromkeys(
            ["handshake_port", "host_ip", "http_port", "notify_port", "proxy_ip", "proxy_ping_port"], ADDRESS
        ),
    }

    def limits(self, settings: Settings) -> Iterator[Limit]:
        yield Limit(
            "workers.decode: MoRIIO's prefill worker must know where it will write, so run one decode "
            "worker, or set `read_mode: true`",
            lambda config: not _reads(settings) and config.workers.decode > split_of(config, "decode").data,
            {"layout": _with_one_decode_server},
        )
        yield Limit(
            "ranks: with `read_mode`, MoRIIO needs as many KV heads in a decode rank as in a prefill rank",
            lambda config: (
                _reads(settings) and len({_heads(config, role) for role in config.rank_counts}) > 1
            ),
            {
                "layout": lambda config: replace(
                    config, ranks=replace(config.ranks, decode=config.ranks.prefill)
                )
            },
        )
        yield Limit(
            "vllm.args: under `data_parallel_size`, MoRIIO's ranks have ports of their own only with "
            "experts, so add `enable_expert_parallel`",
            lambda config: most(config, "data") > 1 and not has_experts(config),
            {"layout": lambda config: with_args(config, "all", enable_expert_parallel=True)},
        )

    def draw(self, config: Config, release: int, rng: Random) -> dict[str, Any]:
        return {"read_mode": True} if has_kind(config, "window") else super().draw(config, release, rng)

    def suits_groups(self, config: Config, settings: Settings) -> bool:
        kinds = {"full", "recurrent", *["window"] * _reads(settings)}
        return all(group.kind in kinds for group in groups_of(config))

    def kv_roles(self, role: Role, extra: dict[str, Any]) -> tuple[str, ...]:
        return (kv_role(role),)

    layouts = ("LBHNC", "LBNHC", "BLHNC", "BLNHC")

    def with_unlike_ends(self, config: Config, rng: Random) -> Config:
        for role, layout in zip(config.rank_counts, rng.sample(self.layouts[:2], 2), strict=True):
            config = with_args(config, role, **{LAYOUT: layout})
        return config

    def proxies(self, settings: Settings) -> RealProxies:
        example = Proxy() if _reads(settings) else Proxy(dispatch="together", cancels=False)
        return {"example": example, "llm-d": Proxy()}

    def renews_leases(self, settings: Settings) -> bool:
        return False

    def take_place(self, settings: Settings, place: Place) -> None:
        if "decode" in place.splits and set(place.splits.values()) != {Split()}:
            mine = _sizes(place.split) | {"remote_dp_rank": place.data_rank, "is_request_leader": True}
            says = {"to_prefill": _sizes(place.splits["decode"]), "to_decode": mine}
            extra_config(settings)["proxy_says"] = says

    def prefill_params(self, name: str, settings: Settings) -> dict[str, Any]:
        peer = {} if _reads(settings) else _peer(_ports("decode-0"))
        peer |= extra_config(settings).get("proxy_says", {}).get("to_prefill", {})
        return peer | super().prefill_params(name, settings) | {"transfer_id": f"tx-{name}"}

    def decode_params(self, name: str, returned: dict[str, Any] | None, settings: Settings) -> dict[str, Any]:
        """In write mode the proxy does not wait for the prefill worker, so it passes nothing on."""
        if _reads(settings):
            return returned or {}
        extra = extra_config(settings)
        flags = {"do_remote_decode": False, "do_remote_prefill": True, "transfer_id": f"tx-{name}"}
        return {**_peer(extra), **flags, **extra.get("proxy_says", {}).get("to_decode", {})}

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """With no `proxy_ip` it starts no process to announce itself."""
        extra_config(settings).update(_ports(worker.name), host_ip=HOST, proxy_ip="", proxy_ping_port=0)
        worker.steps.append(as_on_rocm)


def _with_one_decode_server(config: Config) -> Config:
    return replace(config, workers=replace(config.workers, decode=split_of(config, "decode").data))


def _heads(config: Config, role: Role) -> int:
    return 1 if describe(config).layout.latent else len(heads_held(0, config.ranks.of(role)))


def _sizes(split: Split) -> dict[str, Any]:
    return {"remote_tp_size": split.tensor, "remote_dp_size": split.data}


def _ports(worker: str) -> dict[str, int]:
    role, _, index = worker.partition("-")
    first = _PORTS[role] + _PORTS_APART * int(index)
    return {"handshake_port": first, "notify_port": first + 3000, "http_port": first + 6000}


def _reads(settings: Settings) -> bool:
    mode = settings.get("kv_connector_extra_config", {}).get("read_mode")
    return str(mode).strip().lower() in ("true", "1")


def _peer(ports: Settings) -> dict[str, Any]:
    return {
        "remote_host": HOST,
        "remote_handshake_port": ports["handshake_port"],
        "remote_notify_port": ports["notify_port"],
        "remote_engine_id": None,
        "remote_block_ids": None,
        "remote_tp_size": 1,
    }


class RocmTorch:
    """`torch` for the module that allocates the KV cache. Before 0.35, MoRIIO needs that to be whole pages
    of memory, as it is on ROCm."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)

    def zeros(self, *shape: Any, **options: Any) -> Any:
        if options.get("dtype") is not self.int8:
            return self._torch.zeros(*shape, **options)
        pages = -(-shape[0] // _MEMORY_PAGE_BYTES)
        return self.frombuffer(mmap.mmap(-1, pages * _MEMORY_PAGE_BYTES), dtype=self.int8)


def as_on_rocm(process: Process) -> None:
    one_for_each_process(f"{V1}.moriio.moriio_common:RoleManager.get_instance")
    module, name, torch = find("vllm.v1.worker.utils:torch")
    process.own(module, name, RocmTorch(torch))
