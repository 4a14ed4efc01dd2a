"""What kvrig knows of a connector beyond the public `Harness`: its limits, and how a hunt draws it."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any, ClassVar, Protocol

from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.protocol.layout import Layout
from cluster.protocol.proxy import Proxy
from cluster.standins.world import Process
from cluster.subjects.limits import Limit
from cluster.subjects.proxies import RealProxies
from cluster.subjects.vllm.connectors.drawing import Options, draw_options
from cluster.subjects.vllm.harness import Harness, Settings
from cluster.subjects.vllm.parallelism import Place

V1 = "vllm.distributed.kv_transfer.kv_connector.v1"


class Sabotage(Protocol):
    """On Ray, says whether a transfer must fail. Any thread may ask."""

    def strikes(self, request_id: str) -> bool: ...

    def strikes_addresses(self, addresses: Sequence[int]) -> bool: ...


class ShippedHarness(Harness):
    """The defaults are those of a connector that kvrig does not know."""

    own: Harness | None = None  # the user's, whose `simulate` follows this one's
    releases_unread = True  # whether a decode worker that will not take a hand-off says so
    copies_in_a_thread = True  # of its own, so that its stores are told from those of another connector
    stores_whole_blocks = False  # others may keep a block that is partly filled, and know how far
    pending_tables: ClassVar[tuple[str, ...]] = ()  # its attributes for ended requests that it has work for

    def fits(self, settings: Settings) -> bool:
        """For a name that stands for several classes."""
        return True

    def why_unavailable(self, release: int) -> str:
        """Empty if it can run beside this vLLM. It imports neither."""
        return ""

    def why_unavailable_with(self, settings: Settings, release: int) -> str:
        return self.why_unavailable(release)

    def asks_for_cuda(self, settings: Settings) -> bool:
        """Whether an exported test must say that it has CUDA, even if torch copies nothing of the KV."""
        return False

    def limits(self, settings: Settings) -> Iterable[Limit]:
        return ()

    # In a hunt.

    share = 1  # of the draws among its like
    options: ClassVar[Options] = {}  # a test compares these with the keys that the connector's source reads

    def draw(self, config: Config, release: int, rng: Random) -> dict[str, Any]:
        """Its `kv_connector_extra_config`."""
        return draw_options(self.options, config, release, rng)

    def kv_roles(self, role: Role, extra: dict[str, Any]) -> tuple[str, ...]:
        """Those that it can have on such a worker, the usual one first."""
        roles = (kv_role(role), "kv_both")
        return roles if self.hands_off else roles[::-1]

    def suits_groups(self, config: Config, settings: Settings) -> bool:
        """Apart from Mamba layers. Every connector takes one `full` group."""
        return True

    layouts: ClassVar[tuple[str, ...]] = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")

    def with_unlike_ends(self, config: Config, rng: Random) -> Config:
        """With a difference between prefill's KV and decode's that it means to bridge."""
        return config

    def suits_mamba(self, config: Config) -> bool:
        return False

    def survives_stream_errors(self, settings: Settings, release: int) -> bool:
        """Right code may die of an error of the device, so a hunt draws one only if it means not to."""
        return False

    def survives_lost_connections(self, release: int) -> bool:
        """Whether it makes a new handshake once NIXL has lost its connection to a peer."""
        return False

    # Its proxy.

    def proxies(self, settings: Settings) -> RealProxies:
        """The real ones that speak its protocol."""
        return {"example": Proxy()}

    def take_place(self, settings: Settings, place: Place) -> None:
        """Before the worker's engine is built. It may note in `settings` what the proxy says of ranks."""

    def known_ahead(self, connector: Any, name: str) -> dict[str, Any] | None:
        """What a proxy makes up in place of the prefill worker's answer, if it does not read that."""
        return None

    def reads_back(self, settings: Settings) -> bool:
        """Whether decode keeps a request's KV, for the prefill worker to read in the next turn."""
        return False

    def renews_leases(self, settings: Settings) -> bool:
        """If not, a hand-off that waits long on its decode worker times out by design."""
        return True

    def lease_in_words(self, settings: Settings) -> str:
        """What one `transfer.lease_s` is to it, if anything."""
        return ""

    # On Ray.

    packages: ClassVar[dict[str, str]] = {}  # that it needs, by the module that each gives
    needs_gpu = False
    can_fail = False  # whether `set_up_live` makes it heed the `Sabotage`

    @contextmanager
    def server(self, users: list[Settings], layout: Layout) -> Iterator[None]:
        """In the driver. It may tell its users where the server is."""
        yield

    def set_up_live(self, settings: Settings, config: Config, sabotage: Sabotage) -> None:
        """In a worker, before its engine is built."""

    def engine_built(self) -> None:
        pass


def extra_config(settings: Settings) -> dict[str, Any]:
    extra: dict[str, Any] = settings.setdefault("kv_connector_extra_config", {})
    return extra


def kv_role(role: Role) -> str:
    return {"prefill": "kv_producer", "decode": "kv_consumer", "colocated": "kv_both"}[role]


def give_file(process: Process, variable: str, text: str) -> None:
    """A step for a connector that reads its settings from the file that a variable names."""
    file = tempfile.NamedTemporaryFile("w", prefix="kvrig-", suffix=".json")  # noqa: SIM115 (closed at exit)
    process.at_exit[file] = file.close
    file.write(text)
    file.flush()
    process.own(os.environ, variable, file.name)
