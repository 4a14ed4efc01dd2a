"""The worker's half of the routed-experts capture. Blocks hold four rows, and hashes are letters."""

import numpy as np
import pytest

from cluster.engine.stores.experts.capture import Capture
from cluster.engine.stores.experts.store import CaptureError, RowStore, Writer
from cluster.engine.stores.experts.updates import Routed, Rows, Share, Update
from cluster.protocol.config import Config
from cluster.protocol.ids import Address
from cluster.protocol.layout import Group
from cluster.protocol.outbox import Outbox
from tests.support.experts import moe_layout, row_array, rows


class Bench:
    def __init__(self, size=8, group=None):
        self.store = RowStore(size, len(rows(0, 4)), Writer())
        self.capture = Capture(moe_layout(4, group), 2, self.store, Outbox(Config(), Address("w")))
        self.op = 0

    def begin(self, *shares, hashes=None, finished=(), generation=0):
        self.op += 1
        self.capture.begin(Update(generation, list(shares), hashes or {}, list(finished)), self.op)
        return self.op

    def consume(self, op, run, positions, rejected=0):
        return self.capture.consume(op, {run: Routed(memoryview(row_array(positions)), rejected)})

    def step(self, *shares, **update):
        outputs = {s.run: Routed(memoryview(row_array(range(s.start, s.start + s.tokens)))) for s in shares}
        return self.capture.consume(self.begin(*shares, **update), outputs)

    def serve(self, run, hashes):
        self.step(Share(run, 0, 4 * len(hashes), None), hashes={run: hashes})
        self.begin(finished=[run])

    def kept(self, generation=0):
        return "".join(key for key in "abcdes" if (generation, key) in self.store)


@pytest.fixture
def bench():
    return Bench()


def test_four_requests_in_turn_leave_what_the_kv_cache_would():
    bench = Bench(size=3)
    for run, hashes in enumerate(["s", "ab", "c", "d"]):
        bench.serve(run, hashes)
    assert bench.kept() == "acd"


def test_rows_gather_into_a_block_one_step_at_a_time(bench):
    for position in range(5):
        emitted = bench.step(Share(1, position, 1, position), hashes={1: "a"} if position == 3 else {})
        assert emitted == {1: Rows(position, rows(position, position + 1))}
    assert bench.store.get((0, "a")) == rows(0, 4)


@pytest.mark.parametrize(("start", "problem"), [(3, "leave a gap"), (1, "overlap")])
def test_rows_must_continue_those_before(bench, start, problem):
    bench.step(Share(1, 0, 2, None))
    with pytest.raises(CaptureError, match=problem):
        bench.step(Share(1, start, 1, None))


def test_a_first_capture_inside_a_block_needs_the_rows_behind_it(bench):
    bench.step(Share(1, 6, 2, None, behind=rows(0, 6)), hashes={1: "ab"})
    assert bench.store.get((0, "a")) + bench.store.get((0, "b")) == rows(0, 8)
    with pytest.raises(CaptureError, match="inside a block"):
        bench.step(Share(2, 6, 2, None))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 2, 1), "int16"), ((2, 1, 3), "int16"), ((2, 1, 2), "uint8")]
)
def test_a_change_of_row_shape_or_type_is_an_error(bench, shape, dtype):
    bench.step(Share(1, 0, 2, None))
    with pytest.raises(CaptureError, match=r"int16 of shape \(1, 2\)"):
        bench.capture.consume(
            bench.begin(Share(1, 2, 2, None)), {1: Routed(memoryview(np.zeros(shape, dtype)))}
        )


def test_no_row_aliases_the_model_buffer_or_a_store_slot():
    bench, buffer = Bench(size=1), row_array(range(6))
    first = bench.capture.consume(bench.begin(Share(1, 0, 6, 0)), {1: Routed(memoryview(buffer))})
    buffer[:] = -1
    bench.step(Share(1, 6, 2, None), hashes={1: "a"})
    stored = bench.store.get((0, "a"))
    assert bench.capture.runs[1].buffer.blocks == {1: rows(4, 8)}
    bench.begin(finished=[1])
    bench.store.put({(0, "b"): rows(9, 13)})
    assert (first[1].data, stored) == (rows(0, 6), rows(0, 4))


@pytest.mark.parametrize(
    ("shares", "finished"),
    [([Share(1, 8, 1, None)], []), ([], []), ([], [1])],
    ids=["before a step's capture", "with no forward pass", "in the finishing message"],
)
def test_a_full_block_waits_for_its_hash(bench, shares, finished):
    bench.step(Share(1, 0, 8, None), hashes={1: "a"})
    buffer = bench.capture.runs[1].buffer
    assert (bench.kept(), list(buffer.blocks)) == ("a", [1])
    bench.begin(*shares, hashes={1: "b"}, finished=finished)
    assert (bench.store.get((0, "b")), buffer.blocks) == (rows(4, 8), {})


def test_a_finished_request_makes_room_for_the_same_step():
    bench = Bench(size=1)
    bench.step(Share(1, 0, 4, None), hashes={1: "a"})
    bench.step(Share(2, 0, 4, None), hashes={2: "b"}, finished=[1])
    assert bench.kept() == "b"


def test_a_request_reads_a_block_that_another_produced_in_the_same_step(bench):
    emitted = bench.step(Share(1, 4, 1, 0), Share(2, 0, 4, None), hashes={1: "a", 2: "a"})
    assert emitted == {1: Rows(0, rows(0, 5))}


def test_rows_already_emitted_are_not_read_again(bench):
    bench.step(Share(1, 0, 7, 0), hashes={1: "a"})
    bench.store.get = None  # any read would fail
    assert bench.step(Share(1, 7, 1, 7)) == {1: Rows(7, rows(7, 8))}


@pytest.mark.parametrize(("hashes", "problem"), [({1: "a"}, "not in the store"), ({}, "neither rows nor")])
def test_a_cached_prefix_with_missing_rows_is_an_error(bench, hashes, problem):
    with pytest.raises(CaptureError, match=problem):
        bench.step(Share(1, 4, 1, 0), hashes=hashes)


@pytest.mark.parametrize("start", [0, 3, 5, 7, 10])
def test_only_the_step_that_samples_emits_stored_blocks_and_tail_together(bench, start):
    assert bench.step(Share(1, 0, 9, start, sample=False), hashes={1: "ab"}) == {}
    assert bench.step(Share(1, 9, 1, start)) == {1: Rows(start, rows(start, 10))}


def test_a_step_planned_before_a_rejection_is_mapped_back(bench):
    bench.step(Share(1, 0, 1, 0))
    first, second = bench.begin(Share(1, 1, 4, 1, drafts=3)), bench.begin(Share(1, 5, 2, 1, drafts=1))
    assert bench.consume(first, 1, [1, 2, 99, 99], rejected=2) == {1: Rows(1, rows(1, 3))}
    third = bench.begin(Share(1, 5, 1, 3), hashes={1: "a"})
    assert bench.consume(second, 1, [3, 99], rejected=1) == {1: Rows(3, rows(3, 4))}
    assert bench.consume(third, 1, [4]) == {1: Rows(4, rows(4, 5))}
    assert bench.store.get((0, "a")) == rows(0, 4)


@pytest.mark.parametrize("rejected", [-1, 3])
def test_a_rejected_count_out_of_range_is_an_error(bench, rejected):
    with pytest.raises(CaptureError, match="out of 2 drafts"):
        bench.consume(bench.begin(Share(1, 0, 3, 0, drafts=2)), 1, range(3), rejected)


def test_outputs_are_consumed_in_order_and_no_more_are_pending_than_steps_in_flight(bench):
    bench.begin(Share(1, 0, 4, None), hashes={1: "a"})
    second = bench.begin(Share(1, 4, 1, None))
    assert bench.kept() == ""
    with pytest.raises(CaptureError, match="2 outputs pending"):
        bench.begin(Share(1, 5, 1, None))
    with pytest.raises(CaptureError, match="consumed before step 1"):
        bench.consume(second, 1, [4])


def test_a_finished_request_is_torn_down_after_its_last_pending_output(bench):
    first, second = bench.begin(Share(1, 0, 3, 0)), bench.begin(Share(1, 3, 1, 0), hashes={1: "a"})
    bench.begin(finished=[1])
    assert bench.consume(first, 1, range(3)) == {}
    assert bench.store.pins and bench.capture.runs
    assert bench.consume(second, 1, [3]) == {}
    assert not bench.store.pins and not bench.capture.runs
    assert bench.store.get((0, "a")) == rows(0, 4)


def test_padding_rows_are_ignored_but_too_few_rows_are_an_error(bench):
    assert bench.consume(bench.begin(Share(1, 0, 2, 0)), 1, [0, 1, 99, 99]) == {1: Rows(0, rows(0, 2))}
    with pytest.raises(CaptureError, match="gave only 1 rows"):
        bench.consume(bench.begin(Share(1, 2, 2, 2)), 1, [2])


def test_a_warm_up_step_captures_nothing(bench):
    real = bench.begin(Share(1, 0, 4, 0), hashes={1: "a"})
    assert (bench.consume(real + 1, 1, [99] * 4), bench.kept()) == ({}, "")
    assert bench.consume(real, 1, range(4)) == {1: Rows(0, rows(0, 4))}


def test_the_generation_is_part_of_every_key_and_never_goes_back(bench):
    old = bench.begin(Share(1, 0, 4, None), hashes={1: "a"})
    new = bench.begin(Share(2, 4, 1, 0), hashes={2: "a"}, finished=[1], generation=1)
    bench.consume(old, 1, range(4))
    assert (bench.kept(0), bench.kept(1)) == ("a", "")
    with pytest.raises(CaptureError, match="not in the store"):
        bench.consume(new, 2, [4])
    with pytest.raises(CaptureError, match="goes back from 1 to 0"):
        bench.begin()


def test_a_request_cannot_run_and_finish_in_one_step(bench):
    with pytest.raises(CaptureError, match="runs and finishes"):
        bench.begin(Share(1, 0, 4, 0), finished=[1])


def test_the_scheduler_cannot_be_ahead_of_what_was_emitted(bench):
    bench.step(Share(1, 0, 4, 0))
    with pytest.raises(CaptureError, match="up to 5, ahead of the 4"):
        bench.begin(Share(1, 4, 1, 5))


def test_rows_outgrow_the_store_only_where_no_full_group_holds_their_blocks():
    share, hashes = Share(1, 0, 13, 0, sample=False), {1: "abc"}
    with pytest.raises(CaptureError, match="do not fit"):
        Bench(size=2).step(share, hashes=hashes)
    bench = Bench(size=2, group=Group("window", 2))
    bench.step(share, hashes=hashes)
    assert (bench.step(Share(1, 13, 1, 0)), bench.kept()) == ({1: Rows(0, rows(0, 14))}, "ab")
