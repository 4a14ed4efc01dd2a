"""What the prefix cache serves, for each kind of group, and what it forgets."""

from itertools import compress, product

import pytest

from cluster.engine.kv.groups import WindowManager
from cluster.engine.sequence import Sequence
from cluster.protocol.config import Engine
from cluster.protocol.layout import NO_BLOCK, Group
from cluster.protocol.messages import Evict, Reset, Submit
from tests.support.stations import FULL, HYBRID, RING, WINDOW, Pair, Station, reference, request, text

PROMPT = text(26)


def hit_of(station, prompt):
    station.serve(request(9, prompt))
    assert (station.tokens(9), station.holdings()) == (reference(prompt, 4), {})
    return station.chunks(9)[0].start


@pytest.mark.parametrize(
    ("prompt", "hit"),
    [(PROMPT, 24), (PROMPT[:24], 20), (PROMPT[:25], 24), ((*PROMPT[:11], 1, 2, 3), 8), (PROMPT[4:], 0)],
    ids=["same", "one token is left to run", "just past a block", "diverging", "same blocks, other prefix"],
)
@pytest.mark.parametrize("groups", [(FULL,), (WINDOW,), HYBRID], ids=["full", "window", "hybrid"])
def test_a_hit_is_the_whole_blocks_of_the_shared_prefix(groups, prompt, hit):
    station = Station(groups=groups)
    station.serve(request(1, PROMPT, 1))
    assert hit_of(station, prompt) == hit


@pytest.mark.parametrize("settings", [{"groups": (RING,)}, {"engine__prefix_cache": False}])
def test_nothing_is_served_without_a_prefix_cache_or_a_cacheable_group(settings):
    station = Station(**settings)
    station.serve(request(1, PROMPT, 1))
    assert hit_of(station, PROMPT) == 0


def test_generated_tokens_serve_the_next_turn():
    station = Station()
    station.serve(request(1, text(6), 7))
    assert hit_of(station, (*text(6), *station.tokens(1), 1)) == 12


@pytest.mark.parametrize("window", [1, 2, 4, 5, 6, 9, 40])
def test_a_window_hit_is_the_longest_whose_whole_window_is_cached(window):
    manager = WindowManager(0, Group("window", window), Engine(block_size=4))
    for present, have in product(product([False, True], repeat=6), (0, 2)):
        cached = {(0, entry) for entry in range(6) if present[entry]}
        usable = [
            blocks
            for blocks in range(have, 7)
            if all(present[p // 4] for p in range(max(4 * have, 4 * blocks - window + 1), 4 * blocks))
        ]
        assert manager.longest_hit(cached, list(range(6)), have, 6) == max(usable)


@pytest.mark.parametrize("other", [Group("recurrent"), Group("window", 7)], ids=lambda group: group.kind)
def test_a_hit_is_the_longest_at_which_every_window_is_cached(other):
    kv = Station(groups=(Group("window", 9), other)).node.kv
    seq = Sequence(Submit(request=request(1, text(17))), 0)
    kv.refresh_hashes(seq)
    keys = list(product(range(2), seq.hashes))
    for present in product([False, True], repeat=len(keys)):
        cached = set(compress(keys, present))
        usable = [
            tokens
            for tokens in range(0, 17, 4)
            if all((m.number, seq.hashes[n]) in cached for m in kv.managers for n in m.needed(tokens, tokens))
        ]
        assert kv.longest_hit(seq, cached) == max(usable)


def test_a_hit_needs_every_cacheable_group():
    pair = Pair((FULL, WINDOW))
    pair.pull(1, PROMPT)  # brings every full block, but window blocks only from position 16
    pair.run()
    assert hit_of(pair.decode, PROMPT[:17]) == 0


def test_windows_give_back_the_blocks_that_they_have_left():
    station = Station(groups=HYBRID, engine__steps_in_flight=1)
    seq = station.submit(request(1, text(3), 40))
    for computed in range(3, 42):
        station.step()
        held = [[entry for entry, block in enumerate(table) if block != NO_BLOCK] for table in seq.tables]
        windows = [sorted({p // 4 for p in range(max(0, computed - back), computed + 1)}) for back in (9, 13)]
        assert held == [list(range(computed // 4 + 1)), *windows, [0, 1]]
        assert station.node.blocks_in_use == sum(map(len, held))


def test_a_cached_prompt_loses_its_end_before_its_start():
    station = Station(engine__blocks=8)
    station.serve(request(1, PROMPT, 1))
    station.serve(request(2, text(16, first=100), 1))
    assert hit_of(station, PROMPT) == 16


def test_eviction_spares_only_what_a_request_holds():
    station = Station()
    station.serve(request(1, PROMPT, 1))
    station.submit(request(2, PROMPT[:9]))
    station.tell(Evict())
    assert hit_of(station, PROMPT) == 8


def test_a_reset_restarts_running_requests_and_their_output_goes_on_unchanged():
    station = Station(groups=HYBRID)
    station.submit(request(1, PROMPT, 6))
    station.step()
    station.step()
    station.tell(Reset())
    station.run()
    assert [chunk.start for chunk in station.chunks(1)] == [0, 26, 27, 28, 0, 28, 29, 30]
    assert station.tokens(1) == reference(PROMPT, 6)
    assert hit_of(station, PROMPT) == 24


def test_blocks_that_a_lease_holds_through_a_reset_are_not_served_after_it():
    pair = Pair()
    pair.lease(1, PROMPT)
    pair.prefill.tell(Reset())
    pair.lease(2, PROMPT)
    assert pair.prefill.chunks(2)[0].start == 0
