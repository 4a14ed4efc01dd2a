"""Runs cases against one router. They act one at a time, and each is judged while later ones act."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path

from cluster.driver.experiment import Experiment
from cluster.protocol.errors import RunError
from cluster.protocol.ids import Role
from cluster.protocol.results import CaseResult, CaseViolation, RunResult, WorkerInfo
from cluster.routers.cases import Case
from cluster.routers.checks import Judge, Problem
from cluster.routers.evidence import record, violation
from cluster.routers.history import Call, Lease
from cluster.routers.logs import last_lines, last_words
from cluster.routers.notes import Expire
from cluster.routers.process import RouterProcess
from cluster.routers.selection import HEALED, chosen_cases
from cluster.routers.servers.server import Fleet
from cluster.routers.stage import NotReached, Stage
from cluster.routers.workload import WorkloadCase


class Suite:
    def __init__(
        self, experiment: Experiment, fleet: Fleet, folder: Path, on_case: Callable[[RunResult], None]
    ) -> None:
        """`on_case` gets the result so far: at the start, and whenever a case has been judged."""
        assert experiment.config.router
        self._config, self._settings = experiment.config, experiment.config.router
        self._fleet, self._history, self._folder, self._on_case = fleet, fleet.history, folder, on_case
        self._stage = Stage(experiment, self._settings, fleet)
        ports: dict[Role, list[int]] = {"prefill": [], "decode": []}
        for tap in self._stage.taps.values():
            ports[tap.server.role].append(tap.port)
        self._router = RouterProcess(self._settings, ports, fleet.folder, folder / "logs" / "router.log")
        self._workload = WorkloadCase()
        self._cases: Mapping[str, Case] = chosen_cases(self._config, self._workload)
        self._result = RunResult(records=[], violations=[], faults=self._workload.fired, counters=Counter())
        self._judge = Judge(self._history, self._result.counters)
        self._judging: list[asyncio.Task[None]] = []
        self._timers: list[asyncio.Task[None]] = []

    async def run(self) -> RunResult:
        async with AsyncExitStack() as stack:
            self._history.on_lease = lambda lease: self._timers.append(asyncio.create_task(self._time(lease)))
            for tap in self._stage.taps.values():
                await tap.open()
                stack.push_async_callback(tap.close)
            stack.callback(self._close)
            await self._stage.shake_hands(self._fleet.servers.values())
            await self._start_router()
            self._publish()
            for name, case in self._cases.items():
                await self._run_case(name, case)
            await asyncio.gather(*self._judging)
        return self._result

    def _close(self) -> None:
        for task in *self._judging, *self._timers:
            task.cancel()
        self._stage.close()
        self._router.stop()

    async def _start_router(self) -> None:
        stage = self._stage
        self._router.stop()
        await self._router.start()
        stage.router_url, stage.calls = self._router.url, []
        probe, _ = await stage.recover(lambda: self._router.death)
        if error := probe.reply.answer.error:
            raise self._router.not_ready(f"serve a plain request (the last one got {error})")

    async def _run_case(self, name: str, case: Case) -> None:
        stage, began, not_reached = self._stage, time.monotonic(), None
        stage.calls = []
        try:
            await case(stage)
        except NotReached as cause:
            not_reached = str(cause)
        await stage.clear()
        found = await self._mend_servers(name)
        found += await self._check_router(name)
        calls = stage.calls
        await self._ask_for_references(calls)
        if name == HEALED:
            found += await self._check_rest()
        acted = CaseResult(name, None, calls=len(calls), seconds=round(time.monotonic() - began, 2))
        acted.not_run = not_reached
        self._judging.append(asyncio.create_task(self._conclude(acted, calls, found)))
        if any(each.rule in ("router-died", "never-recovers") for each in found) and name != HEALED:
            await asyncio.gather(*self._judging)  # it may yet release their leases
            await self._start_router()  # so that the other cases are judged on their own

    async def _mend_servers(self, name: str) -> list[CaseViolation]:
        found = []
        for server in self._fleet.servers.values():
            if server.name not in self._stage.killed and not server.is_up:
                problem = Problem("crash", "engine-died", "engine", f"The engine of {server.name} died.")
                found.append(
                    violation(name, problem, next(iter(self._stage.calls), None), last_lines(server.log))
                )
                for call in self._stage.calls:
                    call.may_fail = True
                await self._stage.kill(server.name)
        for worker in sorted(self._stage.killed):
            await self._stage.restart(worker)
        return found

    async def _check_router(self, name: str) -> list[CaseViolation]:
        """After a fault or an error, the router must come to serve plain requests again."""
        stage, router, own = self._stage, self._router, list(self._stage.calls)
        probe = None
        if stage.troubled or any(call.reply.answer.error for call in own):
            probe, avoided = await stage.recover(lambda: router.death)
            if avoided and not probe.reply.answer.error:
                self._result.warnings.append(f"{name}: the router has not used {min(avoided)} again")
        if router.death:
            for call in own:
                call.may_fail = True
            problem = Problem("crash", "router-died", "router", f"The router {router.death}.")
            return [violation(name, problem, own[-1] if own else None, last_lines(router.log))]
        if probe and probe.reply.answer.error:
            message = f"With every server healthy, the router still failed after {stage.patience_s:g} s."
            return [violation(name, Problem("progress", "never-recovers", "router", message), probe)]
        return []

    async def _ask_for_references(self, calls: list[Call]) -> None:
        server = self._fleet.reference
        for call in calls:
            if call.end == "replied" and not (call.may_fail and call.reply.answer.error):
                call.reference = await self._stage.ask_directly(server, call)
                if call.reference.status is None:
                    raise RunError(f"with no router, {server.name} gave no reply. {last_words(server.log)}")

    async def _time(self, lease: Lease) -> None:
        """A lease's time runs only once nothing more happens to its call, so no machine is too slow."""
        call, history = lease.holder.call, self._history

        def is_idle() -> bool:
            return lease.state == "held" and (not call or call.is_quiet)

        await history.until(lambda: lease.state != "held" or not call or call.end)
        while lease.state == "held":
            settled = await self._stage.until(lambda: lease.state != "held" or is_idle())
            if not (settled and await history.until(lambda: not is_idle(), self._config.transfer.lease_s)):
                lease.state = "expired" if lease.state == "held" else lease.state
                self._fleet.servers[lease.holder.worker].order(Expire(lease.name))
                history.changed()

    async def _check_rest(self) -> list[CaseViolation]:
        await self._history.until(lambda: not any(self._history.held_leases()))
        found, deadline = [], time.monotonic() + self._stage.patience_s
        for server in self._fleet.servers.values():
            while (held := await server.holdings(self._stage.patience_s)) and (held.blocks or held.requests):
                if time.monotonic() > deadline:
                    message = (
                        f"At rest, {server.name} holds {held.blocks} blocks and {held.requests} requests."
                    )
                    found.append(violation(HEALED, Problem("leak", "held-at-rest", "engine", message), None))
                    break
                await asyncio.sleep(0.05)
        return found

    async def _conclude(self, case: CaseResult, calls: list[Call], found: list[CaseViolation]) -> None:
        await self._history.until(lambda: not any(call.holds_a_lease for call in calls))
        await self._stage.until(
            lambda: all(call.is_quiet for call in calls)
        )  # after a hang-up, legs come late
        for call in calls:
            found += [violation(case.name, problem, call) for problem in self._judge.problems(call)]
        first = {each.id: each for each in reversed(found)}
        case.findings = sorted(first)
        case.known = [each for each in case.findings if each in self._settings.known]
        case.at_fault = sorted({each.at_fault for each in found})
        new = [first[each] for each in case.findings if each not in case.known]
        case.ok = False if new else None if case.not_run and not found else True
        self._result.violations += new
        self._result.cases.append(case)
        with (self._folder / "calls.jsonl").open("a") as file:
            file.writelines(json.dumps(record(case.name, call)) + "\n" for call in calls)
        self._publish()

    def _publish(self) -> None:
        result, order = self._result, list(self._cases)
        result.cases.sort(key=lambda case: order.index(case.name))
        result.violations.sort(key=lambda each: order.index(getattr(each, "case", "")))
        result.workers = [
            WorkerInfo(each.name, each.role, each.pid, "local", "cpu")
            for each in self._fleet.servers.values()
        ]
        self._on_case(result)
