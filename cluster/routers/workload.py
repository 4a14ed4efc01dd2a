"""The case that sends a config's own workload through the router, with its faults."""

import asyncio
import time
from collections.abc import Mapping
from typing import Literal

from cluster.driver.arrivals import Arrivals, faults_for
from cluster.protocol.faults import Fault, FaultKind, When
from cluster.protocol.ids import Role
from cluster.protocol.results import FiredFault
from cluster.protocol.workload import WorkItem
from cluster.routers.history import Call, Leg
from cluster.routers.stage import Stage, completion
from cluster.routers.tap import Gate
from cluster.routers.words import text_of

GATES: Mapping[When | str, tuple[Role, Literal["request", "reply"]]] = {
    "queued": ("prefill", "request"),
    "prefill": ("prefill", "reply"),
    "handoff": ("decode", "request"),
    "decode": ("decode", "reply"),
}
"""The points of a request that a tap can see."""

KINDS: tuple[FaultKind, ...] = ("abort", "reject", "error", "retry", "stall", "kill")

_TICK_S = 0.02
_MOST_CLIENTS = 128  # each takes a few sockets, and most users may open 1,024 files


class WorkloadCase:
    def __init__(self) -> None:
        self.fired: list[FiredFault] = []
        self._began_ns = 0
        self._restarting = asyncio.Lock()

    async def __call__(self, stage: Stage) -> None:
        items, self._began_ns = stage.experiment.items, time.monotonic_ns()
        arrivals, sending = Arrivals(stage.experiment.config.workload, items), set[asyncio.Task[None]]()
        left, clients = arrivals.total, asyncio.Semaphore(_MOST_CLIENTS)

        async def send(pass_number: int, index: int) -> None:
            nonlocal left
            async with clients:
                await self._send(stage, pass_number * len(items) + index, index)
            for each in index, *items[index].other_choices:
                arrivals.ended(each, self._now_ns())
                left -= 1

        async with asyncio.TaskGroup() as tasks:
            while left:
                sending = {task for task in sending if not task.done()}
                for pass_number, index, _ in arrivals.due(self._now_ns(), len(sending)):
                    sending.add(tasks.create_task(send(pass_number, index)))
                await asyncio.sleep(_TICK_S)

    def _now_ns(self) -> int:
        return time.monotonic_ns() - self._began_ns

    async def _send(self, stage: Stage, request: int, index: int) -> None:
        config, history = stage.experiment.config, stage.history
        call = _call_for(stage.experiment.items[index])
        call.index = index
        # Calls are told apart by their prompts, so two that have the same one take turns.
        await history.until(lambda: all(map(_is_over, map(history.calls.get, call.prompts))))
        faults = faults_for(config, request, index)
        gates = [Gate(*GATES[fault.point], after_events=fault.after + 1) for _, fault in faults]
        stage.send(call, *gates)

        async def strike(number: int, fault: Fault, gate: Gate) -> None:
            await history.until(lambda: gate.leg or call.end)
            if gate.leg:
                fired = FiredFault(number, fault.kind, fault.point, request, gate.leg.worker, self._now_ns())
                self.fired.append(fired)
                await self._strike(stage, call, fault, gate, gate.leg)
            stage.open(gate)

        await asyncio.gather(*(strike(*fault, gate) for fault, gate in zip(faults, gates, strict=True)))
        await stage.finish(call)

    async def _strike(self, stage: Stage, call: Call, fault: Fault, gate: Gate, leg: Leg) -> None:
        match fault.kind:
            case "abort":
                await stage.hang_up(call, lambda: leg.reply.streamed or not leg.is_open)
            case "reject":
                stage.open(gate, 503)
            case "error":
                stage.open(gate, "reset")
            case "retry":
                await stage.repeat(leg)
            case "stall":
                await asyncio.sleep(fault.ms / 1000)
            case "kill":
                role = fault.worker or leg.role
                own = [each.worker for each in call.legs if each.role == role]
                worker = own[-1] if own else stage.fleet.of(role)[0].name
                async with self._restarting:
                    await stage.kill(worker)
                    stage.open(gate)
                    await stage.restart(worker)


def _is_over(call: Call | None) -> bool:
    return not call or call.end == "no-progress" or (call.is_quiet and not call.holds_a_lease)


def _call_for(item: WorkItem) -> Call:
    """Streamed, so that a long answer shows its progress."""
    prompts = [text_of(each) for each in (item.choice.prompts if item.choice else [item.prompt])]
    choices = item.choice.n if item.choice else 1
    return completion(
        prompts if prompts[1:] else prompts[0],
        stream=True,
        max_tokens=item.max_tokens,
        temperature=item.sampling.temperature or int(choices > 1),  # vLLM refuses several greedy choices
        n=choices if choices > 1 else None,
        stop_token_ids=list(item.stop_tokens) or None,
        cache_salt=item.tenant.cache_salt,
        priority=item.tenant.priority or None,
    )
