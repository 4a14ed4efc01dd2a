"""The `publish` check, on spelled-out histories of a request with 16 prompt and up to 6 output tokens."""

import pytest

from cluster.check.publish import PublishCheck
from cluster.protocol.commands import Admitted, Published, Served
from cluster.protocol.events import Received
from cluster.protocol.ids import DRIVER
from cluster.protocol.messages import Reset
from cluster.protocol.recent import LIMIT
from tests.support.histories import REQUEST, findings, forward, stepped
from tests.support.stations import FULL, layout_of

RESET = Received(DRIVER, Reset())
LOADED = Admitted(7, 16)


def violations(*history):
    return findings(PublishCheck(layout_of((FULL,))), history)


@pytest.mark.parametrize(
    ("history", "computed", "scheduled"),
    [
        pytest.param([], 0, 0, id="still loading"),
        pytest.param([Admitted(7, 8)], 8, 8, id="a hit or a load"),
        pytest.param(
            [Admitted(7, 0), forward(1, 0, 6), forward(2, 6, 6), stepped(1)], 6, 12, id="mid-prompt"
        ),
        pytest.param([Admitted(7, 0), forward(1, 0, 16), stepped(1, 5)], 16, 16, id="the sampled token"),
        pytest.param([LOADED, forward(1, 16, 4, drafts=3), stepped(1, 5, 5)], 18, 18, id="rejected drafts"),
        pytest.param([LOADED, forward(1, 16, 4, drafts=3), stepped(1, 5, 0, 5, 5)], 18, 18, id="past a stop"),
        pytest.param(
            [LOADED, forward(1, 16, 7, drafts=6), stepped(1, *[5] * 7)], 21, 21, id="past the limit"
        ),
        pytest.param(
            [LOADED, forward(1, 16, 1), forward(2, 17, 1), stepped(1, 0), stepped(2, 5)],
            17,
            18,
            id="a step after the stop",
        ),
        pytest.param([LOADED, forward(1, 16, 1), Admitted(7, 4), stepped(1, 5)], 4, 4, id="a restart"),
    ],
)
def test_a_store_is_bound_by_computed_tokens_and_a_hash_by_scheduled_ones(history, computed, scheduled):
    for where, bound in (("host", computed), ("pool", scheduled), ("experts", scheduled)):
        assert violations(*history, Published(where, REQUEST, bound)) == []
        (violation,) = violations(*history, Published(where, REQUEST, bound + 1))
        assert (violation.check, violation.request, violation.position) == ("publish", 7, bound)


@pytest.mark.parametrize("where", ["pool", "host"])
def test_nothing_from_before_a_reset_is_served_after_it(where):
    published, served = Published(where, REQUEST, 4, block=3), Served(where, REQUEST, (2, 3))
    assert violations(LOADED, published, served) == []
    assert violations(LOADED, published, RESET, LOADED, published, served) == []
    for history in ([LOADED, published, RESET], [LOADED, RESET, published]):
        (violation,) = violations(*history, served)
        assert violation.message == f"request 7 is served {where} block 3, from before a reset"


def test_a_request_that_a_huge_batch_pushed_out_of_memory_raises_no_alarm():
    crowd = [Admitted(attempt, 0) for attempt in range(8, 8 + LIMIT)]
    assert violations(LOADED, *crowd, Published("pool", REQUEST, 16)) == []
