"""Writes down what is asked of each SGLang scheduler, and what its allocators do with each page."""

from functools import partial
from typing import Any

from msgspec.structs import asdict
from sglang.srt.managers import io_struct

from cluster.protocol.ids import Address
from cluster.protocol.messages import Request
from cluster.standins.patching import after
from cluster.subjects.export.recorder import Recorder, variable
from cluster.subjects.export.script import prompt_literal
from cluster.subjects.sglang.arguments import environment
from cluster.subjects.sglang.export.scripted_engine import Engine
from cluster.subjects.sglang.node import SglangNode

_RETRY = 1000  # a request's rooms are its number, and then so much more for each retry


class SglangRecorder(Recorder):
    package = "sglang"
    engine_class = Engine

    def __init__(self) -> None:
        super().__init__()
        self.rooms: dict[int, tuple[int, Address]] = {}  # by request: its last room, and who answers for it
        self.peers: dict[tuple[int, str], Address] = {}  # by request and decode worker: the prefill worker
        self._rooms_of: dict[int, dict[int, int]] = {}  # by request and attempt

    def built(self, node: SglangNode) -> str:
        me, name = node.out.me, variable(node.out.me).upper()
        given = {
            key: value for key, value in node.arguments().items() if key != "model_path" and value is not None
        }
        self.constants[name] = given | {"env": environment(node.config, node.role)}
        after(node.server, "send", partial(self._sent, node))
        after(node.server, "evict", lambda _: self.say(me, "evict()"))
        after(node.server, "wait_for_pass", lambda _: self.say(me, "step()"))
        node.pages.watch(partial(self._pages_changed, me.name))
        return f"Engine({str(me)!r}, model_path=model_folder(MODEL), **{name})"

    def _sent(self, node: SglangNode, _: None, message: Any) -> None:
        me = node.out.me
        if isinstance(message, io_struct.FlushCacheReqInput):
            self.say(me, "flush_cache()")
            return
        routed = node.frontend.find(message.rid)
        request = routed.request
        if isinstance(message, io_struct.AbortReq):
            self.say(me, f"abort({self._room(request)})")
            return
        words = [
            str(self._room(request)),
            prompt_literal(routed.tokens),
            str(message.sampling_params.max_new_tokens),
        ]
        if routed.peer:
            words.append(variable(me if node.role == "prefill" else routed.peer))
        if node.role != "prefill":
            self.rooms[request.id] = self._room(request), me
            self.peers |= {(request.id, me.name): routed.peer} if routed.peer else {}
        words += [f"stop={list(request.stop_tokens)}"] if request.stop_tokens else []
        words += [] if message.priority is None else [f"priority={message.priority}"]
        words += [f"{key}={value!r}" for key, value in asdict(request.tenant).items() if value]
        self.say(me, f"submit({', '.join(words)})")

    def _room(self, request: Request) -> int:
        rooms = self._rooms_of.setdefault(request.id, {})
        return rooms.setdefault(request.attempt, request.id + _RETRY * len(rooms))

    def _pages_changed(self, worker: str, taken: list[int], freed: list[int]) -> None:
        self.note(worker, taken, "allocated")
        self.note(worker, freed, "freed")
