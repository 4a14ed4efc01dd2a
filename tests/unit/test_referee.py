"""The checks that judge a whole run (outcome, causes, crash, leak and progress), on spelled-out histories."""

import pytest
from msgspec.structs import replace

from cluster.check.causes import Causes
from cluster.driver.referee import Referee
from cluster.protocol.events import ClientAbort, HeldUp, Received, WorkerLost, WorkerReady
from cluster.protocol.faults import Fault
from cluster.protocol.ids import Address, TransferId
from cluster.protocol.messages import (
    Anomaly,
    CopyFailed,
    Fired,
    Heartbeat,
    Output,
    Outputs,
    Probe,
    Report,
    Request,
    Submit,
)
from cluster.protocol.subject import Contract
from cluster.protocol.workload import Piece
from tests.support.stations import request, small_config, text

WORKER, REBORN = Address("decode-0"), Address("decode-0", 1)
MS, SECOND = 1_000_000, 1_000_000_000
REQUEST = request(7, text(4), 3, stop_tokens=(0,))
FIRED = Received(WORKER, Fired(0, 7))
PEER = Address("prefill-0")
PUSH = Submit(request=REQUEST, push_from=PEER)
FAILED_COPY = CopyFailed(TransferId(WORKER, 1), 7, PEER)


def output(offset, *tokens, finish=None):
    return Received(WORKER, Outputs((Output(7, offset, tokens, finish=finish),)))


SYMPTOMS = {
    "stray": ("completion", Received(WORKER, Anomaly("stray", 7, "a stray"))),
    "expiry": ("leak", Received(WORKER, Anomaly("expiry", 7, "an expiry"))),
    "failure": ("outcome", output(0, finish="error")),
    "abort": ("outcome", output(0, finish="abort")),
}


def verdict(*history, fault=None):
    """The entries come 10 ms apart. None lets that time pass."""
    referee = Referee(small_config(runtime="sim", faults=[fault] if fault else []))
    for place, entry in enumerate(history):
        if isinstance(entry, Request | Submit):
            submit = entry if isinstance(entry, Submit) else Submit(request=entry)
            referee.submitted(WORKER, submit, place * 10 * MS)
        elif entry:
            referee.event(entry, place * 10 * MS)
    referee.close()
    return referee.violations


def checks(*history, fault=None):
    return [violation.check for violation in verdict(*history, fault=fault)]


def reports(**fields):
    quiet = {"busy": False, "timers": False, "operations": 0, "computed_tokens": 0, "holdings": {"blocks": 0}}
    return {"decode-0": Report(number=1, counters={}, **quiet | fields)}


@pytest.mark.parametrize(
    "history",
    [
        [output(0, 5), output(1, 5, 5), output(3, finish="length")],
        [output(0, 5, 0, finish="stop")],
        [output(0, 5, 5, 0, finish="stop")],
        [output(0, 5, finish="handoff")],
    ],
)
def test_an_attempt_may_end_by_length_by_a_stop_token_or_by_a_hand_off(history):
    assert verdict(REQUEST, *history) == []


@pytest.mark.parametrize(
    ("history", "words"),
    [
        ([output(0, 5), output(0, 5)], "continues at output token 0, but 1 have come"),
        ([output(0, 5), output(2, 5)], "continues at output token 2, but 1 have come"),
        ([output(0, 5, 5, 5, 5)], "goes on past its end"),
        ([output(0, 0), output(1, 5)], "goes on past its end"),
        ([output(0, 5, 5, finish="length")], "ended by length after 2 of 3 tokens"),
        ([output(0, 5, finish="stop")], "stopped without a stop token"),
        ([output(0, 0, finish="stop"), output(1, finish="stop")], "which has ended"),
    ],
)
def test_a_token_or_an_end_out_of_place_is_a_violation(history, words):
    (violation,) = verdict(REQUEST, *history)
    assert (violation.check, violation.worker) == ("outcome", "decode-0")
    assert violation.message.endswith(words)


def test_a_retry_continues_from_the_output_so_far():
    retry = request(7, text(4), 3, output=(5, 5))
    assert checks(retry, output(2, 5, finish="length")) == []
    assert checks(retry, output(0, 5)) == ["outcome"]


@pytest.mark.parametrize("kind", ["abort", "error"])
def test_an_attempt_that_was_aborted_or_failed_never_ends_as_a_success(kind):
    assert checks(REQUEST, FIRED, output(0, 5, finish=kind), fault={"kind": kind}) == []
    for success in (output(0, 0, finish="stop"), output(0, 5, finish="handoff")):
        assert checks(REQUEST, FIRED, success, fault={"kind": kind}) == ["outcome"]


@pytest.mark.parametrize(
    ("fault", "explained"),
    [
        ({"kind": "abort"}, {"abort"}),
        ({"kind": "error"}, {"failure"}),
        ({"kind": "reject"}, {"failure"}),
        ({"kind": "transfer_fail"}, {"failure"}),
        ({"kind": "duplicate"}, {"stray"}),
        ({"kind": "delay"}, {"stray"}),
        ({"kind": "drop"}, set()),
        ({"kind": "drop", "target": "heartbeat"}, {"stray", "expiry", "failure"}),
        ({"kind": "stall"}, set()),
        ({"kind": "clock_skew"}, set()),
        ({"kind": "reset"}, set()),
    ],
)
def test_a_fault_explains_only_what_it_can_do_and_only_to_its_own_request(fault, explained):
    for name, (check, symptom) in SYMPTOMS.items():
        expected = [] if name in explained else [check]
        assert checks(REQUEST, FIRED, symptom, fault=fault) == expected
        assert checks(REQUEST, symptom, FIRED, fault=fault) == expected  # the news of the cause is late
        assert checks(REQUEST, Received(WORKER, Fired(0, 8)), symptom, fault=fault) == [check]


def test_a_stray_too_late_to_be_traced_needs_a_fault_that_causes_strays_on_any_request():
    stray = Received(WORKER, Anomaly("stray", None, "a stray"))
    assert checks(REQUEST, FIRED, stray, fault={"kind": "delay"}) == []
    assert checks(REQUEST, FIRED, stray, fault={"kind": "abort"}) == ["completion"]


def test_a_clients_abort_explains_an_abort():
    assert checks(REQUEST, ClientAbort(7), SYMPTOMS["abort"][1]) == []


FAILURE = SYMPTOMS["failure"][1]
PEER_STRUCK = Received(PEER, Fired(0, 8))


def test_a_pause_explains_harm_only_to_requests_that_began_before_its_end():
    pause, second = {"kind": "pause", "ms": 1000}, [None] * 100
    assert checks(FIRED, REQUEST, FAILURE, fault=pause) == []
    assert checks(FIRED, *second, REQUEST, FAILURE, fault=pause) == ["outcome"]
    assert checks(REQUEST, FAILURE, FIRED, fault=pause) == ["outcome"]


def test_pauses_of_one_worker_add_up():
    causes = Causes(small_config(runtime="sim", transfer__lease_s=1), Contract())
    causes.paused(WORKER, 0, SECOND)
    causes.paused(WORKER, 0, SECOND)
    for number, began_ns in enumerate([1500 * MS, 2500 * MS]):
        causes.routed(number, WORKER, None, began_ns)
        causes.saw("failure", number, WORKER.name, "it failed", 3 * SECOND)
    assert [violation.request for violation in causes.unexplained()] == [1]


def test_a_pause_too_short_for_anything_to_time_out_explains_nothing():
    assert checks(REQUEST, FIRED, FAILURE, fault={"kind": "pause", "ms": 50}) == ["outcome"]


@pytest.mark.parametrize("fault", [{"kind": "kill"}, {"kind": "pause", "ms": 1000}], ids=str)
def test_a_worker_that_is_down_explains_harm_only_to_requests_that_were_using_it(fault):
    assert checks(PUSH, PEER_STRUCK, FAILURE, fault=fault) == []
    assert checks(REQUEST, PEER_STRUCK, FAILURE, fault=fault) == ["outcome"]
    assert checks(PUSH, output(0, 5), PEER_STRUCK, output(1, finish="error"), fault=fault) == ["outcome"]
    assert checks(PUSH, PEER_STRUCK, SYMPTOMS["abort"][1], fault=fault) == ["outcome"]


def test_a_long_run_weighs_each_symptom_against_few_of_its_pauses_and_deaths(monkeypatch):
    causes, tried = Causes(small_config(runtime="sim"), Contract()), []
    used = causes._used
    monkeypatch.setattr(causes, "_used", lambda *given: tried.append(given) or used(*given))
    for number in range(200):
        now_ns = number * 10 * SECOND
        causes.died(Address(PEER.name, number), now_ns)
        causes.paused(WORKER, now_ns, SECOND)
        causes.routed(number, WORKER, None, now_ns + MS)
        causes.saw("failure", number, WORKER.name, "it failed", now_ns + SECOND)
    assert causes.unexplained() == [] and len(tried) == 200


@pytest.mark.parametrize(("late", "expected"), [(7, []), (8, ["leak"])])
def test_a_late_message_excuses_only_its_own_request(late, expected):
    assert checks(REQUEST, SYMPTOMS["expiry"][1], Received(PEER, Anomaly("late", late, ""))) == expected


@pytest.mark.parametrize(("latency_ms", "found"), [(1, 1), (1000, 0)])
def test_a_lease_that_is_out_of_sight_is_excused_only_where_no_heartbeat_could_keep_it(latency_ms, found):
    causes = Causes(small_config(runtime="sim", cost__latency_ms=latency_ms), Contract(shows_leases=False))
    causes.saw("expiry", 7, PEER.name, "an expiry", 0)
    assert (len(causes.unexplained()), len(causes.warnings)) == (found, 1 - found)


@pytest.mark.parametrize(
    ("message", "request_index", "late_ms", "excused"),
    [
        (Heartbeat(TransferId(PEER, 1)), 7, 600, True),
        (Heartbeat(TransferId(PEER, 1)), 7, 300, False),
        (Heartbeat(TransferId(PEER, 1)), 6, 5000, False),
        (Probe(1), 7, 5000, False),
        (Outputs(()), 7, 5000, False),
    ],
)
def test_a_delay_excuses_only_an_expiry_that_it_can_cause(message, request_index, late_ms, excused):
    causes = Causes(small_config(runtime="sim", transfer__lease_s=1), Contract(shows_leases=False))
    causes.held_up(HeldUp(message, frozenset([request_index]), 0, late_ms * MS), 10)
    causes.saw("expiry", 7, PEER.name, "an expiry", SECOND)
    assert (causes.unexplained() == []) == excused
    assert causes.excused == ({"excused.late-message": 1} if excused else {})


@pytest.mark.parametrize(
    ("recomputes", "symptom", "number", "excused"),
    [
        (False, "failure", 7, True),
        (False, "failure", 8, False),
        (False, "expiry", 7, False),
        (False, "stray", None, False),
        (True, "recompute", 7, True),
        (True, "failure", 7, False),
    ],
)
def test_an_excuse_covers_what_its_cause_does_to_its_request_and_is_counted(
    recomputes, symptom, number, excused
):
    causes = Causes(small_config(runtime="sim"), Contract(recomputes_failed_loads=recomputes))
    causes.excuse(7, "batch-failed")
    causes.saw(symptom, number, WORKER.name, "it did", 0)
    assert (causes.unexplained() == []) == excused
    assert causes.excused == ({"excused.batch-failed": 1} if excused else {})


@pytest.mark.parametrize(("failed_ms", "excused"), [(100, False), (900, True), (1500, True)])
def test_a_lease_that_runs_out_is_no_cause_of_a_failure_well_before(failed_ms, excused):
    causes = Causes(small_config(runtime="sim", transfer__lease_s=1), Contract())
    causes.saw("failure", 7, WORKER.name, "it failed", failed_ms * MS)
    causes.excuse(7, "hand-off-timed-out", from_ns=SECOND)
    assert (causes.unexplained() == []) == excused


@pytest.mark.parametrize(("waited_ms", "excused"), [(100, False), (600, True)])
def test_a_hand_off_that_the_proxy_holds_long_may_time_out(waited_ms, excused):
    causes = Causes(small_config(runtime="sim", transfer__lease_s=1), Contract(shows_leases=False))
    causes.routed(7, PEER, None, 0)
    causes.handed_off(7, SECOND)
    causes.routed(7, WORKER, PEER, SECOND + waited_ms * MS)
    causes.saw("failure", 7, WORKER.name, "it failed", 2 * SECOND)
    assert (causes.unexplained() == []) == excused


@pytest.mark.parametrize(("tokens", "rules"), [((), ["ended-early"]), ((5,), []), ((5, 5), ["past-its-end"])])
def test_a_session_gets_as_many_tokens_as_the_context_has_room_for(tokens, rules):
    referee = Referee(small_config(runtime="sim"), max_context=len(REQUEST.prompt) + 1)
    referee.submitted(WORKER, Submit(request=replace(REQUEST, pieces=(Piece(2),))), 0)
    referee.event(output(0, *tokens, finish="length"), MS)
    assert [violation.rule for violation in referee.violations] == rules


def test_a_killed_workers_next_life_is_not_down():
    history = [PEER_STRUCK, WorkerLost(PEER, "killed"), WorkerReady(Address(PEER.name, 1))]
    again = replace(PUSH, push_from=Address(PEER.name, 1))
    assert checks(*history, again, FAILURE, fault={"kind": "kill"}) == ["outcome"]


def test_a_copy_that_fails_by_itself_is_a_violation_and_excuses_nothing():
    assert checks(PUSH, Received(WORKER, FAILED_COPY), FAILURE) == ["outcome", "outcome"]
    assert checks(PUSH, PEER_STRUCK, Received(WORKER, FAILED_COPY), FAILURE, fault={"kind": "kill"}) == []


def test_a_failed_copy_is_excused_only_by_a_link_between_its_own_ends_at_its_own_time():
    failed, outage = (Received(WORKER, replace(FAILED_COPY, outage_ns=ns)) for ns in (None, 15 * MS))
    elsewhere = Received(Address("decode-1"), outage.message)
    assert checks(failed, outage) == []
    assert checks(failed, elsewhere) == checks(outage, failed) == ["outcome"]


def test_a_lease_can_outlast_its_requests_use_of_a_worker_that_then_dies():
    assert checks(PUSH, output(0, 5), PEER_STRUCK, SYMPTOMS["expiry"][1], fault={"kind": "kill"}) == []


def test_a_stall_stops_no_heartbeat_of_the_built_in_engine_and_so_excuses_nothing():
    assert checks(REQUEST, FIRED, SYMPTOMS["expiry"][1], fault={"kind": "stall", "ms": 9000}) == ["leak"]


def test_a_link_that_is_shown_to_be_down_excuses_only_its_own_requests_at_that_time():
    outage = Received(WORKER, replace(FAILED_COPY, request=8, outage_ns=5 * MS))
    assert checks(PUSH, outage, FAILURE) == []
    assert checks(PUSH, outage, SYMPTOMS["abort"][1]) == ["outcome"]
    assert checks(REQUEST, outage, FAILURE) == ["outcome"]
    assert checks(outage, PUSH, FAILURE) == ["outcome"]


@pytest.mark.parametrize(("runtime", "seconds", "found"), [("ray", 9, 0), ("ray", 1, 1), ("sim", 9, 1)])
def test_a_live_worker_that_stops_answering_excuses_its_copies_with_a_warning(runtime, seconds, found):
    referee = Referee(small_config(runtime=runtime))
    referee.submitted(WORKER, PUSH, 0)
    referee.event(Received(WORKER, FAILED_COPY), SECOND)
    referee.answered(PEER, 1, seconds * SECOND)
    referee.close()
    assert (len(referee.violations), len(referee.causes.warnings)) == (found, 1 - found)


def test_a_death_is_a_crash_unless_that_life_was_killed_or_its_node_was_lost():
    (violation,) = verdict(WorkerLost(WORKER, "KeyError"))
    assert (violation.check, violation.message) == ("crash", "decode-0 died: KeyError")
    assert checks(WorkerLost(WORKER, "its node is gone", external=True)) == []
    killed = [FIRED, WorkerLost(WORKER, "killed"), WorkerReady(REBORN)]
    assert checks(*killed, fault={"kind": "kill"}) == []
    assert checks(*killed, WorkerLost(REBORN, "KeyError"), fault={"kind": "kill"}) == ["crash"]


def seconds_until_a_violation(look):
    """`look` shows the referee one round of reports. It is called every second for a minute."""
    referee = Referee(small_config())
    for second in range(60):
        look(referee, second)
        if referee.violations:
            return second, referee.violations[0].check
    return None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        pytest.param(lambda _: {}, (2, "progress"), id="standing still"),
        pytest.param(lambda _: {"timers": True}, (6, "progress"), id="two leases' time for a timeout"),
        pytest.param(lambda _: {"busy": True}, None, id="one slow operation"),
        pytest.param(lambda second: {"operations": second}, None, id="many slow operations"),
        pytest.param(
            lambda second: {"operations": second, "computed_tokens": 100 * second},
            (23, "progress"),
            id="computing its ten tokens again and again",
        ),
    ],
)
def test_slowness_is_no_violation_but_standing_still_and_spinning_are(fields, expected):
    def look(referee, second):
        referee.check_progress(second * SECOND, second * SECOND, reports(**fields(second)), {7: 10})

    assert seconds_until_a_violation(look) == expected


def test_work_that_a_late_round_missed_is_no_spinning():
    """One worker answers at once and then ends every request, while the other is cut off for a minute."""
    referee = Referee(small_config())
    referee.event(Received(WORKER, Outputs(())), 59 * SECOND)
    referee.at_rest(0, 60 * SECOND, reports())
    referee.at_rest(61 * SECOND, 61 * SECOND, reports(operations=1, computed_tokens=10**5))
    assert referee.violations == []
    referee.at_rest(62 * SECOND, 62 * SECOND, reports(operations=2, computed_tokens=2 * 10**5))
    assert [violation.rule for violation in referee.violations] == ["livelock"]


def test_the_wait_for_a_late_round_is_no_standing_still():
    referee = Referee(small_config())
    referee.check_progress(0, 0, reports(timers=True), {7: 10})
    referee.check_progress(SECOND, 60 * SECOND, reports(timers=True), {7: 10})
    assert referee.violations == []
    referee.check_progress(61 * SECOND, 61 * SECOND, reports(timers=True), {7: 10})
    assert [violation.check for violation in referee.violations] == ["progress"]


def test_any_output_is_progress():
    def look(referee, second):
        referee.event(Received(WORKER, Outputs(())), second * SECOND)
        referee.check_progress(
            second * SECOND, second * SECOND, reports(computed_tokens=100 * second), {7: 10}
        )

    assert seconds_until_a_violation(look) is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, None),
        ({"holdings": {"blocks": 2}}, (2, "leak")),
        ({"holdings": {"leases": 1}, "timers": True}, (6, "leak")),
        ({"holdings": {"blocks": 2}, "busy": True}, None),
    ],
)
def test_what_is_held_at_rest_is_a_leak_once_nothing_can_bring_it_back(fields, expected):
    def look(referee, second):
        assert referee.at_rest(second * SECOND, second * SECOND, reports(**fields)) == (not fields)

    assert seconds_until_a_violation(look) == expected


@pytest.mark.parametrize(
    ("fault", "target", "excused"),
    [
        ({"kind": "library_error"}, "handshake", True),
        ({"kind": "disconnect"}, "socket", True),
        ({"kind": "socket_delay", "ms": 400}, "socket", True),
        ({"kind": "socket_delay", "ms": 300}, "socket", False),  # nothing times out so soon
        ({"kind": "library_error"}, "transfer", False),  # the call itself says whose blocks it failed
        ({"kind": "library_refusal"}, "lookup", False),
        ({"kind": "library_refusal"}, "store", False),
    ],
    ids=str,
)
def test_a_struck_call_explains_only_failures_that_it_can_cause(fault, target, excused):
    causes = Causes(small_config(), Contract())
    causes.call_struck(WORKER, Fault(**fault), target, SECOND)
    for number, (worker, began_ns) in enumerate([(WORKER, 0), (PEER, 0), (WORKER, 2 * SECOND)]):
        causes.routed(number, worker, None, began_ns)
        causes.saw("failure", number, worker.name, "it failed", 3 * SECOND)
    assert [violation.request for violation in causes.unexplained()] == [0, 1, 2][excused:]
