"""A worker's half of the `completion` check, on spelled-out histories."""

import pytest

from cluster.check.completion import CompletionCheck
from cluster.protocol.commands import Copy, Expired, LoadEnded, Send, Stray
from cluster.protocol.events import Received
from cluster.protocol.ids import Memory, TransferId
from cluster.protocol.messages import PushRequest, Release
from tests.support.histories import LEASE, ME, PEER, REQUEST, confirmation, findings, granted

LOAD = TransferId(ME, 1)
COPY = Copy(
    transfer=LOAD, request=7, source=Memory(PEER), target=Memory(ME), source_blocks=(), target_blocks=()
)
PUSH = Send(PEER, PushRequest(load=LOAD, request=REQUEST, targets=()))


def found(*history):
    return findings(CompletionCheck(), history)


@pytest.mark.parametrize("begun", [COPY, PUSH], ids=["pull", "push"])
def test_a_load_takes_effect_at_most_once(begun):
    assert found(begun, LoadEnded(LOAD), LoadEnded(TransferId(ME, 2))) == []
    (violation,) = found(begun, LoadEnded(LOAD), LoadEnded(LOAD))
    assert (violation.check, violation.request) == ("completion", 7)
    assert violation.message == "load me/1 took effect twice"


@pytest.mark.parametrize(
    "consumed",
    [confirmation(1, True), confirmation(3, True), [Received(PEER, Release(LEASE))]],
    ids=["by an older load", "by a newer load", "unread"],
)
def test_a_lease_that_was_consumed_is_confirmed_to_no_other_load(consumed):
    assert found(granted(), *consumed, *confirmation(2, False)) == []
    (violation,) = found(granted(), *consumed, *confirmation(2, True))
    assert (violation.check, violation.request) == ("completion", 7)
    assert violation.message == "lease me/50 is confirmed to load peer/2 after it was already consumed"


def test_a_lease_may_be_confirmed_again_to_the_load_that_consumed_it():
    assert found(granted(), *confirmation(1, True), *confirmation(1, True)) == []


@pytest.mark.parametrize(
    ("history", "kind", "request_id"),
    [
        ([COPY, Stray("receive", LOAD)], "stray", 7),
        ([granted(), Stray("send", LEASE)], "stray", 7),
        ([COPY, Stray("send", LEASE)], "stray", None),
        ([granted(), Expired(LEASE)], "expiry", 7),
    ],
)
def test_strays_and_expiries_are_traced_to_their_request_for_the_driver_to_judge(history, kind, request_id):
    (anomaly,) = found(*history)
    assert (anomaly.kind, anomaly.request) == (kind, request_id)
    assert "me/" in anomaly.message
