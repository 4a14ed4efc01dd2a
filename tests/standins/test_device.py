"""Copies by address, streams and the NIXL agent, under a node with no engine in it."""

import ctypes
import gc
import time
from contextlib import nullcontext

import pytest
import torch

from cluster.protocol.commands import Copy, PeerWrite, PeerWriteEnded, Send, Zero
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, CopyDone, Received
from cluster.protocol.ids import Address, Memory
from cluster.protocol.messages import Request
from cluster.standins.device import streams
from cluster.standins.device.regions import Region
from cluster.standins.libraries import nixl
from cluster.subjects.hosted.copies import NoOwner
from cluster.subjects.hosted.host import Packet
from cluster.subjects.hosted.memory import AddressMap, IllegalAddress
from cluster.subjects.hosted.node import HostedNode, Nudge
from tests.support.stations import FULL, layout_of

PAGE, PAGES = 8, 4


class Bare(HostedNode):
    """Two layers, one after the other. Blocks 0 and 1 are request 0's, and the rest request 1's."""

    package = "cluster"

    def build(self):
        self.bytes = bytearray(2 * PAGES * PAGE)
        self.base = ctypes.addressof((ctypes.c_char * 1).from_buffer(self.bytes))
        regions = [Region(self.at(layer, 0), PAGE, PAGE, PAGES, layer) for layer in range(2)]
        self.host.memory.add_pool(self.out.me, regions)

    def at(self, layer, block):
        return self.base + (layer * PAGES + block) * PAGE

    def owner_of(self, block):
        owner = NoOwner()
        owner.request = Request(id=block // 2, attempt=block // 2, prompt=(), max_tokens=1)
        return owner

    def message(self, message):
        pass

    def do(self, function, *arguments):
        return self.host.process.call(function, *arguments)

    def issued(self, kind, *events):
        return [command for command in self.handle(0, *events) if isinstance(command, kind)]


@pytest.fixture
def pair():
    nodes, shared = [Bare(Config(), layout_of(FULL), Address(name)) for name in "ab"], {}
    for node in nodes:
        node.start(0, shared)
    yield nodes
    nodes[0].close()


def test_one_span_becomes_a_copy_for_each_request_and_moves_only_when_told(pair):
    a, b = pair
    b.bytes[:] = range(len(b.bytes))
    batch = a.host.plan_copy([b.at(1, 0)], [a.at(1, 1)], [2 * PAGE]).start()
    first, second = a.issued(Copy)
    assert [(copy.request, copy.source_blocks, copy.target_blocks) for copy in (first, second)] == [
        (0, (0,), (1,)),
        (1, (1,), (2,)),
    ]
    assert (first.source, first.layers, any(a.bytes)) == (Memory(b.out.me), 0b10, False)
    a.move(first, 0, 1)
    assert bytes(a.bytes).strip(b"\0") == b.bytes[PAGES * PAGE :][:PAGE]
    a.handle(0, CopyDone(first.transfer, False, 0))
    assert batch.ok is None
    a.handle(0, CopyDone(second.transfer, True, 1))
    assert batch.ok is False


def test_a_copy_past_the_end_of_a_pool_is_the_engines_fault_and_moves_nothing(pair):
    a, b = pair
    with pytest.raises(IllegalAddress):
        a.host.plan_copy([b.at(0, 0)], [a.at(1, PAGES - 1)], [PAGE + 1]).start()
    assert a.issued(Copy) == []


def test_a_tensor_that_is_hidden_from_the_collector_is_still_found():
    tensor = torch.zeros(4)
    gc.freeze()
    try:
        assert AddressMap().locate(Address("decode-0"), tensor.data_ptr()).room == tensor.nbytes
    finally:
        gc.unfreeze()


def test_a_peer_is_told_of_a_write_for_as_long_as_bytes_may_move(pair):
    a, b = pair
    a.host.plan_copy([a.at(0, 0)], [b.at(0, 2)], [2 * PAGE]).start()
    (copy,) = a.issued(Copy)
    a.move(copy, 0, 1)
    assert b.issued(PeerWrite | PeerWriteEnded) == [PeerWrite(copy)]
    a.move(copy, 1, 2)
    assert b.issued(PeerWrite | PeerWriteEnded) == [PeerWriteEnded(copy.transfer)]


@pytest.mark.parametrize("waits", [True, False])
def test_only_an_event_holds_a_copy_behind_the_compute_stream(pair, waits):
    a, _ = pair

    def launch():
        compute, side = streams.current_stream(), streams.Stream()
        compute.launch(lambda: a.lanes.compute(Zero(a.out.next_op(), (0,), ((0, 0),))))
        if waits:
            side.wait_stream(compute)
        side.copy([a.at(0, 0)], [a.at(0, 3)], [PAGE])
        return side.record_event()

    event = a.do(launch)
    early, late = a.issued(Copy), a.issued(Copy, ComputeDone(1))
    assert (len(early), len(late)) == ((0, 1) if waits else (1, 0))
    assert not event.query()
    a.handle(0, CopyDone((early + late)[0].transfer, True, 1))
    assert event.query()


@pytest.mark.parametrize("ok", [True, False])
def test_a_nixl_notification_follows_only_a_transfer_that_succeeded(pair, ok):
    a, b = pair
    reader, holder = a.do(nixl.NixlAgent, "reader"), b.do(nixl.NixlAgent, "holder")
    for node, agent in (a, reader), (b, holder):
        agent.register_memory([(node.base, len(node.bytes), 0, "")], "DRAM")
    name = a.do(reader.add_remote_agent, holder.get_agent_metadata())
    sides = [reader.get_xfer_descs([(node.base, PAGE, 0)], "DRAM") for node in pair]
    handle = a.do(reader.initialize_xfer, "READ", *sides, name, b"done")
    assert a.do(reader.transfer, handle) == "PROC"
    (copy,) = a.issued(Copy)
    a.handle(0, CopyDone(copy.transfer, ok, 1))
    with nullcontext() if ok else pytest.raises(nixl.NixlError, match="NIXL_ERR_BACKEND"):
        assert a.do(reader.check_xfer_state, handle) == "DONE"
    for send in a.issued(Send):
        assert isinstance(send.message, Packet | Nudge)
        b.handle(0, Received(a.out.me, send.message))
    assert b.do(holder.get_new_notifs) == ({"reader": [b"done"]} if ok else {})


def test_a_destructor_does_not_wait_for_threads_that_have_ended(pair):
    steps = []

    class Connector:
        def __del__(self):
            steps.append("waits")
            time.sleep(0)
            steps.append("waited")

    pair[0].connector = Connector()
    pair[0].connector.itself = pair[0].connector
    pair[0].close()
    assert steps == ["waits"]
