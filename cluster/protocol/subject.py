"""What kvrig needs of the engine under test, whether kvrig's own or another project's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from random import Random
from typing import Any, NamedTuple, Protocol

from cluster.protocol.commands import Command, Copy
from cluster.protocol.config import Config, Engine
from cluster.protocol.device import Device
from cluster.protocol.errors import InputError
from cluster.protocol.events import Event
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import Layout
from cluster.protocol.results import Violation
from cluster.protocol.workload import Section


class WorkerNode(Protocol):
    """One worker's engine."""

    def handle(self, now_ns: int, *events: Event) -> list[Command]:
        """Take in the events in order, and say what to do next."""

    def holdings(self) -> dict[str, int]:
        """Blocks, pins, leases and slots that are not back. At rest, all must be zero."""

    @property
    def blocks_in_use(self) -> int: ...

    @property
    def has_timers(self) -> bool:
        """Whether it waits for something that may yet time out."""

    @property
    def counters(self) -> dict[str, int]:
        """See `RunResult`. The worker empties this each time it reads it."""


class OwnsMemory(WorkerNode):
    """A node whose KV is in its engine's own tensors. By these methods the simulator says when bytes move."""

    device: Device

    def start(self, now_ns: int, shared: dict[type, Any]) -> None:
        """Before its first turn. `shared` is common to the nodes of one run."""
        raise NotImplementedError

    def move(self, copy: Copy, first: int, stop: int) -> None:
        """Copy these pages of one of its copies now."""
        raise NotImplementedError

    def discards(self, op: int, block: int | None) -> bool:
        """Whether the engine knew that this step would read a failed load there, and drops its result."""
        return False

    def kill(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """The run is over."""
        raise NotImplementedError


class ExportedTest(NamedTuple):
    source: str  # of a pytest file
    needs: list[str]  # the set-up in the engine's own terms, a line of Markdown each
    places: list[str]  # `file:line: what happened there`, in the engine's source
    fails_with: str = "AssertionError"  # any other failure is the test's own


def refuse_first(refusals: Mapping[str, object]) -> None:
    """Each message comes with whether it applies."""
    for message, applies in refusals.items():
        if applies:
            raise InputError(message)


class Subject:
    """An engine that kvrig can test. Most of these defaults are the built-in engine's."""

    package = "cluster"  # the engine's import name
    options: type[Section] | None = None  # of the config section that has the subject's name
    strict_options: tuple[str, ...] = ()  # of those, the ones that are refused under another subject
    unzeroed: tuple[str, ...] = ()  # group kinds that it leaves as they are, even when it `zeroes`
    runtimes: tuple[str, ...] = ("ray", "sim")
    shrink_trials = 2000  # the most scenarios to run for one finding's repro
    busy_opening = 30  # most of a hunt's first so many are busy: any that touches a shallow bug shows it
    scenarios_per_process: int | None = None  # past this many a hunt moves to a fresh one, to free memory
    transparent = False  # its leases, caches and offload tier are kvrig's, so checkers can follow them
    always_pushes = False  # each request goes to a prefill and a decode worker at once, as in push mode
    longest_wait_leases = 2  # how long its timeouts, one after another, can keep a request waiting

    def most_recomputes(self, config: Config) -> int | None:
        """How often it may compute a token again before any request gets one, if it has a small bound."""
        return None

    def lacks(self, config: Config) -> set[str]:
        """Which of "ranks" and "recurrent" it cannot run. A run refuses those, and a hunt leaves them out."""
        return {"ranks", "recurrent"}

    def settled(self, config: Config) -> Config:
        """The config with whatever its own section says about the other sections."""
        return config

    def servers(self, config: Config, layout: Layout) -> AbstractContextManager[Config]:
        """For a live run: keeps up what its workers need, and gives the config that says where that is."""
        return nullcontext(config)

    def version(self, config: Config) -> str:
        """Of the engine that runs."""
        return metadata.version("kvrig")

    def named_connectors(self, config: Config) -> list[str]:
        """Those that the user chose, as in the counters `loads.<name>`, `stores.<name>` and `hits.<name>`.
        A run in which one of them moves no KV has not tested it."""
        return []

    def notices(self, config: Config) -> list[str]:
        """What the user should know of how it takes a config that passed `check`."""
        return []

    def build(self, config: Config, layout: Layout, me: Address, role: Role) -> WorkerNode:
        raise NotImplementedError

    def narrate(self, node: Any) -> None:
        """Called in a hunt. From now on the node may also say `Freed` and `Evicted`, which cost time."""

    def check(self, config: Config, layout: Layout) -> None:
        """Raises `InputError` for what it cannot run."""

    def zeroes(self, config: Config, layout: Layout) -> bool:
        """Whether it promises zeros under the mask. If not, the `zeroing` check does not apply."""
        return True

    def sizing(self, config: Config) -> Engine:
        """The settings under which `capacity` tells how many blocks it needs."""
        return config.engine

    def narrow(self, config: Config, rng: Random) -> Config:
        """The nearest set-up to a scenario's that it can run, with its own options drawn."""
        return config

    def suit_workload(self, config: Config, rng: Random) -> Config:
        """A scenario whose requests were just drawn, with more or fewer of them as this subject needs."""
        return config

    def simpler(self, config: Config) -> Iterator[Config]:
        """For the shrinker: the config with one of its own options made plainer."""
        yield from ()

    def waits(self, node: Any) -> dict[int, str]:
        """For a hang: what each of a node's requests waits for, in words that complete "it waits for"."""
        return {}

    def held_blocks(self, node: Any) -> list[int]:
        """For a leak: the blocks of a node's pool that are not free."""
        return []

    def on_real_code(self, config: Config) -> Config | None:
        """The same scenario with no part of the engine modelled. None if it has no such form."""
        return config

    def least_pool(self, config: Config) -> int:
        """The fewest blocks with which the engine would start outside kvrig, for the longest request."""
        return 0

    def export(self, config: Config, violation: Violation, replay: Callable[[], object]) -> ExportedTest:
        """A test that shows the violation of a scenario on real code, and needs only the engine.
        `replay` runs the scenario in the simulator."""
        raise NotImplementedError

    def explain(self, violation: Violation, counters: Mapping[str, int]) -> str:
        return ""
