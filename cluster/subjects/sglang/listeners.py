"""Listens in on SGLang, for the checks and the faults. It changes nothing that SGLang does."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll

from cluster.protocol.commands import LoadEnded, Preempted
from cluster.protocol.errors import RunError
from cluster.standins.errors import SimulatorError
from cluster.standins.patching import simulate_around
from cluster.standins.world import this_thread
from cluster.subjects.hosted.blame import raise_if_adapter_failed
from cluster.subjects.sglang.local_copies import Purpose
from cluster.subjects.sglang.model.edges import HOST_TIER_KERNELS, install_edges
from cluster.subjects.sglang.model.ranks import rank_number
from cluster.subjects.sglang.model.server import number_of
from cluster.subjects.sglang.node import SglangNode


def _node() -> SglangNode:
    node: SglangNode = this_thread().process.attached[SglangNode]
    return node


def _send_status(real: Any, manager: Any, **keywords: Any) -> None:
    """Prefill may fail a room before its own request for it has come, if decode never registered."""
    ended = keywords["status"] in (KVPoll.Success, KVPoll.Failed)
    if not (ended and _node().frontend.get(number_of(keywords["bootstrap_room"]))):
        real(manager, **keywords)
        return
    routed = _node().frontend.find(keywords["bootstrap_room"])
    _node().outgoing.concluded(routed, keywords.get("failure_reason") or "")
    _node().expect_outcomes(routed, len(keywords["targets"]))
    with _node().side_channel.sending(routed, ok=keywords["status"] == KVPoll.Success):
        real(manager, **keywords)


def _send_abort(real: Any, receiver: Any, **keywords: Any) -> None:
    with _node().side_channel.sending(_node().frontend.find(receiver.bootstrap_room), ok=None):
        real(receiver, **keywords)


def _commit_transfer(real: Any, queue: Any, entry: Any) -> Any:
    """Faults at `loaded` follow, and so find the request in the waiting queue if the batch is full."""
    if not rank_number() and (load := _node().frontend.find(entry.req.rid).load):
        _node().out.emit(LoadEnded(load))
    return real(queue, entry)


def _release_hold(real: Any, queue: Any, entry: Any, row: int) -> None:
    held = [deadline for each, _, deadline, *_ in queue._deferred_releases.items() if each is entry]
    _node().frontend.find(entry.req.rid).hold_expired |= any(time.monotonic() >= each for each in held)
    real(queue, entry, row)


def _retract(real: Any, request: Any) -> None:
    real(request)
    if not rank_number():
        _node().out.emit(Preempted(_node().frontend.find(request.rid).request.attempt))


def _copy_for(purpose: Purpose, real: Any, *arguments: Any, **keywords: Any) -> Any:
    with _node().local_copies.issuing(purpose):
        return real(*arguments, **keywords)


_CONN = "sglang.srt.disaggregation.common.conn"

WATCHED: dict[str, Callable[..., Any]] = {
    f"{_CONN}:CommonKVManager.send_kv_status_message": _send_status,
    f"{_CONN}:CommonKVReceiver._send_abort_notification": _send_abort,
    "sglang.srt.disaggregation.decode:DecodeTransferQueue._commit_transfer_to_req": _commit_transfer,
    "sglang.srt.disaggregation.decode:DecodeTransferQueue._do_release": _release_hold,
    "sglang.srt.managers.req:Req.reset_for_retract": _retract,
    "sglang.srt.mem_cache.common:backup_kv_cache": partial(_copy_for, "backup"),
}
"""These still run. Each stand-in gets the real function first."""


def install() -> None:
    """Raises `SimulatorError` if SGLang no longer has one of the names."""
    simulate_around({name: _guarded(watcher) for name, watcher in WATCHED.items()})
    install_edges(_guarded)
    simulate_around(dict.fromkeys(HOST_TIER_KERNELS, partial(_copy_for, "host tier")))


def _guarded(standin: Callable[..., Any]) -> Callable[..., Any]:
    """SGLang catches many exceptions and fails a request. One of kvrig's must end the run instead."""

    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return standin(*arguments, **keywords)
        except OSError:
            raise
        except Exception as error:
            try:
                raise_if_adapter_failed(error, "sglang")
            except RunError as failure:
                this_thread().process.world.failure = SimulatorError(str(failure))
            raise

    return guarded
