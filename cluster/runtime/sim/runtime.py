"""Runs a session and its workers in virtual time."""

import gc
import hashlib
from collections.abc import Sequence

import msgspec

from cluster.check.oracle import check_logprobs, check_record
from cluster.driver.replies import as_sent
from cluster.driver.session import PROBE_NOW, Session
from cluster.driver.sizing import with_pool, worker_config
from cluster.protocol.commands import Command, Copy, Forward, Restart, Send, SetTimer, Zero
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError, cause_in_words
from cluster.protocol.events import ComputeDone, CopyDone, Event, Start, TimerFired, WorkerReady
from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Message
from cluster.protocol.ranks import OnRanks, RankDone
from cluster.protocol.results import CutShort, RunResult, Violation
from cluster.protocol.subject import Listener
from cluster.protocol.workload import WorkItem
from cluster.runtime.fatal import crash_of_code_under_test
from cluster.runtime.observer import Observer
from cluster.runtime.sim.cost import CostModel
from cluster.runtime.sim.delays import Delays
from cluster.runtime.sim.machine import Machine
from cluster.runtime.sim.network import Network
from cluster.runtime.sim.spin import SpinCheck, Spinning
from cluster.subjects.registry import contract_for
from cluster.worker.monitor import Tap

RESTART_NS = 100_000_000
_EVENTS_PER_PROGRESS = 4096
_STALLED_NS = 10_000_000  # for that many events
# A run makes few cycles, and by default Python would walk every worker's state again and again to find them.
_ALLOCATIONS_PER_COLLECTION = 2_000_000


class Simulation:
    def __init__(
        self,
        config: Config,
        layout: Layout,
        items: Sequence[WorkItem],
        listener: Listener | None = None,
        tap: Tap | None = None,
        cost: CostModel | None = None,
    ) -> None:
        self.config, self.layout, self._tap = config, layout, tap
        delays = (
            Delays(config, len(items), lambda late: self.start().held_up(late))
            if config.cost.delays
            else None
        )
        self._network = Network(cost or CostModel(config, layout), delays)
        self._network.receivers[DRIVER] = self._drive
        self.clock = self._network.clock
        self._listener = listener
        self._log = hashlib.blake2b(digest_size=16)
        self._items = items
        self._roles = config.workers.roles()
        self._spin = SpinCheck(len(items) * config.workload.passes)
        self._observer = Observer()
        self._session: Session | None = None
        self.machines: dict[str, Machine] = {}

    def start(self) -> Session:
        """Builds the driver and the workers, the first time. `run` calls it."""
        if not self._session:
            self._observer.pulse()
            self._session = Session(with_pool(self.config, self.layout), self.layout, self._items)
            for name in self._roles:
                self.machines[name] = self._machine(Address(name))
        return self._session

    def run(self, observer: Observer | None = None) -> RunResult:
        self._observer = observer or self._observer
        try:
            return self._run(self.start())
        except Spinning as spinning:
            return self._ended_by(spinning.violation)
        except (Exception, SystemExit) as error:
            if crash := crash_of_code_under_test(self.config, error):
                return self._ended_by(crash)
            raise
        finally:
            for machine in self.machines.values():
                if machine.owner:
                    machine.owner.close()

    def _run(self, session: Session) -> RunResult:
        step = self.clock.step
        self._drive(Start())
        while not session.done:
            started_ns = self.clock.now_ns
            for _ in range(_EVENTS_PER_PROGRESS):
                if session.done:
                    break
                step()
            if not session.done and self.clock.now_ns - started_ns < _STALLED_NS:
                self._drive(PROBE_NOW)
            self._observer.progress(*session.progress())
        result = self.result()
        self._last_checks(result)
        goes_on = self.config.on_violation == "continue" and not result.stopped
        if self.config.checks and (goes_on or not result.violations):
            try:
                self._check_outputs(result, session.misread)
            except KeyboardInterrupt:  # what it has found so far stands
                result.stopped, result.wrong = "interrupted", None
        return result

    def _last_checks(self, result: RunResult) -> None:
        """After a hang too, since an error that nobody read is its likely cause."""
        if not self.config.checks or any(found.check != "progress" for found in result.violations):
            return
        for machine in self.machines.values():
            if machine.owner and machine.me in self._network.receivers:
                self._observer.pulse()
                result.violations += machine.owner.last_checks(at_rest=not result.violations)

    def _ended_by(self, violation: Violation) -> RunResult:
        result = self.result("violation")
        result.violations.append(violation)
        return result

    def _check_outputs(self, result: RunResult, misread: set[int]) -> None:
        result.wrong = set(misread)  # simulated tokens do not depend on the KV
        contract = contract_for(self.config)
        for record in result.records:
            self._observer.pulse()
            item = as_sent(self._items[record.index], record)
            violation = check_record(record, item, self.layout, contract.draws_tokens)
            if not violation and contract.runs_the_model:  # others are not asked for any
                violation = check_logprobs(record)
            if violation:
                result.violations.append(violation)
                self._observer.violations(result.violations)
                if violation.check == "output":
                    result.wrong.add(record.request)

    def result(self, stopped: str | None = None) -> RunResult:
        if not self._session:
            return RunResult.empty(stopped)
        result = self._session.result(stopped)
        for record in result.records:
            self._log.update(msgspec.msgpack.encode(record))
        result.digest = self._log.hexdigest()
        return result

    def _machine(self, me: Address) -> Machine:
        self._observer.pulse()
        role = self._roles[me.name]
        config = worker_config(self.config, self.layout, role)
        return Machine(config, self.layout, me, role, self._network, self._record, self._tap)

    def _record(self, now_ns: int, who: Address, events: Sequence[Event], commands: list[Command]) -> None:
        """The digest covers each turn's time, place and kinds, and the blocks that it zeroes or copies."""
        entry: list[object] = [now_ns, who.name, type(events[0]).__name__]
        for command in commands:
            entry.append(command if isinstance(command, (Zero, Copy)) else type(command).__name__)
            if isinstance(command, Forward):
                entry.append(len(command.chunks))
            elif isinstance(command, OnRanks):
                entry += [part.op for part in command.parts if isinstance(part.op, (Zero, Copy))]
        self._log.update(msgspec.msgpack.encode(entry))
        if self._listener:
            self._listener(now_ns, who, events, commands)
        self._observer.pulse()
        if isinstance(events[0], (ComputeDone, CopyDone, RankDone)):
            self._spin.worked(who)
        else:
            self._spin.idled(who, now_ns)

    def _drive(self, event: Event) -> None:
        now_ns = self.clock.now_ns
        session = self.start()
        commands = session.handle(now_ns, event)
        self._observer.pulse()
        self._observer.violations(session.violations)
        if self._listener:
            self._listener(now_ns, DRIVER, [event], commands)
        batches: dict[Address, list[Message]] = {}  # what one turn sends to a worker arrives together
        for command in commands:
            match command:
                case Send(to, message):
                    batches.setdefault(to, []).append(message)
                case SetTimer(delay_ns, token):
                    self.clock.at(now_ns + delay_ns, self._drive, TimerFired(token))
                case Restart(worker):
                    self.machines[worker.name].kill()
                    heard_ns = now_ns + round(self.config.cost.slowest_ms * 1e6)
                    self.clock.at(heard_ns + RESTART_NS, self._revive, worker)
        for to, messages in batches.items():
            self._network.send(DRIVER, to, *messages)

    def _revive(self, old: Address) -> None:
        new = Address(old.name, old.incarnation + 1)
        self.machines[new.name] = self._machine(new)
        self._drive(WorkerReady(new))


def simulate(
    config: Config,
    layout: Layout,
    items: Sequence[WorkItem],
    observer: Observer | None = None,
    cost: CostModel | None = None,
) -> RunResult:
    simulation = Simulation(config, layout, items, cost=cost)
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        return simulation.run(observer)
    except KeyboardInterrupt:
        return simulation.result("interrupted")
    except InputError:
        raise
    except Exception as error:
        raise CutShort(simulation.result(cause_in_words(error))) from error
    finally:
        gc.set_threshold(*thresholds)
