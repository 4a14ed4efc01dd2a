"""Decides by experiment whether a finding is the scheduler's alone, and so has a short test."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.results import Violation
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
    config: Config, violation: Violation, passing: Sequence[Config], failure_of: Callable[[str], str]
) -> str | None:
    """Its source, if it fails as the repro does, and passes on one of the scenarios that pass."""
    exporter = subject_for(config).exporter
    if not (exporter and passing):
        return None
    test = exporter.short_test(violation, config, lambda each: partial(run_scenario, each))
    if test is None or test.source.count("\n") > LONGEST:
        return None

    def verdict(source: str) -> str:
        try:
            return failure_of(source + _ALONE)
        except RunError:
            return "it needs a peer"

    if test.fails_with not in verdict(test.source):
        return None
    controls = islice(filter(None, map(test.on_scenario, passing)), _CONTROLS)
    return test.source if any(not verdict(each) for each in controls) else None
