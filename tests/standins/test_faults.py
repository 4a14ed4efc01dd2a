"""Faults on calls and sockets, the order of threads, and each process's clocks."""

import ctypes
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from cluster.protocol.config import Config
from cluster.protocol.faults import Fault
from cluster.protocol.ids import Address
from cluster.protocol.messages import Strike
from cluster.protocol.outbox import Outbox
from cluster.standins.calls import LibraryError, library_call
from cluster.standins.host import BatchCopy, Host
from cluster.standins.libraries.mooncake import TransferEngine
from cluster.standins.libraries.mori import IOEngine, StatusCode, TransferStatus
from cluster.standins.python.unread import unread_errors
from cluster.standins.world import World
from cluster.subjects.hosted.faults import CallFaults


class FaultyHost(Host):
    def __init__(self, world, *faults):
        super().__init__(world.process("worker"))
        self.out = Outbox(Config(), Address("decode-0"))
        faulty = CallFaults(world, self.out, speed=1)
        self.fault_for = faulty.take
        for index, fault in enumerate(faults):
            faulty.arm(Strike(index, Fault(**fault), 0))

    def fired(self):
        return [command.message.call for command in self.out.drain()]


def test_a_fault_waits_for_a_call_that_it_fits_and_strikes_once(world):
    def calls():
        assert not library_call("look", "lookup", can_refuse=True)
        assert not library_call("cannot be refused", "store")
        return [library_call("put", "store", can_refuse=True) for _ in range(2)]

    host = FaultyHost(world, {"kind": "library_refusal", "target": "store"})
    assert host.process.call(calls) == [True, False]
    assert host.fired() == ["put"]


def test_a_lasting_fault_counts_from_its_first_strike_and_is_told_once(world):
    def calls():
        time.sleep(5)
        for _ in range(2):
            with pytest.raises(LibraryError, match="in post"):
                library_call("post", "transfer")
            time.sleep(0.6)
        library_call("post", "transfer")

    host = FaultyHost(world, {"kind": "library_error", "for_ms": 1000})
    host.process.call(calls)
    assert host.fired() == ["post"]


def test_a_slow_call_blocks_its_thread_for_that_long(world):
    FaultyHost(world, {"kind": "library_delay", "ms": 700}).process.call(library_call, "get", "load")
    assert world.now_ns == 700_000_000


def two_messages():
    """What a server gets, and after how many milliseconds."""
    context, began, got = zmq.Context(), time.monotonic(), []
    server, client = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    server.bind("tcp://127.0.0.1:5000")
    client.connect("tcp://127.0.0.1:5000")
    client.send(b"one")
    client.send(b"two")
    while server.poll(1000):
        got.append((server.recv_multipart()[1], round(1000 * (time.monotonic() - began))))
    return got


@pytest.mark.parametrize(
    ("fault", "got"),
    [
        ({"kind": "library_error"}, [(b"one", 0), (b"two", 0)]),
        ({"kind": "socket_delay", "ms": 300}, [(b"one", 300), (b"two", 300)]),
        ({"kind": "disconnect"}, [(b"two", 0)]),
    ],
    ids=str,
)
def test_a_socket_message_is_late_without_being_overtaken_or_is_lost(world, fault, got):
    assert FaultyHost(world, fault).process.call(two_messages) == got


def test_a_broken_connection_loses_the_late_messages_on_it(world):
    host = FaultyHost(world, {"kind": "socket_delay", "ms": 300}, {"kind": "disconnect"})
    assert host.process.call(two_messages) == []


class HalfFailed(BatchCopy):
    failing = True

    def start(self, may_fail=True):
        return self


def test_mooncake_returns_from_a_batch_whose_other_parts_still_run(world):
    def write():
        engine, pool = TransferEngine(), ctypes.create_string_buffer(8)
        engine.initialize("", "", "", "")
        engine.register_memory(at := ctypes.addressof(pool), 8)
        return engine.transfer_sync_write(f":{engine.get_rpc_port()}", at, at + 4, 4)

    host = FaultyHost(world)
    host.plan_copy = lambda *_: HalfFailed()
    assert (host.process.call(write), world.now_ns) == (-1, 0)


@pytest.mark.parametrize(("timeout_ms", "code"), [(0, StatusCode.ERR_RDMA_OP), (5, StatusCode.IN_PROGRESS)])
def test_mori_sees_a_failure_behind_a_running_status_only_if_it_does_not_wait(world, timeout_ms, code):
    statuses = [TransferStatus(BatchCopy()), TransferStatus(None, queue_is_full=True)]
    assert world.process("worker").call(IOEngine("", None).wait_all, statuses, timeout_ms) == code


def hand_over():
    """The producer finishes its item after it has queued it."""
    items, seen = queue.Queue(), []
    consumer = threading.Thread(target=lambda: seen.append(list(items.get())))
    consumer.start()
    time.sleep(1)
    items.put(item := [])
    item.append("finished")
    consumer.join()
    return bool(seen[0])


def test_a_thread_order_decides_who_wins_a_race_and_repeats(world):
    def outcomes():
        return [World(thread_order=order).process("worker").call(hand_over) for order in range(12)]

    first = outcomes()
    assert first[0] and set(first[1:]) == {True, False}
    assert outcomes() == first


def test_processes_share_only_the_wall_clock_and_a_skew_moves_only_that(world):
    def clocks():
        return time.monotonic(), time.time()

    host = FaultyHost(world)
    mine, theirs = host.process.call(clocks), world.process("other").call(clocks)
    assert abs(mine[0] - theirs[0]) > 60 and mine[1] == theirs[1]
    host.skew_clock(-90)
    assert host.process.call(clocks) == (mine[0], mine[1] - 90)


@pytest.mark.parametrize("gives_up", [True, False])
def test_the_error_of_a_slow_call_is_not_unread_if_its_caller_gave_it_up(world, gives_up):
    def call():
        future = ThreadPoolExecutor().submit(lambda: (time.sleep(2), 1 / 0))
        time.sleep(1)
        assert not (gives_up and future.cancel())
        time.sleep(2)

    process = world.process("worker")
    process.call(call)
    assert len(unread_errors(process)) == (not gives_up)
