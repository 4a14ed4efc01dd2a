"""The driver's hold on its workers: starts them, carries their messages, and reports their deaths."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import OutOfMemoryError, RayActorError, RayError

from cluster.model.describe import ModelInfo
from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.events import Event, Received, WorkerLost, WorkerReady
from cluster.protocol.ids import Address
from cluster.protocol.messages import Message
from cluster.protocol.results import WorkerInfo
from cluster.runtime.live.actor import ACTOR_OPTIONS, Crash, WorkerActor
from cluster.runtime.live.incarnation import Incarnation, RankActor
from cluster.runtime.live.placement import Assignment
from cluster.runtime.live.ray_errors import explained, explaining
from cluster.runtime.live.reservations import Reservations, is_alive
from cluster.runtime.live.shipping import Manifest
from cluster.runtime.live.spec import WorkerSpec

_NODE_LAG_S = 1  # a node that is shut down may end its workers just before its daemon


class Fleet:
    """`post` gets the workers' messages and fates, and the error that ends the run if one cannot go on."""

    def __init__(
        self,
        config: Config,
        info: ModelInfo,
        manifest: Manifest | None,
        reservations: Reservations,
        post: Callable[[Event | BaseException], None],
    ) -> None:
        self.workers: dict[str, WorkerInfo] = {}
        self.transports: dict[str, str] = {}
        self.notices: list[str] = []
        self._config = config
        self._info = info
        self._manifest = manifest
        self._reservations = reservations
        self._post = post
        self._secret = secrets.token_bytes(32)
        self._actor_class: Any = ray.remote(WorkerActor)
        self._actors: list[Any] = []
        self._lives: dict[Address, Incarnation] = {}  # those that are ready and not known dead
        self._past: dict[Address, Incarnation] = {}
        self._epoch_ns = 0
        self._closed = threading.Event()
        self._creating = threading.Lock()
        self._membership = threading.Lock()
        self._threads = ThreadPoolExecutor(
            4 * sum(map(config.ranks.of, config.workers.roles().values())), "fleet"
        )

    def start(self) -> int:
        """Returns once every worker is ready, with that moment on the wall clock."""
        addresses = [Address(name) for name in self._config.workers.roles()]
        try:
            lives = list(self._threads.map(self._launch, addresses))
            for life in lives:
                self._introduce(life)
            self._epoch_ns = time.time_ns()
            for life in lives:
                self._begin(life)
        except RayError as error:
            raise explained(error) from error
        return self._epoch_ns

    def send(self, to: Address, messages: list[Message]) -> None:
        if life := self._lives.get(to):
            life.sender.send(messages)

    def restart(self, worker: Address, rank: int) -> None:
        self._in_background(self._replace, self._past[worker], rank)

    def close(self) -> None:
        with self._creating:
            self._closed.set()
        for actor in self._actors:
            ray.kill(actor)
        self._threads.shutdown()

    def _create(self, name: str) -> tuple[Assignment, list[Any]]:
        """An actor for each rank. Ray would wait for ever to start one on a node that has died meanwhile."""
        while True:
            assignment, options = self._reservations.claim(name, self._closed)
            with self._creating:
                if self._closed.is_set():
                    raise RunError("the run has ended")
                actors = [self._actor_class.options(**ACTOR_OPTIONS, **each).remote() for each in options]
                self._actors += actors
            started = [actor.__ray_ready__.remote() for actor in actors]
            while is_alive(assignment.node):
                if not ray.wait(started, num_returns=len(started), timeout=1)[1]:
                    return assignment, actors
            for actor in actors:
                ray.kill(actor)

    def _launch(self, address: Address) -> Incarnation:
        assignment, actors = self._create(address.name)
        spec = WorkerSpec(self._config, self._info, address, assignment, self._secret)
        with explaining(str(address)):
            for actor in actors:
                if self._manifest and ray.get(actor.lacks_model.remote(self._manifest)):
                    for piece in self._manifest.pieces():
                        ray.get(actor.store_model_piece.remote(*piece))
            built = ray.get([a.build_worker.remote(replace(spec, rank=n)) for n, a in enumerate(actors)])
            ranks = [
                RankActor(actor, card, info) for actor, (card, info, _) in zip(actors, built, strict=True)
            ]
            if len(ranks) > 1:
                ray.get(
                    [a.meet_ranks.remote({rank.card.address: rank.actor for rank in ranks}) for a in actors]
                )
        infos = tuple(rank.info for rank in ranks)
        self.workers[address.name] = WorkerInfo(
            address.name, spec.role, infos[0].pid, assignment.node.ip, infos[0].device, infos
        )
        self.notices += dict.fromkeys(f"{address}: {notice}" for *_, notices in built for notice in notices)
        return Incarnation(spec, ranks)

    def _introduce(self, new: Incarnation) -> None:
        with self._membership:
            for peer in self._lives.values():
                if peer.spec.role != new.spec.role:
                    self._join(peer, new)
            self._lives[new.spec.address] = self._past[new.spec.address] = new

    def _join(self, old: Incarnation, new: Incarnation) -> None:
        """Every rank meets every rank of the other worker."""
        prefill, decode = (old, new) if old.spec.role == "prefill" else (new, old)
        meetings = [
            [one.actor.meet.remote(two.card, two.actor) for one in ours.ranks for two in theirs.ranks]
            for ours, theirs in ((decode, prefill), (prefill, decode))
        ]
        try:
            pulls, pushes = (ray.get(calls) for calls in meetings)
        except RayError:
            if all(_answers(rank.actor) for rank in old.ranks):  # otherwise its own watcher reports its death
                raise
        else:
            pair = f"{decode.spec.address.name} <- {prefill.spec.address.name}"
            used = pulls if self._config.transfer.mode == "pull" else pushes
            self.transports[pair] = ", ".join(sorted({transport for transport, _ in used}))
            for life, links in (decode, pulls), (prefill, pushes):
                for _, notice in links:
                    if notice and (line := f"{life.spec.address.name}: {notice}") not in self.notices:
                        self.notices.append(line)

    def _begin(self, life: Incarnation) -> None:
        for rank in life.ranks:
            rank.actor.begin.remote(self._epoch_ns)
            self._in_background(self._watch, life, rank)

    def _watch(self, life: Incarnation, rank: RankActor) -> None:
        """Hand on what a rank says until it is dead. Rank 0's watcher reports the loss of the worker."""
        first = rank is life.ranks[0]
        try:
            self._listen(life, rank)
        except OutOfMemoryError as error:  # no `RayActorError`, and no fault of the code under test
            self._post(explained(error, str(life.spec.address)))
        except RayActorError:
            if not self._closed.is_set():
                life.died(rank)
            if first and not self._closed.is_set():
                self._shut_out(life)
                self._post(self._loss(life))
        finally:
            rank.dead.set()
            life.dying.set()
            if first:
                life.reported.set()

    def _listen(self, life: Incarnation, rank: RankActor) -> None:
        received, number = 0, life.ranks.index(rank)
        while not self._closed.is_set():
            for item in ray.get(rank.actor.collect.remote(received)):
                received += 1
                if not isinstance(item, Crash):
                    self._post(Received(life.spec.address, item))
                elif item.ends_run:
                    self._post(RunError(f"{life.spec.address}: {item.cause}"))
                elif item.by_another_rank:
                    self._in_background(life.kill_unless_dying, item.cause)
                else:
                    self._in_background(life.kill, number, f"{_on_rank(life, rank)}{item.cause}")

    def _loss(self, life: Incarnation) -> WorkerLost:
        address, node, rank = life.spec.address, life.spec.assignment.node, life.deaths[0]
        if life.cause:
            return WorkerLost(address, life.cause)
        self._closed.wait(_NODE_LAG_S)
        if is_alive(node):
            return WorkerLost(
                address, f"{_on_rank(life, rank)}its process {rank.info.pid} on {node.ip} ended"
            )
        self.notices.append(f"{address} was lost with its node {node.ip}")
        return WorkerLost(address, f"its node {node.ip} was lost", external=True)

    def _shut_out(self, dead: Incarnation) -> None:
        """A worker on a node that is only cut off may live on. No peer may be told that it writes no more
        until that is so."""
        with self._membership:
            del self._lives[dead.spec.address]
            living = [rank.actor for peer in self._lives.values() for rank in peer.ranks]
            calls = [actor.forget.remote(rank.card.address) for actor in living for rank in dead.ranks]
        for call in calls:
            with suppress(RayActorError, OutOfMemoryError):  # its own watcher reports that
                ray.get(call)

    def _replace(self, old: Incarnation, rank: int) -> None:
        old.kill(rank, "it was killed for a restart")
        name, incarnation = old.spec.address
        life = self._launch(Address(name, incarnation + 1))
        self._introduce(life)
        self._post(WorkerReady(life.spec.address))
        self._begin(life)

    def _in_background(self, job: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            try:
                job(*arguments)
            except Exception as error:
                self._post(explained(error) if isinstance(error, RayError) else error)

        with self._creating:
            if not self._closed.is_set():
                self._threads.submit(run)


def _on_rank(life: Incarnation, rank: RankActor) -> str:
    return f"on rank {life.ranks.index(rank)}, " if len(life.ranks) > 1 else ""


def _answers(actor: Any) -> bool:
    try:
        return bool(ray.get(actor.__ray_ready__.remote()))
    except (RayActorError, OutOfMemoryError):
        return False
