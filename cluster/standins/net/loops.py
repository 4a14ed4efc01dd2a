"""asyncio's own event loop, waiting in virtual time and serving on simulated ports."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from cluster.standins.net.tcp import Listener, Socket
from cluster.standins.patching import nothing, simulate
from cluster.standins.python.unread import Tasks
from cluster.standins.world import polled, this_thread, unsupported, wait_until


class Coroutines(list[Coroutine[Any, Any, Any]]):
    """Those of one run's tasks."""

    def close_all(self) -> None:
        """Left to the garbage collector, one that awaits in a `finally` would print an error."""
        for coroutine in self * 2:  # the second time ends that await
            with suppress(Exception):
                coroutine.close()
        self.clear()


class OrderedTask(asyncio.Task[Any]):
    """`asyncio.wait` gives sets of tasks, whose order would otherwise follow their addresses."""

    def __init__(self, loop: Any, coroutine: Any, **options: Any) -> None:
        self._number = loop.world.new_ident()
        super().__init__(coroutine, loop=loop, **options)
        loop.world.shared(Coroutines).append(coroutine)
        this_thread().process.attached.setdefault(Tasks, Tasks()).append(self)

    def __hash__(self) -> int:
        return int(self._number)


class EventLoop(asyncio.BaseEventLoop):
    _ready: Any

    def __init__(self) -> None:
        super().__init__()
        self._selector = self
        self.world = this_thread().process.world
        self.set_task_factory(OrderedTask)
        self._watched: dict[asyncio.Future[Any], tuple[Callable[[], object], Callable[[], Any]]] = {}

    def when(
        self, until: Callable[[], object], result: Callable[[], Any], timeout_s: float | None = None
    ) -> asyncio.Future[Any]:
        """A future that takes `result()` once the condition holds or time is up, unless cancelled first."""
        future = self.create_future()
        self._watched[future] = until, result
        if timeout_s is not None and not until():
            timer = self.call_later(timeout_s, self._settle, future)
            future.add_done_callback(lambda _: timer.cancel())
        self._process_events()
        return future

    def select(self, timeout_s: float | None) -> None:
        if timeout_s == 0:
            polled()
        else:
            wait_until(self._has_work, timeout_s)

    def _has_work(self) -> bool:
        return bool(self._ready) or any(
            future.done() or until() for future, (until, _) in self._watched.items()
        )

    def _process_events(self, events: object = None) -> None:
        for future, (until, _) in tuple(self._watched.items()):
            if future.done() or until():
                self._settle(future)

    def _settle(self, future: asyncio.Future[Any]) -> None:
        watched = self._watched.pop(future, None)
        if watched and not future.done():
            try:
                future.set_result(watched[1]())
            except Exception as error:
                future.set_exception(error)

    def _write_to_self(self) -> None:
        """`select` sees a new callback by itself."""

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.world.closed:  # tasks that the end of a run cut short are no news
            super().call_exception_handler(context)

    def __del__(self) -> None:
        """It holds nothing that needs closing."""

    async def create_server(  # type: ignore[override]
        self, protocol_factory: Any, host: Any = None, port: int = 0, *, sock: Any = None, **_: object
    ) -> Listener:
        if sock is None:
            sock = Socket()
            sock.bind((host or "0.0.0.0", port))
        return Listener(self, sock, protocol_factory)

    async def create_connection(self, *_: object, **__: object) -> Any:
        unsupported("asyncio's TCP connections")


def set_event_loop(loop: asyncio.AbstractEventLoop | None) -> None:
    this_thread().event_loop = loop


def get_event_loop() -> Any:
    thread = this_thread()
    if running := asyncio._get_running_loop():
        return running
    thread.event_loop = thread.event_loop or EventLoop()
    return thread.event_loop


def running_loop() -> EventLoop:
    loop = get_event_loop()
    if not isinstance(loop, EventLoop):
        unsupported(f"the event loop {type(loop).__name__}")
    return loop


@cache
def install_loops() -> None:
    standins: dict[str, Any] = {
        "asyncio:new_event_loop": EventLoop,
        "asyncio:set_event_loop": set_event_loop,
        "asyncio:get_event_loop": get_event_loop,
        "asyncio:SelectorEventLoop.__new__": lambda *_: EventLoop(),
    }
    if find_spec("uvloop"):
        standins["uvloop:new_event_loop"] = EventLoop
    if find_spec("uvicorn"):  # it would take over the whole program's logging
        standins["uvicorn:Config.configure_logging"] = nothing
    simulate(standins)
