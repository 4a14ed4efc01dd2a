"""One simulated worker: its mailbox, and the lanes and memory of each of its ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cluster.protocol.commands import Copy, Forward, Hold, Send, SetTimer, Zero
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError, RunError, cause_in_words, crash_in_words
from cluster.protocol.events import ComputeDone, Event, TimerFired
from cluster.protocol.ids import DRIVER, Address, Memory, Role
from cluster.protocol.layout import Layout
from cluster.protocol.ranks import OnRanks
from cluster.protocol.subject import Listener, OwnsMemory
from cluster.runtime.sim.device import TagDevice, poisoned
from cluster.runtime.sim.lanes import SimLanes
from cluster.runtime.sim.network import Network
from cluster.runtime.sim.ranks import BusiestRank, SimRanks, ranks_run_apart
from cluster.worker.monitor import Tap
from cluster.worker.rank_executor import RankExecutor
from cluster.worker.ranked import RankedWorker
from cluster.worker.worker import Worker

_DRAFTER_SHARE = 0.25  # of a step's time, for each pass of a real engine's drafter


class Machine:
    def __init__(
        self,
        config: Config,
        layout: Layout,
        me: Address,
        role: Role,
        network: Network,
        record: Listener,
        tap: Tap | None = None,
    ) -> None:
        self.me, self._role = me, role
        self._network, self._clock, self._cost, self._record = network, network.clock, network.cost, record
        apart, ranks = ranks_run_apart(config), config.ranks.of(role)
        devices = [TagDevice(layout) for _ in range(ranks if apart else 1)]
        self.worker = (RankedWorker if apart else Worker)(config, layout, me, role, devices[0], tap)
        network.receivers[me] = self.receive
        for rank, device in enumerate(devices):
            network.memories |= {
                Memory(me, "pool", rank): device.pages,
                Memory(me, "host", rank): poisoned(layout),
            }
        self._turn_ns = round(config.cost.turn_ms * 1e6)
        self._step_ns = 0  # of the latest
        self._mailbox: list[Event] = []
        self.owner = self.worker.node if isinstance(self.worker.node, OwnsMemory) else None
        self._holders = min(ranks, layout.slices)  # ranks that share a block's bytes
        # Data-parallel ranks hold no copies of one another's KV, so each link moves only its own part.
        link_share = self._holders / ranks if config.parallelism(role).data_parallel_attention else 1
        new_lanes = partial(SimLanes, network, link_share=link_share)
        self._lanes = new_lanes(partial(self._compute, self.worker.compute), self.owner)
        others = [RankExecutor(layout, devices[n], config.checks, n, ranks) for n in range(1, len(devices))]
        lanes = [self._lanes, *[new_lanes(partial(self._compute, each.compute)) for each in others]]
        self._ranks = SimRanks(lanes, layout, self._duration_ns, self.receive)
        self._busiest = BusiestRank(config, layout, me) if config.has_ranks and not self.owner else None
        if self.owner:
            self.owner.start(self._clock.now_ns, network.shared)

    def kill(self) -> None:
        self._network.crash(self.me, "killed")
        if self.owner:
            self.owner.kill()

    def receive(self, *events: Event) -> None:
        if not self._turn_ns:
            self._turn(events)
            return
        if not self._mailbox:
            self._clock.at(self._clock.now_ns + self._turn_ns, self._empty_mailbox)
        self._mailbox += events

    def _empty_mailbox(self) -> None:
        events, self._mailbox = self._mailbox, []
        self._turn(events)

    def _turn(self, events: Sequence[Event]) -> None:
        if self.me not in self._network.receivers:
            return
        commands = self._guard(self.worker.handle, self._clock.now_ns, *events) or []
        self._record(self._clock.now_ns, self.me, events, commands)
        for command in commands:
            match command:
                case Send(to, message):
                    self._network.send(self.me, to, message)
                case Forward() | Zero():
                    self._lanes.compute(command, self._duration_ns(command), self.receive)
                case Copy():
                    share = self._busiest.share(command) if self._busiest else 1
                    self._lanes.copy(command, share, self.receive, command.rank_on(self.me))
                case SetTimer(delay_ns, token):
                    self._clock.at(self._clock.now_ns + delay_ns, self.receive, TimerFired(token))
                case Hold(lane, duration_ns, rank):
                    self._lanes.occupy(lane, duration_ns, rank if self.owner else None)
                case OnRanks():
                    self._ranks.run(command)

    def _duration_ns(self, op: Zero | Forward) -> int:
        if isinstance(op, Forward):
            self._step_ns = self._cost.forward_ns(op.chunks, self._role)
            return self._step_ns
        if op.drafting:
            return round(self._step_ns * _DRAFTER_SHARE)
        return self._cost.zero_ns(len(op.blocks)) // self._holders

    def _compute(self, compute: Callable[..., ComputeDone], op: Zero | Forward) -> ComputeDone | None:
        return self._guard(compute, op) if self.me in self._network.receivers else None

    def _guard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """An exception is the worker's death."""
        try:
            return function(*arguments)
        except (InputError, RunError):
            raise
        except (Exception, SystemExit) as error:
            if self.owner and isinstance(error, Exception):  # it reports its engine's death itself
                raise RunError(f"kvrig failed around the engine: {cause_in_words(error)}") from error
            self._network.send(self.me, DRIVER, self.worker.last_report())
            self._network.crash(self.me, crash_in_words(error))
            return None
