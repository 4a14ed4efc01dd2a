"""Runs inside a server's engine process. It reports requests and leases, and takes the suite's orders."""

import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec import json
from vllm.distributed.kv_transfer import get_kv_transfer_group

from cluster.routers.notes import (
    Arrived,
    Ended,
    Expire,
    Holdings,
    Note,
    Order,
    Read,
    Released,
    Report,
    Room,
)
from cluster.routers.servers.model import SlotChecker
from cluster.standins.patching import after, around

_LONGEST_REST_S = 0.1


class EngineWatch:
    def __init__(self, core: Any, socket_path: str) -> None:
        self._core, self._scheduler = core, core.scheduler
        self._nixl = get_kv_transfer_group().connector_worker
        self._socket, self._sending = socket.socket(socket.AF_UNIX), threading.Lock()
        self._socket.connect(socket_path)
        self._slots = SlotChecker(core, self._tell)
        self._room: int | None = None
        self._admitted: set[str] = set()
        self._expiring: set[str] = set()
        self._busy_at = 0.0
        around(self._scheduler, "add_request", self._add)
        around(self._scheduler.kv_cache_manager, "allocate_slots", self._allocate)
        after(self._scheduler.connector.connector_scheduler, "request_finished", self._finished)
        around(self._nixl, "_read_blocks_for_req", self._read)
        after(self._nixl, "_get_new_notifs", self._notified)
        around(core, "_process_engine_step", self._step)
        threading.Thread(target=self._take_orders, daemon=True).start()

    def _tell(self, note: Note) -> None:
        self._busy_at = time.monotonic()
        with self._sending:
            self._socket.sendall(note.encoded())

    def _take_orders(self) -> None:
        for line in self._socket.makefile("rb"):
            match json.decode(line, type=Order):
                case Room(requests):
                    self._room = requests
                case Expire(lease):
                    self._expiring.add(lease)
                case Report():
                    pool = self._scheduler.kv_cache_manager.block_pool
                    in_use = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
                    self._tell(Holdings(in_use, len(self._scheduler.requests)))

    def _add(self, add: Callable[[Any], None], request: Any) -> None:
        params = request.kv_transfer_params or {}
        lease = params.get("remote_request_id") if params.get("do_remote_prefill") else None
        prompt = () if getattr(request, "abort_immediately", False) else tuple(request.prompt_token_ids)
        prefill_only = bool(params.get("do_remote_decode"))
        self._tell(Arrived(request.request_id, prompt, prefill_only, str(lease) if lease else None))
        add(request)

    def _allocate(self, allocate: Callable[..., Any], request: Any, *arguments: Any, **keywords: Any) -> Any:
        is_new = request.request_id not in self._admitted
        if is_new and self._room == 0:
            return None
        blocks = allocate(request, *arguments, **keywords)
        if is_new and blocks is not None:
            self._admitted.add(request.request_id)
            if self._room:
                self._room -= 1
        return blocks

    def _finished(self, result: tuple[bool, Any], request: Any, _: object) -> None:
        self._admitted.discard(request.request_id)
        self._slots.forget(request.request_id)
        self._tell(Ended(request.request_id, request.num_output_tokens, result[0]))

    def _read(self, read: Callable[[str, Any], None], request: str, meta: Any) -> None:
        if any(meta.local_block_ids):
            self._tell(Read(request, time.monotonic_ns()))
        read(request, meta)

    def _notified(self, leases: set[str]) -> None:
        for lease in leases:
            self._tell(Released(lease, time.monotonic_ns()))

    def _step(self, step: Callable[[], bool]) -> bool:
        """An engine that only holds a lease would poll a thousand times a second. This one rests for longer
        as nothing happens, and a request wakes it."""
        for lease in self._expiring.intersection(self._nixl._reqs_to_send):
            self._expiring.discard(lease)
            self._nixl._reqs_to_send[lease] = 0
        if executed := step():
            self._busy_at = time.monotonic()
        elif self._scheduler.has_requests():
            inputs = self._core.input_queue
            with inputs.not_empty:
                if not inputs.queue:
                    inputs.not_empty.wait(min(_LONGEST_REST_S, (time.monotonic() - self._busy_at) / 2))
        return executed
