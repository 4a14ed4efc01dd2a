"""The push hand-off: the decode worker allocates, and the prefill worker writes as it computes."""

import pytest

from cluster.protocol.commands import Copy
from cluster.protocol.messages import Abort, Anomaly, Fail, PeerDied, PushDone, PushRequest
from tests.support.stations import FULL, HYBRID, Pair, reference, request, text

PROMPT = text(18)


def pushing_pair(groups=(FULL,), **settings):
    return Pair(groups, transfer__mode="push", engine__max_batched_tokens=6, **settings)


def test_nothing_is_computed_until_the_decode_worker_has_blocks():
    pair = pushing_pair(engine__blocks=6)
    pair.decode.submit(request(0, text(6, first=100), 1))
    seq = pair.push(1, PROMPT)
    assert not pair.decode.sent(PushRequest)
    pair.decode.run()
    assert pair.decode.sent(PushRequest)[0].targets == (dict(enumerate(seq.tables[0])),)


def test_blocks_are_written_as_they_complete_and_the_tail_and_private_groups_last():
    pair = pushing_pair(HYBRID)
    full, window, private, ring = pair.push(1, PROMPT).tables
    written = []
    for _ in range(3):
        pair.prefill.commands.clear()
        pair.prefill.step()
        written.append([set(copy.target_blocks) for copy in pair.prefill.issued(Copy)])
    assert written == [
        [{full[0]}],
        [{full[1], full[2], window[2]}],
        [{full[3], window[3]}, {full[4], window[4], *private[1:], *ring}],
    ]
    pair.run()
    assert (pair.decode.chunks(1)[0].start, pair.decode.chunks(1)[0].replay) == (18, False)
    assert (pair.prefill.outputs(1), pair.decode.tokens(1)) == ([], reference(PROMPT, 4))
    assert not pair.holdings()


def test_the_completion_waits_for_the_last_copy_whose_source_stays_held():
    pair = pushing_pair()
    pair.push(1, PROMPT)
    while pair.prefill.lane:
        pair.prefill.step()
    *earlier, last = [pair.prefill.copy() for _ in list(pair.prefill.copies)]
    pair.prefill.give(last, *earlier[1:])
    assert (pair.prefill.sent(PushDone), pair.prefill.node.blocks_in_use) == ([], 1)
    pair.prefill.give(earlier[0])
    assert [done.ok for done in pair.prefill.sent(PushDone)] == [True]


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_local_hit_on_either_side_shifts_no_block(side):
    pair = pushing_pair(HYBRID)
    getattr(pair, side).serve(request(0, PROMPT[:13], 1))
    pair.push(1, PROMPT)
    pair.run()
    admission = pair.decode.outputs(1)[0].admission
    assert (admission.prefix_hit, admission.decode_prefix_hit) == ((12, 0) if side == "prefill" else (0, 12))
    assert pair.tokens(1) == reference(PROMPT, 4)


@pytest.mark.parametrize("ending", ["acknowledged", "writer dead"])
def test_an_aborted_destination_is_held_until_no_write_can_come(ending):
    pair = pushing_pair()
    pair.push(1, PROMPT)
    pair.prefill.step()
    pair.decode.tell(Abort(1))
    for _ in range(40):  # no timeout ends it: a copy is still on its way
        pair.decode.tick()
        pair.talk()
    assert (pair.decode.finishes(1), pair.decode.holdings()) == (["abort"], {"blocks": 5, "pushes": 1})
    if ending == "acknowledged":
        pair.run()
        assert (len(pair.prefill.issued(Copy)), pair.prefill.holdings()) == (1, {})
    else:
        pair.decode.tell(PeerDied(pair.prefill.me))
    assert (pair.decode.tokens(1), pair.decode.holdings()) == ([], {})


def test_a_request_whose_writer_dies_is_computed_here():
    pair = pushing_pair()
    pair.push(1, PROMPT)
    pair.decode.tell(PeerDied(pair.prefill.me))
    pair.decode.run()
    assert (pair.decode.tokens(1), pair.decode.holdings()) == (reference(PROMPT, 4), {})


def test_a_writer_stops_when_its_reader_dies_and_ignores_its_late_requests():
    pair = pushing_pair()
    pair.push(1, PROMPT)
    pair.prefill.step()
    pair.prefill.tell(PeerDied(pair.decode.me))
    pair.push(2, text(8, first=100))
    pair.prefill.run()
    assert (len(pair.prefill.issued(Copy)), pair.prefill.holdings()) == (1, {})


def test_a_lost_completion_is_repeated_until_it_is_acknowledged():
    pair = pushing_pair()
    pair.push(1, PROMPT)
    pair.prefill.run()
    pair.decode.tick()
    pair.decode.deliver_to(pair.prefill)
    assert [done.resend for done in pair.prefill.sent(PushDone)] == [False, True]
    pair.decode.tell(pair.prefill.sent(PushDone)[1], pair.prefill.me)
    pair.decode.deliver_to(pair.prefill)
    pair.decode.run()
    assert (pair.tokens(1), pair.holdings(), pair.decode.sent(Anomaly)) == (reference(PROMPT, 4), {}, [])


def test_a_first_token_that_stops_the_request_is_no_failed_load():
    pair = pushing_pair(transfer__on_failure="fail")
    pair.push(1, PROMPT, stop_tokens=tuple(reference(PROMPT, 1)))
    pair.run()
    assert (pair.tokens(1), pair.decode.finishes(1), pair.holdings()) == (reference(PROMPT, 1), ["stop"], {})


def test_an_error_on_the_writer_ends_the_request_with_that_error():
    pair = pushing_pair()
    pair.push(1, PROMPT)
    pair.prefill.tell(Fail(1))
    pair.run()
    assert [output.error for output in pair.decode.outputs(1)] == ["injected error on prefill-0"]
    assert not pair.holdings()


def test_a_writer_that_awaits_its_acknowledgement_is_still_waiting_and_not_leaking():
    pair = pushing_pair()
    pair.push(1, PROMPT)
    pair.prefill.run()
    pair.prefill.tick(3)
    assert pair.prefill.holdings() == {"pushes": 1}
    assert pair.prefill.node.has_timers
    pair.run()
    pair.prefill.tick()
    assert not pair.prefill.node.has_timers
