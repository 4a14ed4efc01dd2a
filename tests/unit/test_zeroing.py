"""Exactly the blocks that an asynchronous load writes are left out of zeroing.

Unless a test says otherwise, 24 tokens are loaded into blocks of 4, and token 24 runs next.
"""

from itertools import product

import pytest

from cluster.engine.connector import Connector, Offer
from cluster.protocol.commands import Copy, Zero
from cluster.protocol.events import CopyDone
from cluster.protocol.ids import Memory
from tests.support.stations import (
    FULL,
    HYBRID,
    PRIVATE,
    RING,
    WINDOW,
    Pair,
    Station,
    reference,
    request,
    text,
)

PROMPT = text(24)
LAYOUTS = {
    "full": (FULL,),
    "window": (WINDOW,),
    "private": (FULL, PRIVATE),
    "ring": (FULL, RING),
    "all": HYBRID,
}

# By local hit: the fresh table entries that hold loaded positions. Token 24 attends to 15... in the window
# and to 11... in the private window, which so reaches below a hit of 16.
LOADABLE = {
    0: {"full": {0, 1, 2, 3, 4, 5}, "window": {3, 4, 5}, "private_window": {2, 3, 4, 5}, "ring": {0, 1}},
    16: {"full": {4, 5}, "window": {4, 5}, "private_window": {2, 3, 4, 5}, "ring": {0, 1}},
}
PAST_THE_LOAD = {"full": {6}, "window": {6}, "private_window": {6}, "ring": set()}


def outside_connector(handoff, synchronous, carries_private):
    """A user's connector, which loads request 2 from that hand-off's blocks."""

    class Outside(Connector):
        def offer(self, seq, hit):
            return Offer(handoff.tokens, synchronous) if seq.request.id == 2 else None

        def loaded_groups(self, seq):
            return frozenset(range(len(handoff.tables))) if carries_private else super().loaded_groups(seq)

        def admitted(self, seq, load):
            if load:
                self.load = load
                copy = Copy(
                    transfer=load.id,
                    request=2,
                    source=Memory(handoff.lease.issuer),
                    target=Memory(self.out.me),
                    source_blocks=tuple(handoff.tables[page.group][page.entry] for page in load.pages),
                    target_blocks=tuple(page.block for page in load.pages),
                    op=self.out.next_op() if synchronous else None,
                )
                self.out.emit(copy)

        def on_event(self, event):
            if isinstance(event, CopyDone):
                self.node.loads.end(self.load)
            return isinstance(event, CopyDone)

    return Outside


def check_admission(station, seq, groups, hit, synchronous, carries_private):
    """Compare what was zeroed, loaded and replayed with the tables above."""
    zeroed, loaded = [], []
    for group, table in zip(groups, seq.tables, strict=True):
        carried = carries_private or group.kind in ("full", "window")
        loadable = [table[entry] for entry in LOADABLE[hit][group.kind]]
        loaded += loadable if carried else []
        zeroed += loadable if synchronous or not carried else []
        zeroed += [table[entry] for entry in PAST_THE_LOAD[group.kind]]
    assert station.zeroed() == sorted(zeroed)
    (copy,) = station.issued(Copy)
    assert sorted(copy.target_blocks) == sorted(loaded)
    assert (copy.op is not None) == synchronous
    assert station.commands.index(station.issued(Zero)[0]) < station.commands.index(copy)


def check_finish(station, groups, carries_private):
    first, *later = station.chunks(2)
    assert first.start == 24
    assert first.replay == (not carries_private and bool({PRIVATE, RING} & set(groups)))
    assert not any(chunk.replay for chunk in later)
    assert station.tokens(2) == reference(PROMPT, 4)[1:]


def prime(station, hit):
    """Leave exactly the prompt's first `hit` tokens in the prefix cache."""
    station.node.kv.pool.evict_idle()
    if hit:
        station.serve(request(1, PROMPT[: hit + 1], 1))
    station.commands.clear()


@pytest.mark.parametrize("hit", [0, 16], ids=["no hit", "partial hit"])
@pytest.mark.parametrize("carries_private", [False, True], ids=["shared groups", "every group"])
@pytest.mark.parametrize("synchronous", [False, True], ids=["asynchronous", "synchronous"])
@pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)
def test_only_what_an_asynchronous_load_writes_is_exempt(groups, synchronous, carries_private, hit):
    donor = Pair(groups)
    attempt, handoff = donor.lease(2, PROMPT)
    station = Station(groups=groups, parts=[outside_connector(handoff, synchronous, carries_private)])
    station.memories = donor.prefill.memories | station.memories
    prime(station, hit)
    check_admission(station, station.submit(attempt), groups, hit, synchronous, carries_private)
    station.run()
    check_finish(station, groups, carries_private)
    assert not station.holdings()


@pytest.mark.parametrize("hit", [0, 16], ids=["no hit", "partial hit"])
@pytest.mark.parametrize("synchronous", [False, True], ids=["asynchronous tier", "synchronous tier"])
@pytest.mark.parametrize(
    ("tier_first", "stored", "from_peer"),
    [(False, True, True), (True, True, False), (True, False, True)],
    ids=["peer asked first", "tier asked first", "empty tier asked first"],
)
@pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)
def test_a_chain_answers_for_the_connector_it_chose(groups, tier_first, stored, from_peer, synchronous, hit):
    pair = Pair(groups, offload={"blocks": 32, "first": tier_first, "synchronous": synchronous})
    if stored:
        pair.decode.serve(request(0, PROMPT, 1))
    prime(pair.decode, hit)
    seq = pair.pull(2, PROMPT)
    check_admission(pair.decode, seq, groups, hit, synchronous and not from_peer, from_peer)
    assert pair.decode.issued(Copy)[0].source.tier == ("pool" if from_peer else "host")
    pair.run()
    check_finish(pair.decode, groups, from_peer)
    assert not pair.holdings()


def test_a_chain_chooses_again_for_each_request():
    pair = Pair(HYBRID, offload={"blocks": 32, "first": True})
    pair.decode.serve(request(0, PROMPT, 1))
    prime(pair.decode, 0)
    pair.pull(1, PROMPT)
    pair.pull(2, text(24, first=100))
    assert [len(copy.target_blocks) for copy in pair.decode.issued(Copy)] == [6 + 3, 6 + 3 + 4 + 2]
    pair.run()
    assert [pair.decode.chunks(number)[0].replay for number in (1, 2)] == [True, False]


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_hand_off_of_any_length_exempts_just_the_blocks_that_hold_its_positions(mode):
    for length, hit in product(range(9, 22), (0, 8)):
        pair = Pair(HYBRID, transfer__mode=mode)
        prime(pair.decode, hit)
        seq = getattr(pair, mode)(2, text(length))
        full, window, private, ring = seq.tables
        exempt = {
            *[full[position // 4] for position in range(hit, length)],
            *[window[position // 4] for position in range(max(hit, length - 9), length)],
            *[private[position // 4] for position in range(max(0, length - 13), length)],
            *ring,
        }
        reserved = {table[length // 4] for table in (full, window, private)}
        assert pair.decode.zeroed() == sorted(reserved - exempt)
        counters = pair.decode.node.counters
        assert sum(counters[f"zeroing.{group.kind}.exempt"] for group in HYBRID) == len(exempt)
        pair.run()
        assert pair.tokens(2) == reference(text(length), 4)


def test_zeroed_and_exempt_blocks_are_counted_by_group():
    pair = Pair(HYBRID)
    pair.pull(2, PROMPT)
    pair.pull(3, text(24, first=100))
    assert {name: count for name, count in pair.decode.node.counters.items() if "zeroing" in name} == {
        "zeroing.full.exempt": 12,
        "zeroing.window.exempt": 6,
        "zeroing.private_window.exempt": 8,
        "zeroing.ring.exempt": 4,
        "zeroing.full.zeroed": 2,
        "zeroing.window.zeroed": 2,
        "zeroing.private_window.zeroed": 2,
    }
    assert pair.decode.issued(Zero)[0].owners == ((2, 0), (2, 1), (2, 2))


def test_blocks_allocated_after_a_load_are_zeroed():
    pair = Pair(HYBRID)
    pair.pull(2, PROMPT, max_tokens=10)
    pair.decode.commands.clear()
    pair.run()
    full, window, private, _ = pair.decode.chunks(2)[-1].tables
    assert pair.decode.zeroed() == sorted([*full[7:9], *window[7:9], *private[7:9]])


def test_a_local_hit_replays_the_private_groups_into_zeroed_blocks():
    station = Station(groups=HYBRID)
    prime(station, 16)
    full, window, private, ring = station.submit(request(2, PROMPT)).tables
    assert station.zeroed() == sorted([*full[4:], *window[4:], *private, *ring])
    assert (station.chunks(2)[0].start, station.chunks(2)[0].replay) == (16, True)
    station.run()
    assert station.tokens(2) == reference(PROMPT, 4)


def test_a_start_from_the_first_token_replays_nothing():
    station = Station(groups=HYBRID)
    station.serve(request(1, PROMPT))
    assert not any(chunk.replay for chunk in station.chunks(1))


def test_after_a_whole_local_hit_only_the_private_groups_are_pulled():
    pair = Pair(HYBRID)
    pair.decode.serve(request(1, PROMPT, 2))
    pair.decode.commands.clear()
    _, _, private, ring = pair.pull(2, PROMPT).tables
    assert pair.decode.issued(Copy)[0].target_blocks == (*private[2:6], *ring)
    pair.run()
    check_finish(pair.decode, HYBRID, carries_private=True)
