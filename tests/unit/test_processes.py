import itertools
import multiprocessing
import os
import posix
import signal
import subprocess
import sys
import threading
from contextlib import closing
from operator import call

import psutil
import pytest

from cluster.protocol.errors import RunError
from cluster.runtime.processes import map_in_processes
from tests.support.live import wait_for


def test_endless_inputs_come_back_in_order():
    with closing(map_in_processes(abs, itertools.count(), jobs=2, in_order=True)) as results:
        assert list(itertools.islice(results, 30)) == list(range(30))


def test_closing_does_not_wait_for_work_under_way():
    with closing(map_in_processes(call, [os.getpid, signal.pause], jobs=1)) as pids:
        pid = next(pids)
    assert not psutil.pid_exists(pid)


def test_a_process_that_dies_is_an_error():
    with pytest.raises(RunError, match="helper process died"):
        list(map_in_processes(posix._exit, [1], jobs=1))  # a stand-in may be in place of `os._exit`


def test_a_process_that_dies_between_two_inputs_is_the_same_error():
    others = set(threading.enumerate())
    results = map_in_processes(abs, itertools.count(), jobs=1)
    next(results)
    pool_threads = set(threading.enumerate()) - others

    def the_pool_gave_up():
        for child in multiprocessing.active_children():
            child.kill()
        return not all(thread.is_alive() for thread in pool_threads)

    wait_for(the_pool_gave_up, "a broken pool")
    with pytest.raises(RunError, match="helper process died"):
        next(results)


def test_a_busy_process_ends_with_a_parent_that_is_killed():
    script = (
        "import time; from cluster.runtime.processes import map_in_processes\n"
        "for _ in map_in_processes(time.sleep, [0, 600], 1): print(flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.kill()
        parent.communicate(timeout=60)  # its children hold the pipe open for as long as they live


def test_a_process_is_deaf_to_ctrl_c_from_its_start():
    script = (
        "import functools, signal; from cluster.runtime.processes import map_in_processes\n"
        "[mask] = map_in_processes(functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK), [()], 1)\n"
        "assert signal.SIGINT in mask"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
