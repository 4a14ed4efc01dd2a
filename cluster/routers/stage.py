"""What a case can do: call the router, open gates, fill a pool, and kill a worker."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count, product
from typing import Any

from cluster.driver.arrivals import draw
from cluster.driver.experiment import Experiment
from cluster.protocol.errors import RunError
from cluster.protocol.ids import Role
from cluster.protocol.router import RealRouter
from cluster.routers.client import Json, Reply, post
from cluster.routers.history import DIRECT, Call, Leg
from cluster.routers.logs import last_words
from cluster.routers.notes import Room
from cluster.routers.servers.server import Fleet, Server
from cluster.routers.tap import Gate, Tap, Verdict
from cluster.routers.words import MODEL_NAME, VOCABULARY, text_of

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
LONGEST_PROMPT_BLOCKS = 32  # of any case

_NOTICE_S = 3  # for a router to pass a hang-up on. One that means to finish the leg never does
_RETRY_S = 0.25
_numbers = count()  # so that no prompt or id comes twice, even where routers share a fleet


class NotReached(Exception):
    """The case cannot go on, since the router did not send what it waits for."""


def completion(prompt: Any, **fields: Any) -> Call:
    """A field that is None is left out."""
    body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": 4, "temperature": 0} | fields
    return Call(COMPLETIONS, {key: value for key, value in body.items() if value is not None})


def chat(content: Any, **fields: Any) -> Call:
    return Call(CHAT, completion(None, messages=[{"role": "user", "content": content}], **fields).body)


class Stage:
    def __init__(self, experiment: Experiment, router: RealRouter, fleet: Fleet) -> None:
        self.experiment, self.fleet, self.history = experiment, fleet, fleet.history
        self.patience_s, self.block_size = router.patience_s, experiment.layout.block_size
        self.taps = {name: Tap(each, self.history, self._gates_of) for name, each in fleet.servers.items()}
        self.router_url = ""
        self.calls: list[Call] = []  # of the current case
        self.killed: set[str] = set()
        self.troubled = False  # a fault has struck, and the router has not been seen to recover
        self._restarted: set[str] = set()
        self._gates: dict[Call, tuple[Gate, ...]] = {}
        self._clients: dict[Call, asyncio.Task[None]] = {}
        self._progress_at = 0.0

    def tokens(self, length: int | None = None) -> list[int]:
        """A new prompt. By default it ends in mid-block, so that no prefix cache holds all of it."""
        key = self.experiment.config.seed, next(_numbers)
        return [int(draw(*key, place) * VOCABULARY) for place in range(length or self.block_size * 5 // 2)]

    def text(self, length: int | None = None) -> str:
        return text_of(self.tokens(length))

    def send(self, call: Call, *gates: Gate) -> Call:
        call.may_fail |= self.troubled
        self.history.add(call)
        self.calls.append(call)
        self._gates[call] = gates
        self._clients[call] = asyncio.create_task(self._client(call))
        return call

    async def ask(self, *calls: Call) -> None:
        """All at once."""
        await self.finish(*map(self.send, calls))

    async def finish(self, *calls: Call) -> None:
        await self.history.until(lambda: all(call.end for call in calls))

    async def until(self, condition: Callable[[], object]) -> bool:
        return await self.history.until(condition, self.patience_s)

    async def reach(self, call: Call, what: str, condition: Callable[[], object]) -> None:
        await self.history.until(lambda: condition() or call.end)
        if not condition():
            raise NotReached(what)

    async def stop_at(self, call: Call, gate: Gate) -> Leg:
        """Sends the call, and returns its leg that stands at the gate."""
        self._need_http()
        self.send(call, gate)
        await self.reach(call, f"no {gate.role} leg got as far as its {gate.point}", lambda: gate.leg)
        assert gate.leg
        if gate.point == "reply" and gate.leg.reply.streamed:
            await self.history.until(lambda: call.reply.data or call.end, _NOTICE_S)
        return gate.leg

    def open(self, gate: Gate, verdict: Verdict = "pass") -> None:
        if verdict != "pass":
            self._strike()
        gate.verdict = gate.verdict or verdict
        self._progress()

    async def hang_up(self, call: Call, is_passed_on: Callable[[], object] = lambda: True) -> None:
        """The router is given time to pass it on."""
        if not call.end:
            call.end = "hung-up"
            self._clients[call].cancel()
            await asyncio.wait([self._clients[call]])  # so that the router hears of it before anything else
            self._progress()
        await self.history.until(is_passed_on, _NOTICE_S)

    async def repeat(self, leg: Leg) -> None:
        """As a service mesh does that loses the first reply."""
        leg.repeated = True
        url = self.fleet.servers[leg.worker].url + leg.path
        with suppress(TimeoutError):
            await asyncio.wait_for(post(url, leg.body, leg.headers), self.patience_s)

    async def leave_room(self, role: Role, requests: int | None) -> None:
        for server in self.fleet.of(role):
            server.order(Room(requests))
            await server.holdings(self.patience_s)

    async def reuse_blocks(self, call: Call) -> None:
        """Other users fill every free block of the workers that prefilled the call. If a read of its KV has
        ended, they come after the release."""
        self._need_http()
        read = {each.arrival.lease for each in call.requests if each.read_ns and each.ended}
        await self.until(lambda: all(each.state != "held" for each in call.leases if each.name in read))
        for worker in {lease.holder.worker for lease in call.leases}:
            for _ in range(0, self.experiment.config.engine.blocks, LONGEST_PROMPT_BLOCKS):
                other = completion(self.tokens(LONGEST_PROMPT_BLOCKS * self.block_size), max_tokens=1)
                await self.ask_directly(self.fleet.servers[worker], other)

    async def ask_directly(self, server: Server, call: Call, **fields: Any) -> Reply:
        headers = {"X-Request-Id": f"{DIRECT}-{next(_numbers)}"}
        asking = post(server.url + call.path, call.body | fields, headers)
        try:
            return await asyncio.wait_for(asking, self.patience_s + call.body.get("max_tokens", 0) / 10)
        except TimeoutError:
            return Reply()
        finally:
            self._progress()

    async def kill(self, worker: str) -> None:
        self._strike()
        self.killed.add(worker)
        for leg in [leg for call in self.calls for leg in call.legs if leg.is_open and leg.worker == worker]:
            leg.trouble = "killed"
        await self.taps[worker].close()
        await self.fleet.servers[worker].kill()
        self._progress()

    async def restart(self, worker: str) -> None:
        server = self.fleet.servers[worker]
        await server.start()
        await self.shake_hands([server])
        await self.taps[worker].open()
        self.killed.discard(worker)
        self._restarted.add(worker)
        self._progress()

    async def shake_hands(self, servers: Iterable[Server]) -> None:
        """One hand-off for each pair, with no router. It shows that the servers work, and no case then
        depends on whether its pair has met before."""
        wanted = set(servers) if self.fleet.speaks_http else set()
        for prefill, decode in product(self.fleet.of("prefill"), self.fleet.of("decode")):
            if wanted & {prefill, decode} and prefill.is_up and decode.is_up:
                call, params = completion(self.tokens(), max_tokens=1), {"do_remote_decode": True}
                first = await self.ask_directly(prefill, call, kv_transfer_params=params)
                hand_off: Json = next(iter(first.events), {}).get("kv_transfer_params") or {}
                second = await self.ask_directly(decode, call, kv_transfer_params=hand_off)
                if first.answer.error or second.answer != first.answer:
                    log = (prefill if first.answer.error else decode).log
                    pair = f"{prefill.name} could not hand off to {decode.name}"
                    raise RunError(f"with no router, {pair}. {last_words(log)}")

    async def recover(self, is_hopeless: Callable[[], object]) -> tuple[Call, set[str]]:
        """Sends plain requests until the router serves them again, from every worker that a fault struck.
        Returns the last one, and the workers that it still avoids."""
        struck = {leg.worker for call in self.calls for leg in call.legs if leg.trouble}
        struck, self._restarted = struck | self._restarted, set()
        deadline, in_a_row = time.monotonic() + self.patience_s, 0
        enough = max(len(self.fleet.of("prefill")), len(self.fleet.of("decode")))
        while True:
            probe = completion(self.text(), max_tokens=2)
            probe.may_fail = True
            await self.ask(probe)
            failed = bool(probe.reply.answer.error)
            in_a_row = 0 if failed else in_a_row + 1
            struck -= {leg.worker for leg in probe.legs if leg.delivered}
            if (in_a_row >= enough and not struck) or time.monotonic() > deadline or is_hopeless():
                self.troubled = False
                return probe, struck
            if failed or in_a_row > 2 * enough:
                await asyncio.sleep(_RETRY_S)

    async def clear(self) -> None:
        """Undoes whatever a case left in the way of its calls, and waits for them."""
        for gate in [gate for call in self.calls for gate in self._gates[call]]:
            self.open(gate)
        await self.leave_room("prefill", None)
        await self.leave_room("decode", None)
        await self.finish(*self.calls)
        for server in self.fleet.servers.values():
            await server.holdings(self.patience_s)  # all of its notes so far come before the answer
        await self.until(lambda: all(call.is_quiet for call in self.calls))

    def close(self) -> None:
        for client in self._clients.values():
            client.cancel()

    def _need_http(self) -> None:
        if not self.fleet.speaks_http:
            raise NotReached("the router has workers of its own, whose legs no tap sees")

    def _gates_of(self, call: Call) -> tuple[Gate, ...]:
        return self._gates.get(call, ())

    def _strike(self) -> None:
        """A router may stop using a worker for a while, so other calls than the struck one may fail."""
        self.troubled = True
        for call in self.calls:
            call.may_fail |= not call.end

    def _progress(self) -> None:
        self._progress_at = time.monotonic()
        self.history.changed()

    async def _client(self, call: Call) -> None:
        """It gives up once no client has had a byte for `patience_s`, unless a gate holds its leg."""
        self._progress()
        url = self.router_url + call.path
        asking = asyncio.create_task(post(url, call.body, call.headers, call.reply, self._progress))
        try:
            while not (await asyncio.wait([asking], timeout=0.5))[0]:
                if any(gate.is_holding for gate in self._gates[call]):
                    self._progress()
                if time.monotonic() > self._progress_at + self.patience_s:
                    call.end = call.end or "no-progress"
                    call.waited_for_a_server = call.is_with_a_server
                    return self.history.changed()
            call.end = call.end or "replied"
            self._progress()
        finally:
            asking.cancel()
            await asyncio.wait([asking])
