"""A server's life: listen, start the cluster, serve until a signal or a violation, drain and check."""

import ipaddress
from collections.abc import Callable

from cluster.driver.experiment import Experiment
from cluster.driver.session import Session
from cluster.interrupts import Interrupts
from cluster.protocol.commands import Deliver
from cluster.protocol.results import RunResult
from cluster.runtime.live.runtime import drive
from cluster.runtime.live.session_loop import SessionLoop
from cluster.serve.app import Routes
from cluster.serve.gateway import Gateway
from cluster.serve.http_thread import HttpThread
from cluster.serve.metrics import Metrics
from cluster.serve.output_checker import OutputChecker
from cluster.serve.spool import Spool

_PROGRESS_S = 2


class Server:
    """It answers from its creation until `close`, with status 503 whenever the cluster cannot serve."""

    def __init__(
        self,
        experiment: Experiment,
        host: str,
        port: int,
        api_key: str | None,
        max_requests: int,
        say: Callable[[str], None],
    ) -> None:
        self._experiment = experiment
        self._say = say
        self._interrupts = Interrupts()
        self._session = Session(experiment.config, experiment.layout, None)
        self._session_loop = SessionLoop(self._session, on_turn=self._turn, on_ready=self._ready)
        self._metrics = Metrics(experiment.config, self._session)
        self._gateway = Gateway(
            experiment,
            self._session_loop.mailbox.post,
            max_requests,
            lambda: self._session_loop.clock.now_ns(),
        )
        routes = Routes(experiment, self._gateway, self._metrics.registry, api_key)
        self._http_thread = HttpThread(routes.app(), host, port)
        self._spool = Spool(experiment.items)
        self._checker = None
        if experiment.config.checks:
            self._checker = checker = OutputChecker(experiment, self._spool, self._session_loop.mailbox.post)
            self._metrics.unchecked.set_function(lambda: checker.backlog)
        if api_key is None and not ipaddress.ip_address(self._http_thread.host).is_loopback:
            say(f"warning: with no --api-key, anyone who can reach {self._http_thread.url} can use it")

    def run(self, address: str | None) -> RunResult:
        self._say("Starting the workers")
        with self._interrupts as interrupts:
            result = drive(self._experiment, self._session_loop, address, interrupts)
            interrupts.divert_next(None)
            if not result.violations:
                cause = f"the server has stopped: {result.stopped or 'it was shut down'}"
                self._http_thread.call(self._gateway.halt, "shutting_down", cause)
            if self._checker and result.stopped != "interrupted" and not self._session.stopped:
                self._finish_checking(self._checker, result)
            if self._checker:  # however the run ended, what was found stands
                told = {found.message for found in result.violations}
                result.violations += [each for each in self._checker.violations if each.message not in told]
            self._spool.restore(result.records)
        if not result.records:
            result.notices.append("no request was served, so there was nothing to check")
        return result

    def close(self) -> None:
        self._http_thread.close()
        if self._checker:
            self._checker.close()
        self._spool.close()

    def _finish_checking(self, checker: OutputChecker, result: RunResult) -> None:
        try:
            with self._interrupts.allowed():
                while not checker.wait(_PROGRESS_S):
                    self._say(f"Checked {checker.checked:,} of {len(self._spool):,} outputs")
        except KeyboardInterrupt:
            result.stopped = "interrupted"
            result.notices.append(f"{checker.backlog:,} outputs were not checked")
        if checker.failure:
            result.stopped = f"the reference pass failed: {checker.failure}"
        if not checker.backlog:
            result.wrong = {
                v.request for v in checker.violations if v.check == "output" and v.request is not None
            }

    def _ready(self) -> None:
        self._http_thread.call(self._gateway.open)
        self._interrupts.divert_next(self._drain)
        config = self._experiment.config
        faults = f", with faults: {'; '.join(map(str, config.faults))}" if config.faults else ""
        self._say(f"Serving {config.model} at {self._http_thread.url}/v1{faults}")
        self._say("Ctrl-C drains the requests and writes the run folder. Another stops at once.")

    def _drain(self) -> None:
        self._http_thread.call(self._gateway.drain)
        self._http_thread.call(self._say, "Draining, then checking")  # a signal handler must not print

    def _turn(self, deliveries: list[Deliver]) -> None:
        self._metrics.update(deliveries)
        if ended := [delivery.request for delivery in deliveries if delivery.status]:
            for request in ended:
                self._spool.add(self._session.records[request])
            if self._checker:
                self._checker.wake()
        if self._session.stopped:  # from here on, no output can be trusted
            violations = self._session.violations
            message = f"kvrig stopped on a `{violations[0].check}` violation: {violations[0].message}"
            self._http_thread.call(self._gateway.halt, "violation", message)
        elif deliveries:
            self._http_thread.call(self._gateway.deliver, deliveries)
