"""When requests are sent, and to which worker."""

from cluster.driver.arrivals import Arrivals
from cluster.driver.router import Router
from cluster.protocol.workload import WorkItem, Workload
from tests.support.stations import small_config, text

WORKERS = ["a", "b", "c"]


def items(*times_ns):
    return [WorkItem(prompt=(1,), max_tokens=1, at_ns=at_ns) for at_ns in times_ns]


def test_idle_workers_take_turns():
    router = Router(small_config(), WORKERS)
    assert [router.choose(text(8, first), WORKERS) for first in range(6)] == WORKERS * 2


def test_the_least_loaded_worker_that_is_up_is_chosen():
    router = Router(small_config(), WORKERS)
    router.load.update(a=30, b=20, c=10)
    assert [router.choose(text(3), up) for up in (WORKERS, ["a", "b"])] == ["c", "b"]


def test_the_holder_of_a_prefix_is_favoured_by_as_many_tokens_as_it_would_save():
    for load, chosen in [(0, "b"), (11, "b"), (13, "a")]:
        router = Router(small_config(), WORKERS)
        router.choose(text(20), ["b"])
        router.load["b"] = load
        assert router.choose((*text(14), 1, 2, 3), WORKERS) == chosen


def test_the_holder_of_the_longer_prefix_wins():
    router = Router(small_config(), WORKERS)
    router.choose(text(8), ["a"])
    router.choose(text(16), ["c"])
    assert router.choose(text(20), WORKERS) == "c"


def test_no_holder_is_favoured_when_nothing_is_cached():
    router = Router(small_config(engine__prefix_cache=False), WORKERS)
    assert [router.choose(text(20), WORKERS) for _ in WORKERS] == WORKERS


def test_the_router_forgets_prefixes_that_the_pools_cannot_still_hold():
    router = Router(small_config(engine__blocks=2), WORKERS)
    router.choose(text(8), ["c"])
    router.choose(text(24, first=100), ["b"])
    assert router.choose(text(8), WORKERS) == "a"


def test_an_open_loop_sends_by_planned_time_however_many_are_open():
    arrivals = Arrivals(Workload(), items(50, 10, 10, 90))
    assert (list(arrivals.due(9, 0)), arrivals.next_ns) == ([], 10)
    assert list(arrivals.due(60, 1000)) == [(0, 1, 10), (0, 2, 10), (0, 0, 50)]
    assert (list(arrivals.due(90, 1000)), arrivals.next_ns) == ([(0, 3, 90)], None)


def test_a_closed_loop_sends_in_file_order_as_places_come_free():
    arrivals = Arrivals(Workload(concurrency=2), items(50, 10, 10, 90))
    assert (list(arrivals.due(0, 0)), arrivals.next_ns) == ([(0, 0, 0), (0, 1, 0)], None)
    assert list(arrivals.due(100, 2)) == []
    assert list(arrivals.due(200, 1)) == [(0, 2, 200)]


def test_a_pass_begins_when_the_one_before_has_wholly_ended():
    arrivals = Arrivals(Workload(passes=2), items(0, 10))
    assert (arrivals.total, len(list(arrivals.due(10, 0)))) == (4, 2)
    assert list(arrivals.due(500, 1)) == []
    assert (list(arrivals.due(700, 0)), arrivals.next_ns) == ([(1, 0, 700)], 710)
    assert list(arrivals.due(710, 1)) == [(1, 1, 710)]
    assert list(arrivals.due(900, 0)) == []
