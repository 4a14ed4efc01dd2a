"""What kvrig needs of the engine under test, whether kvrig's own or another project's."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from random import Random
from typing import Any, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from cluster.protocol.commands import Command, Copy
from cluster.protocol.config import Config, Engine
from cluster.protocol.device import Device
from cluster.protocol.events import Event
from cluster.protocol.faults import Target
from cluster.protocol.ids import Address, Role
from cluster.protocol.layout import GroupKind, Layout
from cluster.protocol.results import RunResult, Violation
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


class OwnsDevice(WorkerNode):
    """A node whose KV is in its engine's own tensors, on any runtime."""

    device: Device

    def discards(self, op: int, block: int | None) -> bool:
        """Whether the engine knew that this step would read a failed load there, and drops its result."""
        return False


class OwnsMemory(OwnsDevice):
    """In the simulator, which says by these methods when bytes move."""

    def start(self, now_ns: int, shared: dict[type, Any]) -> None:
        """Before its first turn. `shared` is common to the nodes of one run."""
        raise NotImplementedError

    def move(self, copy: Copy, first: int, stop: int) -> None:
        """Copy these pages of one of its copies now."""
        raise NotImplementedError

    def last_checks(self, at_rest: bool) -> list[Violation]:
        """Once the run has ended: what only the whole of it shows."""
        return []

    def kill(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """The run is over."""
        raise NotImplementedError


Listener = Callable[[int, Address, Sequence[Event], list[Command]], None]
"""Is told of each turn in the simulator: its time, whose it was, and what went in and came out."""

Replay = Callable[[Listener], RunResult]
"""Runs one scenario in the simulator."""


class ExportedTest(NamedTuple):
    source: str  # of a pytest file
    needs: list[str]  # the set-up in the engine's own terms, a line of Markdown each
    places: list[tuple[int, str]]  # when, in ns, and what happened to a block where in the engine's source
    fails_with: str = "AssertionError"  # any other failure is the test's own


class ShortTest(NamedTuple):
    """Of an engine's scheduler alone. Nobody has run it yet."""

    source: str
    fails_with: str
    on_scenario: Callable[[Config], str | None]  # the test of the same rule, on another scenario


class Contract(Struct, frozen=True, kw_only=True):
    """What an engine promises and shows, and so how it is judged. The defaults are the built-in engine's."""

    shows_caches: bool = True  # each block that enters a cache is seen, whichever code puts it there
    shows_leases: bool = True  # its leases and heartbeats are kvrig's messages, on timers of their own
    ranks_share_operations: bool = True  # kvrig spreads each over the ranks; otherwise each rank copies alone
    names_ranks: bool = False  # where each copies alone: whether a fault can still strike one of them
    runs_the_model: bool = True  # the config's, and gives logprobs; otherwise a model that only writes tags
    uses_kvrigs_transports: bool = True  # on Ray; otherwise it has its own pool and transfers, on loopback
    always_pushes: bool = False  # each request goes to a prefill and a decode worker at once, as in push mode
    hands_off_prompts: bool = True  # so a decode worker has no reason to compute one
    recomputes_failed_loads: bool = False  # so no request fails with its load
    draws_tokens: bool = False  # without the model, its tokens still depend on a sampling seed
    fans_out: bool = False  # the choices of a call share each leg; otherwise each goes alone
    cancels_prefill: bool = True  # otherwise any number of prompts may be computed after their requests end
    unzeroed: tuple[GroupKind, ...] = ()  # the groups in which it promises no zeros under the mask
    longest_wait_leases: int = 2  # how long its timeouts, one after another, can keep a request waiting
    most_recomputes: int | None = None  # of a token before any request gets one, if it has a small bound


class SearchSpace:
    """How a hunt draws and shrinks scenarios for an engine."""

    folders: tuple[str, ...] = ()  # in its package: those whose lines and branches guide the search
    shrink_trials = 2000  # the most scenarios to run for one finding's repro
    busy_opening = 30  # most of a hunt's first so many are busy: any that touches a shallow bug shows it

    def unfit_inputs(self, config: Config) -> set[str]:
        """Those of the subject's `request_keys` that this scenario cannot have."""
        return set()

    def nearest_supported(self, config: Config, rng: Random) -> Config:
        """The nearest set-up to a scenario's that it can run, with its own options drawn."""
        return config

    def suit_workload(self, config: Config, rng: Random) -> Config:
        """A scenario whose requests were just drawn, with more or fewer of them as this engine needs."""
        return config

    def draw_clients(self, config: Config, rng: Random) -> Config:
        """A whole scenario, with whatever only this engine's clients and proxies do."""
        return config

    def survives(self, config: Config) -> Collection[Target]:
        """Those of `FATAL_CALLS` whose faults this set-up means to get over."""
        return ()

    def with_small_stores(self, config: Config, blocks: int) -> Config:
        """Each of its stores holds about so many blocks at most, so that a few prompts fill it."""
        return replace(config, offload=replace(config.offload, blocks=min(blocks, config.offload.blocks)))

    def simpler(self, config: Config) -> Iterator[Config]:
        """For the shrinker: the config with one of its own options made plainer."""
        yield from ()


class Setting(NamedTuple):
    name: str  # the engine's own
    value: Any
    role: str = "all"


class Defaults:
    """Another project's engine as its users run it, and how a scenario differs from that."""

    step_tokens: str  # its name for `engine.max_batched_tokens`
    running: str  # and for `engine.max_seqs`

    def block_sizes(self) -> tuple[int, ...]:
        """Its default, and then a smaller or larger one that its attention backends take."""
        raise NotImplementedError

    def with_block_size(self, config: Config, size: int) -> Config:
        """With those of its own options that depend on the block size."""
        return replace(config, engine=replace(config.engine, block_size=size))

    def least_pool(self, config: Config) -> int:
        """The fewest blocks with which it would start outside kvrig, for the longest request."""
        return 0

    def clock_speed(self, config: Config) -> float:
        """How much faster its clock runs than the time that a config's keys are in."""
        raise NotImplementedError

    def timeouts(self, config: Config) -> dict[float, str]:
        """Those that a fault may have to outlast: each in words, by its seconds on that clock."""
        raise NotImplementedError

    def differences(self, config: Config) -> Iterator[Setting | str]:
        """From its defaults. Those that are no single setting are in words."""
        raise NotImplementedError

    def nearer(self, config: Config) -> Iterator[Config]:
        """Takes away each of those that `SearchSpace.simpler` does not."""
        raise NotImplementedError


class Exporter:
    """Writes a finding as a test that needs only the engine."""

    def export(self, config: Config, violation: Violation, replay: Replay) -> ExportedTest:
        raise NotImplementedError

    def short_test(self, config: Config, replay_of: Callable[[Config], Replay]) -> ShortTest | None:
        """If the scheduler alone may be at fault."""
        return None

    def passed_on(self, section: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The mappings of free settings in the data of its config section, which a test would show."""
        raise NotImplementedError


class Subject:
    """An engine that kvrig can test."""

    package = "cluster"  # the engine's import name
    security_contact = ""  # where its project takes reports of vulnerabilities in private
    options: type[Section] | None = None  # of the config section that has the subject's name
    runtimes: tuple[str, ...] = ("ray", "sim")
    runs_on_standins = False  # its threads, clocks, sockets and libraries are simulated
    tenant_keys: tuple[str, ...] = ()  # the fields of `Tenant` that it honours
    proxy_keys: tuple[str, ...] = ("retry",)  # and those of `Proxy`
    request_keys: tuple[str, ...] = ()  # and those among `INPUT_KEYS`
    space = SearchSpace()
    defaults: Defaults | None = None
    exporter: Exporter | None = None
    lazy_imports: tuple[str, ...] = ()  # modules that only some scenarios need; a hunt imports them once

    def contract(self, config: Config) -> Contract:
        raise NotImplementedError

    def version(self, config: Config) -> str:
        """Of the engine that runs."""
        return metadata.version("kvrig")

    def settled(self, config: Config) -> Config:
        """The config with whatever its own section says about the other sections."""
        return config

    def as_seen_by(self, role: Role, config: Config, layout: Layout) -> tuple[Config, Layout]:
        """In a worker. Its engine may have settings and KV cache groups of its own."""
        return config, layout

    def has_own_layers(self, config: Config) -> bool:
        """Whether it keeps KV as it would for the config's model, and not just in the same groups."""
        return False

    def max_context(self, config: Config, layout: Layout) -> int:
        return layout.max_context

    def lacks(self, config: Config) -> set[str]:
        """Which of "ranks" and "recurrent" it cannot run. A run refuses those, and a hunt leaves them out."""
        return set()

    def check(self, config: Config, layout: Layout) -> None:
        """Raises `InputError` for what it cannot run."""

    def sizing(self, config: Config) -> Engine:
        """The settings under which `capacity` tells how many blocks it needs."""
        return config.engine

    def notices(self, config: Config) -> list[str]:
        """What the user should know of how it takes a config that passed `check`."""
        return []

    def named_connectors(self, config: Config) -> list[str]:
        """Those that the user chose, as in the counters `loads.<name>`, `stores.<name>` and `hits.<name>`.
        A run in which one of them loads no KV has not tested it."""
        return []

    def connectors(self, config: Config) -> list[str]:
        """All that it runs with, whoever chose them, as a finding's id names them."""
        return []

    def servers(self, config: Config, layout: Layout) -> AbstractContextManager[Config]:
        """For a live run: keeps up what its workers need, and gives the config that says where that is."""
        return nullcontext(config)

    def build(self, config: Config, layout: Layout, me: Address, role: Role) -> WorkerNode:
        raise NotImplementedError

    def narrate(self, node: Any) -> None:
        """Called in a hunt. From now on the node may also say `Freed` and `Evicted`, which cost time."""

    def telling_frees(self) -> AbstractContextManager[None]:
        """For a finding's last story: the nodes that start meanwhile say `Freed`, if `narrate` does not."""
        return nullcontext()

    def waits(self, node: Any) -> dict[int, str]:
        """For a hang: what each of a node's requests waits for, in words that complete "it waits for"."""
        return dict(node.waits())

    def held_blocks(self, node: Any) -> list[int]:
        """For a leak: the blocks of a node's pool that are not free."""
        return list(node.held_blocks())

    def note_on_proxy(self, config: Config) -> str:
        """For every violation of a run: which real proxies behave as its proxy does."""
        return ""

    def explain(self, violation: Violation, counters: Mapping[str, int]) -> str:
        return ""
