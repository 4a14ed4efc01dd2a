"""The `race` check, on spelled-out histories. Each racy one has an ordered twin."""

import pytest
from msgspec.structs import replace

from cluster.check.race import RaceCheck
from cluster.protocol.commands import Copy, PeerWrite, PeerWriteEnded, Send, Zero
from cluster.protocol.events import ComputeDone, CopyDone, Received
from cluster.protocol.ids import Address, Memory, TransferId
from cluster.protocol.messages import PeerDied, PushDone, PushRequest
from tests.support.histories import ME, PEER, REQUEST, confirmation, findings, forward, granted, stepped
from tests.support.stations import FULL, PRIVATE, RING, WINDOW, layout_of

POOL, HOST, THEIRS = Memory(ME), Memory(ME, "host"), Memory(PEER)
FIRST = TransferId(ME, 1)
COPIED = CopyDone(FIRST, True, 1)


def copy(number, source, source_block, target, target_block, op=None):
    return Copy(
        transfer=TransferId(ME, number),
        request=8,
        source=source,
        target=target,
        source_blocks=(source_block,),
        target_blocks=(target_block,),
        op=op,
    )


def load(block, number=1, op=None):
    return copy(number, THEIRS, 40, POOL, block, op)


def store(block, number=1, slot=0):
    return copy(number, POOL, block, HOST, slot)


def zero(op, block):
    return Zero(op, (block,), ((9, 0),))


def push(block):
    return Send(PEER, PushRequest(load=FIRST, request=REQUEST, targets=({0: block},)))


def races(*history, group=FULL):
    return findings(RaceCheck(layout_of((group,)), ME), history)


@pytest.mark.parametrize(
    ("first", "its_end", "second"),
    [
        pytest.param(zero(1, 2), ComputeDone(1), load(2), id="load under zeroing"),
        pytest.param(load(2), COPIED, zero(1, 2), id="zeroing under a load"),
        pytest.param(load(2), CopyDone(FIRST, False, 0), load(2, 2), id="two loads"),
        pytest.param(load(0), COPIED, forward(1, 8, 1), id="attention under a load"),
        pytest.param(forward(1, 8, 1), stepped(1, 5), load(0), id="load under attention"),
        pytest.param(forward(1, 8, 4), stepped(1, 5), store(2), id="store of a block being computed"),
        pytest.param(store(2), COPIED, zero(1, 2), id="reuse under a store"),
        pytest.param(store(2), COPIED, copy(2, HOST, 0, POOL, 3), id="load of a slot being stored"),
        pytest.param(load(2, op=1), ComputeDone(1), store(2, 2), id="store under a synchronous load"),
        pytest.param(push(2), Received(PEER, PushDone(load=FIRST, ok=False)), zero(1, 2), id="push"),
        pytest.param(push(2), Received(PEER, PeerDied(PEER)), zero(1, 2), id="push from the dead"),
    ],
)
def test_two_operations_race_unless_the_first_was_seen_to_end(first, its_end, second):
    assert [violation.check for violation in races(first, second)] == ["race"]
    assert races(first, its_end, second) == []


@pytest.mark.parametrize(
    "history",
    [
        pytest.param([zero(1, 2), load(2, op=2), forward(3, 8, 1)], id="one lane"),
        pytest.param([zero(1, 2), load(3)], id="other blocks"),
        pytest.param([store(1), forward(1, 8, 1), store(1, 2, slot=1)], id="readers only"),
        pytest.param([store(3, slot=2), zero(1, 2)], id="a slot and a block of one number"),
        pytest.param([load(2), zero(1, 40)], id="a peer's block of the same number"),
        pytest.param([load(3), forward(1, 8, 4)], id="a block past the step's end"),
    ],
)
def test_operations_that_cannot_disturb_each_other_do_not_race(history):
    assert races(*history) == []


def test_only_its_own_end_orders_an_operation():
    other_life = Received(PEER, PeerDied(Address("peer", 1)))
    assert races(push(2), other_life, CopyDone(TransferId(ME, 2), True, 1), zero(1, 2))


def test_a_violation_names_the_block_both_operations_and_what_wrote_it_before():
    (violation,) = races(forward(1, 8, 1), stepped(1, 5), zero(2, 2), load(2))
    assert (violation.request, violation.group, violation.block) == (8, "full", 2)
    assert violation.history == (
        "the forward pass (op 1) of request 7",
        "zeroing (op 2) for request 9",
        "load me/1 from peer for request 8",
    )
    assert "by load me/1 from peer for request 8 while zeroing (op 2) for request 9 may" in violation.message


def test_a_step_touches_its_window_and_nothing_below_it():
    assert [bool(races(forward(1, 16, 1), load(block), group=WINDOW)) for block in (0, 1)] == [False, True]


def test_a_step_writes_its_whole_ring_and_a_replay_its_private_window():
    assert races(forward(1, 16, 1, ((0, 1),)), store(1), group=RING)
    assert races(forward(1, 16, 1, replay=True), store(1), group=PRIVATE)
    assert not races(forward(1, 16, 1), store(1), group=PRIVATE)


@pytest.mark.parametrize(
    ("sampled", "racy"), [((5, 5, 5), False), ((5,), True)], ids=["accepted", "rejected"]
)
def test_a_step_planned_past_drafts_writes_where_their_fate_puts_it(sampled, racy):
    history = [forward(1, 5, 3, drafts=2), forward(2, 8, 1, unsure=2), stepped(1, *sampled), store(1)]
    assert bool(races(*history)) == racy


@pytest.mark.parametrize(
    ("before", "after", "held", "racy"),
    [(1, 3, True, False), (3, 1, True, True), (3, 1, False, False)],
    ids=["written before the grant", "written under it", "written under it, but refused"],
)
def test_a_peers_read_counts_once_its_lease_is_confirmed(before, after, held, racy):
    found = races(zero(1, before), ComputeDone(1), granted((0, 1)), zero(2, after), *confirmation(1, held))
    assert [(violation.request, violation.block) for violation in found] == [(7, 1)] * racy


def test_a_write_that_has_not_ended_at_the_grant_races_with_the_peers_read():
    assert races(zero(1, 1), granted((0, 1)), ComputeDone(1), *confirmation(1, True))


def test_copies_of_different_layers_of_a_block_do_not_race():
    first, second = replace(load(1), layers=0b01), replace(load(1, number=2), layers=0b10)
    assert not races(first, second)
    assert races(first, replace(second, layers=0b11))


def test_a_peers_write_races_until_it_has_ended():
    write = copy(1, Memory(PEER), 0, Memory(ME), 1)
    assert races(PeerWrite(write), zero(1, 1))
    assert not races(PeerWrite(write), PeerWriteEnded(write.transfer), zero(1, 1))


@pytest.mark.parametrize(("start", "is_race"), [(9, False), (8, True), (7, True)])
def test_with_partial_hits_a_step_may_only_append_to_a_block_that_is_being_stored(start, is_race):
    history = [replace(store(2), request=REQUEST.id), forward(1, start, 2)]
    for order in history, history[::-1]:
        check = RaceCheck(replace(layout_of((FULL,)), partial_hits=True), ME)
        assert bool(findings(check, order)) == is_race
