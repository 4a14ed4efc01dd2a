"""What every transport promises, shown between two real processes."""

import importlib.util
import os
import random
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace

from cluster.protocol.ids import Address
from cluster.transport.base import TransportError
from cluster.transport.endpoint import TRANSPORTS
from tests.support.peers import BLOCKS, FAR, NEAR, SIGNATURE, ChildSide, Side, copy, identity, random_pages

LACKING = {
    "cuda": not torch.cuda.is_available() and "needs a GPU",
    "nixl": not importlib.util.find_spec("nixl") and "needs the nixl extra",
    "shm": sys.platform != "linux" and "needs Linux",
}


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    if reason := LACKING.get(request.param):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def far(transport):
    side = ChildSide(identity(FAR), transport, 1)
    yield side
    side.kill()


@pytest.fixture
def near(transport, far):
    side = Side(identity(NEAR), transport, 2)
    assert side.endpoint.connect(far.card()) == transport
    yield side
    side.endpoint.close()


def block_lists():
    """Scattered, consecutive on one side, consecutive on both, single, none, and the whole pool."""
    scatter = random.Random(0).sample
    yield scatter(range(BLOCKS), 100), scatter(range(BLOCKS), 100)
    yield range(10, 30), scatter(range(BLOCKS), 20)
    yield [*range(40, 60), 3], [*range(500, 520), 521]
    yield [BLOCKS - 1], [0]
    yield [], []
    yield scatter(range(BLOCKS), BLOCKS), range(BLOCKS)


def test_a_pull_fills_the_named_pages_and_no_others(near, far):
    theirs, expected = random_pages(1), random_pages(2)
    for sources, targets in block_lists():
        assert near.endpoint.copy(copy(FAR, NEAR, sources, targets)) == len(sources)
        expected[list(targets)] = theirs[list(sources)]
        assert np.array_equal(near.pages(), expected)
    assert np.array_equal(far.pages(), theirs)


def test_a_push_has_landed_when_it_returns(near, far):
    ours, expected = random_pages(2), random_pages(1)
    for sources, targets in block_lists():
        assert near.endpoint.copy(copy(NEAR, FAR, sources, targets)) == len(sources)
        expected[list(targets)] = ours[list(sources)]
        assert np.array_equal(far.pages(), expected)


def test_a_pull_reads_the_pool_as_it_is_now(near):
    near.endpoint.copy(copy(NEAR, FAR, [7], [8]))
    near.endpoint.copy(copy(FAR, NEAR, [8], [9]))
    assert np.array_equal(near.pages()[9], random_pages(2)[7])


@pytest.mark.parametrize("ends", [(FAR, NEAR), (NEAR, FAR)], ids=["pull", "push"])
def test_a_copy_with_a_killed_peer_fails_and_changes_nothing(near, far, ends, transport):
    assert near.endpoint.copy(copy(*ends, [0], [0])) == 1
    before = near.pages()
    far.kill()
    if transport == "nixl" and ends[0] == NEAR:  # a write waits for the driver's word that its peer is dead
        threading.Timer(0.2, near.endpoint.disconnect, [FAR]).start()
    for _ in range(2):
        assert near.endpoint.copy(copy(*ends, [1, 2], [3, 4])) == 0
    assert np.array_equal(near.pages(), before)


def test_a_peer_that_was_declared_dead_or_never_met_is_not_reached(near):
    assert near.endpoint.copy(copy(Address(FAR.name, 1), NEAR, [0], [0])) == 0
    near.endpoint.disconnect(FAR)
    assert near.endpoint.copy(copy(FAR, NEAR, [0], [0])) == 0
    assert np.array_equal(near.pages(), random_pages(2))


def test_a_peer_with_another_model_type_or_layout_is_refused(near, far):
    for field in SIGNATURE.__struct_fields__:
        card = replace(far.card(), signature=replace(SIGNATURE, **{field: "other"}))
        with pytest.raises(TransportError, match=f"refuses prefill-0, whose {field} is other"):
            near.endpoint.connect(card)


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
def test_it_listens_on_the_nodes_address_alone_and_names_no_shared_memory(near, transport):
    near.endpoint.copy(copy(FAR, NEAR, [0], [0]))
    me = psutil.Process()
    assert {each.laddr.ip for each in me.net_connections()} <= {"127.0.0.1"}
    named = [each.path for each in me.memory_maps() if each.path.startswith("/dev/shm/")]
    assert transport == "cuda" or not any(map(os.path.exists, named))  # torch counts IPC handles in a file
