"""What a connector needs around it: its library, its proxy, its limits, and how a hunt draws it."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar, Protocol

from cluster.protocol.config import Config
from cluster.protocol.layout import Layout
from cluster.standins.world import Process
from cluster.subjects.limits import Limit

Settings = dict[str, Any]
"""A `kv_transfer_config`, or one of the connectors inside a `MultiConnector`'s."""

V1 = "vllm.distributed.kv_transfer.kv_connector.v1"
TIER_BLOCKS = (4, 8, 16, 64, 64, 256)  # the sizes of store that a hunt draws


@dataclass
class SimulatedWorker:
    """What a harness may add to a worker in the simulator. An exported test repeats it."""

    name: str
    number: int  # among the run's workers
    block_size: int
    env: dict[str, str] = field(default_factory=dict)
    steps: list[Callable[[Process], None]] = field(default_factory=list)  # functions, or partials of literals


class Sabotage(Protocol):
    """On Ray, says whether a transfer must fail. Any thread may ask."""

    def strikes(self, request_id: str) -> bool: ...

    def strikes_addresses(self, addresses: Sequence[int]) -> bool: ...


class Harness:
    """The defaults suit a store, and any connector that follows NIXL's proxy protocol."""

    serves: ClassVar[tuple[str, ...]] = ()  # names of connector classes, and so their subclasses too
    hands_off = False  # whether it is known to carry KV from a prefill worker to a decode worker
    releases_unread = True  # whether a decode worker that will not take a hand-off says so
    copies_in_a_thread = True  # of its own, so that its stores are told from those of another connector
    stores_whole_blocks = False  # others may keep a block that is partly filled, and know how far
    pending_tables: ClassVar[tuple[str, ...]] = ()  # its attributes for ended requests that it has work for
    runs_with_ranks = False

    def fits(self, settings: Settings) -> bool:
        """For a name that stands for several classes."""
        return True

    def why_unavailable(self, release: int) -> str:
        """Empty if it can run beside this vLLM. It imports neither."""
        return ""

    def limits(self, settings: Settings) -> Iterable[Limit]:
        return ()

    # In a hunt.

    share = 1  # of the draws among its like
    needed_options: ClassVar[tuple[str, ...]] = ()  # which the shrinker leaves in

    def draw(self, config: Config, rng: Random) -> dict[str, Any] | None:
        """Its `kv_connector_extra_config`, or None if it does not suit that scenario."""
        return {}

    def suits_mamba(self, config: Config) -> bool:
        return False

    # Its proxy.

    def renews_leases(self, settings: Settings) -> bool:
        """If not, a hand-off that waits long on its decode worker times out by design."""
        return True

    def prefill_params(self, name: str, settings: Settings) -> dict[str, Any]:
        """The `kv_transfer_params` of a prefill request. `name` is common to both sides of one hand-off."""
        return {"do_remote_decode": True, "do_remote_prefill": False}

    def decode_params(self, name: str, returned: dict[str, Any] | None, settings: Settings) -> dict[str, Any]:
        """Those of its decode request. It is asked on the prefill worker, whose `settings` these are."""
        return returned or {}

    # In the simulator.

    def simulate(self, settings: Settings, worker: SimulatedWorker) -> None:
        """Before the worker's engine is built. It may edit `settings`."""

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


def some_of(rng: Random, **options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if rng.random() < 0.35}


def give_file(process: Process, variable: str, text: str) -> None:
    """A step for a connector that reads its settings from the file that a variable names."""
    file = tempfile.NamedTemporaryFile("w", prefix="kvrig-", suffix=".json")  # noqa: SIM115 (closed at exit)
    process.at_exit[file] = file.close
    file.write(text)
    file.flush()
    process.own(os.environ, variable, file.name)
