"""Decides by experiment whether a finding is the scheduler's alone, and so has a short test."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.subject import ShortTest
from cluster.search.trial import run_scenario
from cluster.subjects.registry import subject_for

LONGEST = 150  # lines
_CONTROLS = 2
# A connector may catch a socket's error and wait for good, so the process ends instead.
_ALONE = """
import faulthandler, os, socket, pytest, zmq

@pytest.fixture(autouse=True)
def alone(monkeypatch):
    faulthandler.dump_traceback_later(300, exit=True, file=2)
    for kind in socket.socket, zmq.Socket:
        for method in "connect", "bind":
            monkeypatch.setattr(kind, method, lambda *_, **__: os._exit(1))
"""


def proven_short_test(
    sizes: Sequence[Config], passing: Sequence[Config], failure_of: Callable[[str], str]
) -> str | None:
    """The source of the first that fails as its repro does, if it passes on a scenario that passes."""

    def verdict(source: str) -> str:
        try:
            return failure_of(source + _ALONE)
        except RunError:
            return "it needs a peer"

    for test in filter(None, map(_written, sizes if passing else ())):
        if test.source.count("\n") <= LONGEST and test.fails_with in verdict(test.source):
            controls = islice(filter(None, map(test.on_scenario, passing)), _CONTROLS)
            return test.source if any(not verdict(each) for each in controls) else None
    return None


def _written(config: Config) -> ShortTest | None:
    exporter = subject_for(config).exporter
    return exporter.short_test(config, lambda each: partial(run_scenario, each)) if exporter else None
