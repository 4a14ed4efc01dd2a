"""Runs a failing scenario twice more: to learn where its violation begins, and to stop there."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cluster.driver.experiment import Experiment
from cluster.driver.session import Session
from cluster.protocol.errors import RunError
from cluster.protocol.results import NEVER_RETURNS, RunResult, Violation
from cluster.runtime.debugger.moments import Moments
from cluster.runtime.debugger.prompt import Prompt, engine_frame
from cluster.runtime.fatal import PROCESS_ENDED, patience_s
from cluster.runtime.isolation.child import Watcher
from cluster.runtime.isolation.once import in_child
from cluster.runtime.observer import Observer
from cluster.runtime.sim.runtime import Simulation
from cluster.standins.patching import after
from cluster.subjects.hosted.node import EngineNode


def stop_at_violation(experiment: Experiment, keep_files_in: Path) -> None:
    patience = patience_s(experiment.config, experiment.items)

    def locate(watcher: Watcher) -> tuple[Violation | None, int | None]:
        moments = Moments(lambda _: None)
        simulation = Simulation(experiment.config, experiment.layout, experiment.items)
        first = next(iter(simulation.run(Observer(pulse=watcher.pulse)).violations), None)
        return first, moments.of_violation.get(first.message) if first else None

    found = in_child(locate, patience)
    violation, moment = (found, None) if isinstance(found, Violation) else found
    if not violation:
        raise RunError("the run passed this time, so it depends on something outside the scenario")
    if violation.rule == PROCESS_ENDED:
        raise RunError("the process ended, and left no frame; put a breakpoint() before the line above")
    in_child(lambda _: _Replay(experiment, violation, moment).stop(patience), patience, keep_files_in)


class _Replay(Simulation):
    """It stops once: in the engine if it can, and otherwise when the run ends."""

    def __init__(self, experiment: Experiment, violation: Violation, moment: int | None) -> None:
        super().__init__(experiment.config, experiment.layout, experiment.items)
        self._violation, self._moment = violation, moment
        self._stopped = False

    def stop(self, patience: float) -> None:
        Moments(self._at_moment)
        if self._violation.check == "crash":
            after(EngineNode, "crash", lambda _, node, error, *how: self._crashed(error))
            after(self._network, "crash", lambda *_: self._crashed(sys.exception()))
        hangs = self._violation.rule == NEVER_RETURNS
        self.run(Observer(pulse=self._alarm(patience)) if hangs else None)

    def _at_moment(self, moment: int) -> None:
        if moment == self._moment and (frame := engine_frame(sys._getframe())):
            self._prompt("this call asks for the operation that fails the check").in_call(frame)

    def _crashed(self, error: BaseException | None) -> None:
        if error:  # a `kill` fault has none
            self._prompt("the exception was raised here").post_mortem(error)

    def _alarm(self, patience: float) -> Callable[[], None]:
        def ring(_: int, frame: Any) -> None:
            self._prompt("this call does not return").in_call(engine_frame(frame) or frame)

        def put_off() -> None:
            signal.setitimer(signal.ITIMER_REAL, 0 if self._stopped else patience)

        signal.signal(signal.SIGALRM, ring)
        return put_off

    def _run(self, session: Session) -> RunResult:
        result = super()._run(session)
        self._at_end()
        return result

    def _ended_by(self, violation: Violation) -> RunResult:
        if violation.check == "crash":
            self._crashed(sys.exception())
        self._at_end()
        return super()._ended_by(violation)

    def _at_end(self) -> None:
        if not self._stopped:
            nodes = {name: machine.worker.node for name, machine in self.machines.items()}
            why = f"no call of the engine's was under way. `nodes` has the engines of {', '.join(nodes)}"
            self._prompt(why).in_call(sys._getframe())

    def _prompt(self, why: str) -> Prompt:
        self._stopped = True
        return Prompt(why)
