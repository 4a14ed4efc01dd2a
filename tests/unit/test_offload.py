"""The offload tier stores only what was computed."""

import pytest

from cluster.protocol.commands import Copy
from cluster.protocol.messages import Abort, Evict, Fail, Reset
from tests.support.stations import Pair, Station, reference, request, text

PROMPT = text(16)


def tiered(**settings):
    """It has no prefix cache, so every hit is the tier's."""
    return Station(**{"offload__blocks": 16, "engine__prefix_cache": False} | settings)


def stored(station):
    return sum(len(copy.source_blocks) for copy in station.issued(Copy) if copy.target.tier == "host")


def loaded_by(station, prompt):
    station.serve(request(9, prompt))
    assert (station.tokens(9), station.holdings()) == (reference(prompt, 4), {})
    return station.outputs(9)[0].admission.offload_hit


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("message", [Fail(1), Abort(1)], ids=["error", "abort"])
def test_a_request_ended_after_six_of_sixteen_tokens_stores_one_block(message, steps_in_flight):
    station = tiered(engine__max_batched_tokens=6, engine__steps_in_flight=steps_in_flight)
    station.submit(request(1, PROMPT))
    station.step()
    station.tell(message)
    station.run()
    assert stored(station) == 1
    assert loaded_by(station, PROMPT) == 4


@pytest.mark.parametrize(("generated", "blocks"), [(1, 3), (2, 3), (3, 4), (6, 4), (7, 5)])
@pytest.mark.parametrize("finish", ["length", "abort", "error"])
def test_the_last_sampled_token_is_never_stored(finish, generated, blocks):
    station = tiered()
    station.submit(request(1, text(14), generated if finish == "length" else 20))
    for _ in range(generated):
        station.step()
    station.tell(Fail(1) if finish == "error" else Abort(1))
    station.run()
    assert (station.finishes(1), len(station.tokens(1)), stored(station)) == ([finish], generated, blocks)


def test_a_stop_token_is_not_stored_though_a_step_in_flight_computes_it():
    prompt, station = text(15), tiered()
    station.serve(request(1, prompt, 9, stop_tokens=tuple(reference(prompt, 1))))
    assert [chunk.start for chunk in station.chunks(1)] == [0, 15]
    assert (station.finishes(1), stored(station)) == (["stop"], 3)


def test_a_failed_load_under_policy_fail_stores_nothing():
    pair = Pair(offload__blocks=16, transfer__on_failure="fail")
    pair.pull(1, PROMPT)
    pair.decode.give(pair.decode.copy(2))
    pair.run()
    assert (pair.decode.finishes(1), stored(pair.decode)) == (["error"], 0)


def test_a_request_that_restarts_stores_from_its_first_block_again():
    station = tiered(engine__max_batched_tokens=8, engine__steps_in_flight=1)
    station.submit(request(1, PROMPT))
    station.step()
    station.give(station.copy())
    station.tell(Reset())
    station.run()
    assert stored(station) == 2 + 4
    assert loaded_by(station, (*PROMPT, 1)) == 16


def test_a_block_is_not_reused_while_a_store_reads_it():
    station = tiered(engine__blocks=5)
    station.submit(request(1, PROMPT, 1))
    station.step()
    station.submit(request(2, text(8, first=100), 1))
    assert (station.finishes(1), station.chunks(2)) == (["length"], [])
    station.give(station.copy())
    assert station.chunks(2)


def test_a_block_is_no_hit_until_its_store_has_ended():
    station = tiered()
    station.submit(request(1, PROMPT, 1))
    station.step()
    station.submit(request(2, PROMPT, 1))
    station.step()
    assert (station.chunks(2)[0].start, stored(station)) == (0, 4)


def test_a_store_that_fails_keeps_only_the_blocks_that_arrived():
    station = tiered()
    station.submit(request(1, PROMPT, 1))
    station.step()
    station.give(station.copy(2))
    assert loaded_by(station, PROMPT) == 8


def test_a_full_tier_loses_the_end_of_a_prefix_before_its_start():
    station = tiered(offload__blocks=5)
    station.serve(request(1, PROMPT, 1))
    station.serve(request(2, text(12, first=100), 1))
    assert loaded_by(station, PROMPT) == 8


@pytest.mark.parametrize("message", [Evict(), Reset()], ids=["evict", "reset"])
def test_the_tier_can_be_emptied(message):
    station = tiered()
    station.serve(request(1, PROMPT, 1))
    station.tell(message)
    assert loaded_by(station, PROMPT) == 0


def test_a_store_that_ends_after_a_reset_is_never_served():
    station = tiered()
    station.submit(request(1, PROMPT, 1))
    station.step()
    station.tell(Reset())
    station.run()
    assert loaded_by(station, PROMPT) == 0


def test_a_load_from_the_tier_is_no_hand_off_time():
    station = tiered()
    station.serve(request(1, PROMPT, 1))
    station.submit(request(2, PROMPT))
    station.now_ns = 500
    station.run()
    admission = station.outputs(2)[0].admission
    assert (admission.offload_hit, admission.transfer_ns) == (12, 0)
