"""The Ray actor around a worker host, and the handle by which others send to it."""

import hashlib
import itertools
import os
import signal
import sys
from typing import Any

import ray
from msgspec import Struct
from msgspec.structs import replace

from cluster.protocol.errors import RankLost, cause_in_words
from cluster.protocol.ids import DRIVER, Address
from cluster.protocol.messages import Found, Message
from cluster.protocol.results import RankInfo
from cluster.runtime.fatal import never_returns
from cluster.runtime.live.host import WorkerHost, on_temporary_thread
from cluster.runtime.live.mailbox import WallClock
from cluster.runtime.live.ordering import Inbox, Unacknowledged
from cluster.runtime.live.shipping import Manifest, ModelDepot
from cluster.runtime.live.spec import WorkerSpec
from cluster.transport.base import Card, UnstoppableCopy

ACTOR_OPTIONS = {
    "max_concurrency": 4,  # `collect` waits, and must not hold up the rest
    "max_task_retries": -1,  # while the actor lives, a call outlasts a broken link
    "enable_task_events": False,
}

# The compute lane gives up the GIL at each tensor operation. At Python's 5 ms it would wait that long to
# get it back from a busy node thread.
_SWITCH_INTERVAL_S = 0.0005
_COLLECT_WAIT_S = 5
_STUCK_WAITS = 12  # counted, since by the clock a process that was frozen would seem to hang


class Crash(Struct, frozen=True):
    """The last thing that a worker's outbox holds, if an exception ended it."""

    cause: str
    by_another_rank: bool = False
    ends_run: bool = False  # it is no fault of the code under test


class Sender:
    """One party's messages to one actor. Sending never waits, and a dead actor's messages are lost."""

    def __init__(self, sender: Address, actor: Any) -> None:
        self._sender = sender
        self._actor = actor
        self._numbers = itertools.count()

    def send(self, messages: list[Message]) -> None:
        self._actor.deliver.remote(self._sender, next(self._numbers), messages)


class WorkerActor:
    """One rank of a worker. No method touches the node: they only enqueue."""

    def __init__(self) -> None:
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        self._depot = ModelDepot()
        self._outbox: Unacknowledged[Message | Crash] = Unacknowledged()
        self._senders: dict[Address, Sender] = {}

    def lacks_model(self, manifest: Manifest) -> bool:
        return self._depot.lacks(manifest)

    def store_model_piece(self, name: str, offset: int, piece: bytes) -> None:
        self._depot.store(name, offset, piece)

    def build_worker(self, spec: WorkerSpec) -> tuple[Card, RankInfo, list[str]]:
        # The driver imports this module, and should not wait for torch.
        from cluster.runtime.live.build_worker import build_worker

        with self._depot.lend(spec.info) as info:
            worker, self._endpoint, on_gpu, notices = on_temporary_thread(
                lambda: build_worker(replace(spec, info=info), _meeting_file(spec))
            )
        self._address = self._endpoint.card.address
        self._host = WorkerHost(worker, self._endpoint, self._send, self._crashed)
        self._inbox = Inbox(self._host.post)
        return self._endpoint.card, RankInfo(os.getpid(), _device_name(on_gpu)), notices

    def meet_ranks(self, actors: dict[Address, Any]) -> None:
        """Those of its own worker, with which it shares messages but no pages."""
        self._senders |= {address: Sender(self._address, actor) for address, actor in actors.items()}

    def meet(self, card: Card, actor: Any) -> tuple[str, str | None]:
        """Returns the name of the transport that leads to this peer, and a notice if it is a slow one."""
        self._senders.setdefault(card.address, Sender(self._address, actor))
        return self._endpoint.connect(card), self._endpoint.notices.get(card.address)

    def forget(self, peer: Address) -> None:
        self._senders.pop(peer, None)
        self._endpoint.disconnect(peer)

    def begin(self, epoch_ns: int) -> None:
        self._host.start(WallClock(epoch_ns))

    def deliver(self, sender: Address, number: int, messages: list[Message]) -> None:
        self._inbox.accept(sender, number, messages)

    def collect(self, received: int) -> list[Message | Crash]:
        """What this worker has for the driver."""
        items = self._outbox.after(received, _COLLECT_WAIT_S)
        if not items and (stack := self._host.stuck_at(_STUCK_WAITS)):
            hang = replace(never_returns(stack, _STUCK_WAITS * _COLLECT_WAIT_S), worker=self._address.name)
            self._outbox.extend([Found(hang, final=True), Crash(hang.message)])
        return items

    def die(self) -> None:
        """Ray reports `ray.kill` before the process is gone. This death it can only report afterwards."""
        os.kill(os.getpid(), signal.SIGKILL)

    def _send(self, party: Address, messages: list[Message]) -> None:
        if party == DRIVER:
            self._outbox.extend(messages)
        elif sender := self._senders.get(party):
            sender.send(messages)

    def _crashed(self, error: BaseException) -> None:
        by_another_rank, ends_run = isinstance(error, RankLost), isinstance(error, UnstoppableCopy)
        self._outbox.extend([Crash(cause_in_words(error), by_another_rank, ends_run)])


def _meeting_file(spec: WorkerSpec) -> str:
    """In the folder of Ray's session on this node, which goes when a private Ray ends."""
    name = hashlib.sha256(spec.secret + str(spec.address).encode()).hexdigest()[:32]
    node: Any = ray._private.worker.global_worker.node
    return os.path.join(node.get_session_dir_path(), f"kvrig-ranks-{name}")


def _device_name(on_gpu: bool) -> str:
    held = ",".join(map(str, ray.get_gpu_ids()))
    if on_gpu:
        return f"cuda:{held}"
    return f"cpu (holds GPU {held})" if held else "cpu"
