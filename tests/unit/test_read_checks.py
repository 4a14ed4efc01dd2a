"""The `content` and `zeroing` checks, on memory that a test spoils between two steps."""

import pytest

from cluster.protocol import tags
from cluster.protocol.commands import Chunk, Forward
from cluster.protocol.layout import NO_BLOCK
from cluster.runtime.sim.device import TagDevice
from cluster.worker.executor import Executor
from tests.support.stations import HYBRID, layout_of, request, text

PROMPT = text(30)
TABLES = tuple(tuple(range(first, first + count)) for first, count in ((0, 8), (10, 8), (20, 8), (30, 2)))
FULL, WINDOW, PRIVATE, RING = range(4)


def tag(group, position, tokens=PROMPT):
    stamps = []
    tags.extend_stamps(stamps, tokens)
    return stamps[position] | tags.group_bits(group)


class Run:
    """Request 7, which has run up to position 20 in two steps and been found clean."""

    def __init__(self):
        self.device = TagDevice(layout_of(HYBRID))
        self.device.zero(range(32))
        self._executor = Executor(layout_of(HYBRID), self.device, checks=True)
        self._position = 0
        assert self.step(PROMPT[:19]) + self.step(PROMPT[19:20]) == ()

    def put(self, group, position, value):
        """Returns the block."""
        block = TABLES[group][position // 4 % len(TABLES[group])]
        self.device.pages[block] = page = self.device.pages[block].copy()
        page[position % 4] = value
        return block

    def step(self, tokens=PROMPT[20:21], tables=TABLES, drafts=0):
        chunk = Chunk(1, request(7, PROMPT), self._position, tokens, tables, bool(drafts), drafts, context=())
        self._position += len(tokens) - drafts
        return self._executor.forward(Forward(1, (chunk,))).violations


def where(violations):
    return [(v.check, v.request, v.group, v.block, v.position) for v in violations]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (tags.ZERO, "zeros"),
        (tags.POISON, "poison (never written)"),
        (tags.DAMAGED, "damaged KV"),
        (tag(FULL, 5, (1, *PROMPT[1:])), "another prefix's full KV for position 5"),
        (tag(FULL, 6), "its own full KV for position 6"),
        (tag(WINDOW, 5), "its own window KV for position 5"),
        (12345, "bytes that are no tag (0x3039)"),
    ],
)
def test_a_wrong_slot_in_a_block_that_was_right_before_is_named(value, words):
    run = Run()
    run.put(FULL, 5, value)
    (violation,) = run.step()
    assert where([violation]) == [("content", 7, "full", 1, 5)]
    assert violation.message.endswith(f"slot 1: expected its KV for position 5, found {words}")


@pytest.mark.parametrize(("group", "oldest"), [(FULL, 0), (WINDOW, 11), (PRIVATE, 7), (RING, 15)])
def test_both_ends_of_what_a_group_attends_to_are_checked(group, oldest):
    for position in (oldest, 19):
        run = Run()
        block = run.put(group, position, tags.ZERO)
        assert where(run.step()) == [("content", 7, HYBRID[group].kind, block, position)]


@pytest.mark.parametrize(
    ("group", "position"),
    [(FULL, 21), (FULL, 23), (WINDOW, 10), (WINDOW, 8), (PRIVATE, 6), (PRIVATE, 21), (RING, 14), (RING, 12)],
)
def test_a_masked_slot_may_hold_zeros_but_nothing_foreign(group, position):
    foreign = [tags.POISON, tag(group, position, text(30, first=100)), tag((group + 1) % 4, 3)]
    for value in [tags.ZERO, *foreign]:
        run = Run()
        block = run.put(group, position, value)
        found = [(v.check, v.group, v.block) for v in run.step()]
        assert found == ([("zeroing", HYBRID[group].kind, block)] if value else [])


@pytest.mark.parametrize(("group", "position"), [(WINDOW, 7), (PRIVATE, 3), (FULL, 24)])
def test_a_block_that_attention_does_not_read_may_hold_anything(group, position):
    run = Run()
    run.put(group, position, tags.POISON)
    assert run.step() == ()


def test_an_earlier_lap_of_the_ring_is_wrong_where_it_is_attended_to():
    run = Run()
    run.put(RING, 16, tag(RING, 8))
    assert where(run.step()) == [("content", 7, "ring", 30, 16)]


def test_rejected_drafts_may_stay_under_the_mask():
    run = Run()
    assert run.step((PROMPT[20], 98, 99), drafts=2) == ()
    assert run.device.pages[TABLES[FULL][5]][2] == tag(FULL, 22, (*PROMPT[:21], 98, 99))
    assert run.step(PROMPT[21:22]) == ()


def test_a_table_that_lacks_a_block_of_the_window_is_a_violation():
    def trimmed(entries):
        return (TABLES[FULL], (NO_BLOCK,) * entries + TABLES[WINDOW][entries:], *TABLES[PRIVATE:])

    assert Run().step(tables=trimmed(2)) == ()
    assert where(Run().step(tables=trimmed(3))) == [("content", 7, "window", None, 11)]


def test_a_step_queued_behind_one_that_could_not_run_repeats_its_violation():
    run = Run()
    holed = ((NO_BLOCK, *TABLES[FULL][1:]), *TABLES[WINDOW:])
    found = run.step((*PROMPT[20:21], 98, 99), tables=holed, drafts=2)
    assert where(found) == [("content", 7, "full", None, 0)]
    assert run.step(PROMPT[21:22]) == found
