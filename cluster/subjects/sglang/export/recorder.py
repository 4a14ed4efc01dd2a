"""Writes down what is asked of each SGLang scheduler, and what its allocators do with each page."""

from functools import partial
from typing import Any

from msgspec.structs import asdict
from sglang.srt.managers import io_struct

from cluster.protocol.ids import Address
from cluster.standins.patching import after, around
from cluster.subjects.export.recorder import Recorder, variable
from cluster.subjects.export.script import prompt_literal
from cluster.subjects.sglang.arguments import environment
from cluster.subjects.sglang.export.scripted_engine import Engine
from cluster.subjects.sglang.node import SglangNode
from cluster.subjects.sglang.pages import Layer

_ALLOCATOR_CALLS = "alloc", "alloc_extend", "alloc_decode", "free", "free_page_ids", "free_group_end"


class SglangRecorder(Recorder):
    package = "sglang"
    engine_class = Engine

    def __init__(self) -> None:
        super().__init__()
        self.rooms: dict[int, tuple[int, Address]] = {}  # by request: its last room, and who answers for it
        self.peers: dict[tuple[int, str], Address] = {}  # by request and decode worker: the prefill worker

    def built(self, node: SglangNode) -> str:
        me, name = node.out.me, variable(node.out.me).upper()
        given = {
            key: value for key, value in node.arguments().items() if key != "model_path" and value is not None
        }
        self.constants[name] = given | {"env": environment(node.config, node.role)}
        after(node.server, "send", partial(self._sent, node))
        after(node.server, "evict", lambda _: self.say(me, "evict()"))
        after(node.server, "wait_for_pass", lambda _: self.say(me, "step()"))
        for layer in node.pages.layers:
            for call in _ALLOCATOR_CALLS if layer.allocators else ():
                around(layer.allocators[0], call, partial(self._allocator_call, me.name, layer))
        return f"Engine({str(me)!r}, model_path=model_folder(MODEL), **{name})"

    def _sent(self, node: SglangNode, _: None, message: Any) -> None:
        me = node.out.me
        if isinstance(message, io_struct.FlushCacheReqInput):
            self.say(me, "flush_cache()")
            return
        routed = node.frontend.find(message.rid)
        request = routed.request
        if isinstance(message, io_struct.AbortReq):
            self.say(me, f"abort({request.attempt})")
            return
        words = [
            str(request.attempt),
            prompt_literal(routed.tokens),
            str(message.sampling_params.max_new_tokens),
        ]
        if routed.peer:
            words.append(variable(me if node.role == "prefill" else routed.peer))
        if node.role != "prefill":
            self.rooms[request.id] = request.attempt, me
            self.peers |= {(request.id, me.name): routed.peer} if routed.peer else {}
        words += [f"stop={list(request.stop_tokens)}"] if request.stop_tokens else []
        words += [] if message.priority is None else [f"priority={message.priority}"]
        words += [f"{key}={value!r}" for key, value in asdict(request.tenant).items() if value]
        self.say(me, f"submit({', '.join(words)})")

    def _allocator_call(self, worker: str, layer: Layer, call: Any, *arguments: Any, **keywords: Any) -> Any:
        before = set(layer.allocators[0].get_all_free_pages().tolist())
        result = call(*arguments, **keywords)
        now = set(layer.allocators[0].get_all_free_pages().tolist())
        for what, pages in ("allocated", before - now), ("freed", now - before):
            self.note(worker, [layer.first_block + page for page in pages], what)
        return result
