"""vLLM's NIXL connectors: decode reads the prefill worker's blocks, or prefill writes decode's."""

import os
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any, ClassVar

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.protocol.proxy import Proxy
from cluster.standins.net.tcp import HOST
from cluster.standins.patching import wrap
from cluster.subjects.groups import groups_of, has_kind
from cluster.subjects.hosted.node import LEASE_S
from cluster.subjects.limits import Limit
from cluster.subjects.not_drawn import HARDWARE, TIMEOUT
from cluster.subjects.proxies import RealProxies
from cluster.subjects.vllm.connectors.drawing import Drawn, Options
from cluster.subjects.vllm.connectors.harness import V1, Sabotage, ShippedHarness, extra_config
from cluster.subjects.vllm.connectors.servers import reserve_port
from cluster.subjects.vllm.harness import Settings, SimulatedWorker
from cluster.subjects.vllm.installed import installed_release
from cluster.subjects.vllm.model.shape import KV_HEADS
from cluster.subjects.vllm.options import options_of, with_options
from cluster.subjects.vllm.real_model import own_dtype
from cluster.subjects.vllm.serve_args import LAYOUT, args_of, config_of, with_args, without_args

_PERMUTE = "enable_permute_local_kv"
_OTHER_NAMES = {"half": "float16", "float": "float32", "HND": "LBHNC", "NHD": "LBNHC"}


class Nixl(ShippedHarness):
    serves: ClassVar[tuple[str, ...]] = ("NixlConnector", "NixlPullConnector", "NixlBaseConnector")
    hands_off = can_fail = True
    share = 2
    packages: ClassVar = {"nixl": "nixl"}
    options: ClassVar[Options] = {
        "enforce_handshake_compat": Drawn((False,), 0.05),
        "mamba_checkpoint_backoff": Drawn((True,), 0.3, 35, lambda config, _: has_kind(config, "recurrent")),
        "engine_ttl": Drawn((2 * LEASE_S,), since=35),  # an idle peer is forgotten within a scenario
        "bidirectional_kv_xfer": Drawn((True,), 0.2, suits=lambda config, _: _has_plain_kv(config)),
        "kv_recompute_threshold": Drawn(
            (0, 0, 4), 0.9, suits=lambda _, drawn: "bidirectional_kv_xfer" in drawn
        ),
        **dict.fromkeys(["decoder_kv_blocks_ttl", "kv_lease_duration", "push_registration_timeout"], TIMEOUT),
        **dict.fromkeys(["backends", "num_threads", "ucx_backend_params"], HARDWARE),
    }

    def suits_mamba(self, config: Config) -> bool:
        return True

    def lease_in_words(self, settings: Settings) -> str:
        return (
            ""
            if "kv_lease_duration" in settings.get("kv_connector_extra_config", {})
            else f"the {LEASE_S} s lease"
        )

    def survives_lost_connections(self, release: int) -> bool:
        return release >= 35

    def proxies(self, settings: Settings) -> RealProxies:
        return {"example": Proxy(cancels=False), "llm-d": Proxy(), "smg": Proxy(), "vllm-router": Proxy()}

    def with_unlike_ends(self, config: Config, rng: Random) -> Config:
        drawn = rng.choice(["larger", "larger", "permuted", "larger permuted", "staged", "staged"])
        if "larger" in drawn:
            config = with_args(config, "decode", block_size=config.engine.block_size * rng.choice([2, 3, 4]))
        if "permuted" in drawn and _can_permute(config):
            config = _with_setting(with_args(config, "decode", **{LAYOUT: "LBNHC"}), "decode", _PERMUTE, True)
        for role in rng.sample(list(config.rank_counts), rng.choice([1, 2, 2])) if drawn == "staged" else ():
            config = _with_setting(config, role, "kv_buffer_device", "cpu")
        return config

    def limits(self, settings: Settings) -> Iterator[Limit]:
        yield Limit(
            "vllm.args: vLLM's NIXL refuses a peer whose `dtype` or `kv_cache_dtype` differs",
            lambda config: _differ(config, "dtype") or _differ(config, "kv_cache_dtype"),
        )
        yield Limit(
            "vllm.args: vLLM's NIXL needs decode's `block_size` to be a multiple of prefill's",
            lambda config: _block_ratio(config) % 1,
            {"layout": _in_one_block_size},
        )
        yield Limit(
            "vllm.args: vLLM's NIXL takes no `kv_buffer_device: cpu` between unequal block sizes",
            lambda config: (
                _block_ratio(config) != 1 and _setting(config, "decode", "kv_buffer_device") == "cpu"
            ),
        )
        yield Limit(
            f"vllm.args: vLLM's NIXL goes between two layouts only from LBHNC to LBNHC, with `{_PERMUTE}`",
            _cannot_bridge_layouts,
            {"layout": lambda config: without_args(config, LAYOUT)},
        )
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
            f"ranks: before 0.36, NIXL needs Mamba layers to go from more than {KV_HEADS} ranks to fewer",
            lambda config: _merges_replicas(config, config.ranks.prefill, config.ranks.decode),
            {"layout": partial(_with_ranks, prefill=KV_HEADS)},
        )

    def reads_back(self, settings: Settings) -> bool:
        return bool(settings.get("kv_connector_extra_config", {}).get("bidirectional_kv_xfer"))

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """Decode keeps a turn's blocks for one `transfer.lease_s`, and not for eight minutes."""
        if self.reads_back(settings):
            extra_config(settings).setdefault("decoder_kv_blocks_ttl", LEASE_S)

    def set_up_live(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        use_loopback(reserve_port())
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
    options: ClassVar[Options] = {**Nixl.options, "bidirectional_kv_xfer": "vLLM refuses it with a push"}

    def with_unlike_ends(self, config: Config, rng: Random) -> Config:
        return config

    def fits(self, settings: Settings) -> bool:
        mode = settings.get("kv_connector_extra_config", {}).get("transfer_mode")
        return bool(settings["kv_connector"] != "NixlConnector" or mode == "push")

    def survives_lost_connections(self, release: int) -> bool:
        return False

    def limits(self, settings: Settings) -> Iterator[Limit]:
        yield from super().limits(settings)
        yield Limit(
            "vllm.args: for a push, vLLM's NIXL needs the same `block_size` and layout at both ends",
            lambda config: _differ(config, "block_size") or _differ(config, LAYOUT),
        )
        yield Limit(  # here it is the prefill worker that makes the handshake
            f"ranks: before 0.36, NIXL needs Mamba layers to push to more than {KV_HEADS} ranks from fewer",
            lambda config: _merges_replicas(config, config.ranks.decode, config.ranks.prefill),
            {"layout": partial(_with_ranks, decode=KV_HEADS)},
        )

    def proxies(self, settings: Settings) -> RealProxies:
        """A hang-up cancels the example's response, and so the prefill task that the response awaits."""
        return {"example": Proxy(dispatch="together", ids="own")}

    def known_ahead(self, connector: Any, name: str) -> dict[str, Any]:
        """The example proxy has these on its command line."""
        scheduler = connector.connector_scheduler
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_engine_id": scheduler.engine_id,
            "remote_host": scheduler.side_channel_host,
            "remote_port": scheduler.side_channel_port,
            "remote_request_id": name,
            "tp_size": scheduler.vllm_config.parallel_config.tensor_parallel_size,
            "dcp_size": scheduler.vllm_config.parallel_config.decode_context_parallel_size,
            "pp_size": scheduler.vllm_config.parallel_config.pipeline_parallel_size,
        }

    def prefill_params(self, name: str, settings: Settings) -> dict[str, Any]:
        """From 0.36 the two sides are paired by `transfer_id`. Earlier releases ignore it."""
        return super().prefill_params(name, settings) | {"transfer_id": f"xfer-{name}"}

    def decode_params(self, name: str, returned: dict[str, Any] | None, settings: Settings) -> dict[str, Any]:
        return (returned or {}) | {"transfer_id": f"xfer-{name}"}

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """The watchdog's default is eight minutes, and a wait of two lease times counts as a hang."""
        extra_config(settings).setdefault("push_registration_timeout", 1.5 * LEASE_S)


def use_loopback(side_channel_port: int) -> None:
    """For the real library, in this process."""
    os.environ.update(VLLM_NIXL_SIDE_CHANNEL_HOST=HOST, VLLM_NIXL_SIDE_CHANNEL_PORT=str(side_channel_port))
    os.environ.setdefault("UCX_TLS", "tcp,self,sm")
    os.environ.setdefault("UCX_NET_DEVICES", "lo")


def _has_plain_kv(config: Config) -> bool:
    """What is right for a ring, a state or the experts' rows that are read back has not been settled."""
    return not config.capture_experts and {group.kind for group in groups_of(config)} <= {"full", "window"}


def _with_ranks(config: Config, **counts: int) -> Config:
    return replace(config, ranks=replace(config.ranks, **counts))


def _splits_a_ring(config: Config) -> bool:
    """vLLM refuses it at each handshake, so every load would fail."""
    unlike = (config.ranks.prefill < KV_HEADS) != (config.ranks.decode < KV_HEADS)
    return unlike and not config.workers.colocated and has_kind(config, "ring")


def _merges_replicas(config: Config, remote: int, local: int) -> bool:
    merges = not config.workers.colocated and remote > max(KV_HEADS, local)
    return merges and not has_kind(config, "recurrent") and installed_release() < 36


def _setting(config: Config, role: Role, key: str) -> Any:
    settings = options_of(config).kv_transfer_config.get(role, {})
    inner = settings.get("kv_connector_extra_config", {}).get("connectors", ())
    return next((each[key] for each in (settings, *inner) if key in each), None)


def _with_setting(config: Config, role: Role, key: str, value: object) -> Config:
    given = options_of(config).kv_transfer_config
    return with_options(config, kv_transfer_config=given | {role: given[role] | {key: value}})


def _by_role(config: Config, name: str) -> list[str]:
    usual = {"block_size": config.engine.block_size, LAYOUT: "LBHNC"}.get(name, "auto")
    means = _OTHER_NAMES | ({"auto": own_dtype(config)} if name == "dtype" else {})
    values = [args_of(config, role).get(name, usual) for role in config.rank_counts]
    return [means.get(each, each) for each in map(str, values)]


def _differ(config: Config, name: str) -> bool:
    return len(set(_by_role(config, name))) > 1


def _block_ratio(config: Config) -> float:
    sizes = [config_of(config, role).engine.block_size for role in config.rank_counts]
    return 1 if options_of(config).kernel_block_size else sizes[-1] / sizes[0]


def _in_one_block_size(config: Config) -> Config:
    return without_args(config, "block_size")


def _cannot_bridge_layouts(config: Config) -> bool:
    """A layout makes no difference to MLA's one head."""
    if not _differ(config, LAYOUT) or describe(config).layout.latent:
        return False
    layouts = _by_role(config, LAYOUT)
    permutes = _setting(config, "decode", _PERMUTE)
    return not (permutes and _can_permute(config) and layouts == ["LBHNC", "LBNHC"])


def _can_permute(config: Config) -> bool:
    return [group.kind for group in groups_of(config)] == ["full"]
