import asyncio
import contextlib
import gc
import os
import queue
import random
import secrets
import select
import threading
import time
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from time import monotonic

import pytest

from cluster.standins.errors import SimulatorError
from cluster.standins.patching import assign
from cluster.standins.python.unread import unread_errors
from cluster.standins.world import World, unsupported, wait_until

SECOND = 10**9


def run_until(process, end_ns):
    """Drives it as a node does, and counts the turns."""
    turns = 1
    process.run(0)
    while (wake_ns := process.next_wake_ns) is not None and wake_ns <= end_ns:
        process.run(wake_ns)
        turns += 1
    return turns


def test_a_pool_works_in_parallel_on_virtual_time_and_no_real_thread(world):
    def main():
        started = monotonic()  # imported by name before the stand-ins were installed
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda n: time.sleep(60) or n, range(8))) == list(range(8))
            assert threading.enumerate() == real_threads
        return monotonic() - started

    real_threads = threading.enumerate()
    assert world.process("p").call(main) == pytest.approx(120)


def test_code_outside_the_simulator_keeps_real_threads_and_time(world):
    seen = queue.SimpleQueue()
    thread = threading.Thread(target=lambda: seen.put(threading.get_native_id()))
    thread.start()
    thread.join()
    assert seen.get() != threading.get_native_id()
    assert time.time() == pytest.approx(time.clock_gettime(time.CLOCK_REALTIME), abs=60)


@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_lock_made_at_import_excludes_threads_that_sleep_in_it(world, kind):
    lock, order = getattr(threading, kind)(), []

    def hold(name):
        with lock:
            order.append(name)
            time.sleep(1)
            order.append(name)

    process = world.process("p")
    for name in "ab":
        process.spawn(lambda name=name: hold(name))
    run_until(process, 5 * SECOND)
    assert order == list("aabb")


def test_each_thread_has_its_own_locals_event_loop_and_torch_modes(world):
    import torch

    def main():
        local = threading.local()
        local.name = "main"

        def other():
            return hasattr(local, "name"), asyncio._get_running_loop(), torch.is_inference_mode_enabled()

        async def ask():
            with torch.inference_mode():
                return ThreadPoolExecutor(1).submit(other).result(), torch.is_inference_mode_enabled()

        return asyncio.run(ask())

    assert world.process("p").call(main) == ((False, None, False), True)


def test_a_loop_on_a_thread_takes_work_from_another(world):
    def main():
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever).start()
        started = time.time()
        assert asyncio.run_coroutine_threadsafe(asyncio.sleep(30, "slept"), loop).result() == "slept"
        return time.time() - started

    assert world.process("p").call(main) == pytest.approx(30)


@pytest.mark.parametrize("poll", ["sleep", "timeout", "spin"])
def test_a_poller_takes_few_turns_yet_sees_its_work_at_the_next(world, poll):
    work, got = queue.Queue(), []

    def main():
        while not got:
            with contextlib.suppress(queue.Empty):
                got.append(work.get(block=poll == "timeout", timeout=0.001))
            if poll == "sleep":
                time.sleep(0.001)

    process = world.process("p")
    process.spawn(main)
    assert run_until(process, 60 * SECOND) < 100
    work.put("job")
    process.run(world.now_ns + 1_000_000)
    assert got == ["job"]


def test_an_exact_wait_is_never_late(world):
    process = world.process("p")
    thread = process.spawn(lambda: [wait_until(None, 0.001, exact=True) for _ in range(50)])
    run_until(process, 50_000_000)
    assert thread.done


def test_what_ends_a_thread_is_raised_with_its_name(world):
    process = world.process("p")
    process.spawn(lambda: threading.Thread(target=lambda: 1 / 0, name="writer").start())
    with pytest.raises(ZeroDivisionError, match="p's thread 'writer'"):
        process.run(0)


@pytest.mark.parametrize("asks", [True, False])
def test_an_error_in_a_future_or_a_task_is_kept_until_somebody_asks_for_it(world, asks):
    async def fails():
        raise KeyError

    async def main():
        both = ThreadPoolExecutor(1).submit(int, "x"), asyncio.create_task(fails())
        await asyncio.sleep(1)
        return [each.exception() for each in both if asks]

    process = world.process("p")
    process.call(asyncio.run, main())
    assert [type(error) for error in unread_errors(process)] == ([] if asks else [ValueError, KeyError])


def test_a_gap_in_the_stand_ins_ends_the_run_even_if_caught(world):
    def main():
        with contextlib.suppress(Exception):
            unsupported("telepathy")

    with pytest.raises(SimulatorError, match="no stand-in for telepathy"):
        world.process("p").call(main)


def test_a_deadlock_names_the_line(world):
    def stuck():
        threading.Event().wait()

    with pytest.raises(SimulatorError, match=r"waits for ever in stuck \(.*test_threads.py"):
        world.process("p").call(stuck)


def test_paused_and_killed_processes_stand_still(world):
    beats = []

    def beat(name):
        try:
            while True:
                time.sleep(1)
                beats.append(name)
        finally:
            beats.append("finally")

    live, paused, killed = processes = [world.process(name) for name in ("live", "paused", "killed")]
    for process in processes:
        process.spawn(lambda process=process: beat(process.name))
        process.run(0)
    paused.paused = True
    killed.kill()
    live.call(time.sleep, 2.5)
    assert beats == ["live", "live"]


def test_closing_frees_what_threads_held(world):
    class Pool:
        pass

    def main():
        pool = Pool()
        ThreadPoolExecutor(1).submit(lambda: (pool, threading.Event().wait()))
        time.sleep(1)
        return weakref.ref(pool)

    pool = world.process("p").call(main)
    world.close()
    gc.collect()
    assert pool() is None


def test_randomness_follows_the_seed_and_differs_by_process(world):
    def draw(seed, name):
        return World(seed).process(name).call(lambda: (uuid.uuid4(), random.random(), secrets.randbits(63)))

    assert draw(1, "p") == draw(1, "p")
    assert len({draw(1, "p"), draw(2, "p"), draw(1, "d")}) == 3


def test_sets_of_tasks_and_futures_are_walked_in_the_same_order_every_time(world):
    async def main():
        tasks, _ = await asyncio.wait([asyncio.create_task(asyncio.sleep(0, n)) for n in range(30)])
        futures, _ = wait([ThreadPoolExecutor(1).submit(int, n) for n in range(30)])
        return [*tasks], [*futures]

    runs = [World().process("p").call(asyncio.run, main()) for _ in range(2)]
    for first, second in zip(*runs, strict=True):
        assert [each.result() for each in first] == [each.result() for each in second]


@pytest.mark.skipif(not hasattr(os, "eventfd"), reason="only Linux has it")
def test_an_eventfd_wakes_a_poll(world):
    def main():
        descriptor, poll, started = os.eventfd(0, os.EFD_NONBLOCK), select.poll(), monotonic()
        poll.register(descriptor, select.POLLIN)
        threading.Timer(7, os.eventfd_write, (descriptor, 3)).start()
        assert poll.poll(60_000) == [(descriptor, select.POLLIN)]
        return os.eventfd_read(descriptor), poll.poll(0), round(monotonic() - started)

    assert world.process("p").call(main) == (3, [], 7)


def test_a_name_that_has_moved_is_named_and_nothing_is_replaced():
    with pytest.raises(SimulatorError, match="time:nap"):
        assign({"time:ctime": print, "time:nap": print})
    assert time.ctime is not print
