"""Runs a module of cases on the real library or on its stand-in, and prints what each case saw.

Usage: sides.py real|stand-in LIBRARY. Each side needs a process of its own, since a stand-in takes the
library's name. Cases reach their peer, and let time pass, only through the `side` that they are given.
"""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager


def serve(pipe, build):
    peer = build()
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(peer, method)(*arguments))


class RealPeer:
    """An object in another process."""

    def __init__(self, build):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, build), daemon=True)
        self._process.start()

    def ask(self, method, *arguments):
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    @contextmanager
    def frozen(self):
        """No copy with it can end meanwhile."""
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)
        yield
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()


class SimulatedPeer:
    """An object in another simulated process."""

    freezes = 0

    def __init__(self, build):
        from cluster.standins.scripted import ScriptedHost

        self._host = ScriptedHost("peer")
        self._host.process.paused = False
        self._peer = self._call(build)

    def ask(self, method, *arguments):
        return self._call(lambda: getattr(self._peer, method)(*arguments))

    @contextmanager
    def frozen(self):
        SimulatedPeer.freezes += 1
        yield
        SimulatedPeer.freezes -= 1

    def kill(self):
        from cluster.standins.scripted import ENGINES

        self._host.kill()
        for host in ENGINES:
            for number in range(len(host.copies)):
                host.finish_copy(number, ok=False)

    def _call(self, function):
        from cluster.standins.world import wait_until

        results = []
        self._host.process.spawn(lambda: results.append(function()))
        wait_until(lambda: results)
        return results[0]


def network():
    """Ends every copy and delivers every message, each millisecond."""
    from cluster.standins.scripted import ENGINES
    from cluster.standins.world import wait_until

    while not wait_until(None, 0.001, exact=True):
        for host in ENGINES:
            host.receive_all()
            for number in () if SimulatedPeer.freezes else range(len(host.copies)):
                host.finish_copy(number)


def outcome(act, *arguments):
    """What it returns, or else the first word of what it raises."""
    try:
        return act(*arguments)
    except Exception as error:
        return f"raises {str(error).partition(':')[0]}"


def eventually(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return result


def main(side, library):
    def run_cases(new_peer):
        return dict(importlib.import_module(f"{library}_cases").cases(new_peer))

    if side == "real":
        seen = run_cases(RealPeer)
    else:
        from cluster.standins.install import install_standins
        from cluster.standins.scripted import ScriptedHost

        install_standins()
        process = ScriptedHost("me").process
        process.spawn(network)
        seen = process.call(run_cases, SimulatedPeer)
    print("SEEN", json.dumps(seen), flush=True)
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)  # the libraries' destructors wait for peers that are gone


if __name__ == "__main__":
    import sides

    sides.main(*sys.argv[1:])
