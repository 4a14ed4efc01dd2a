import pytest
from msgspec.structs import replace

from cluster.engine.node import Node
from cluster.protocol.config import Config, Engine, Offload, Search, Transfer, Workers
from cluster.protocol.cost import Cost, Delay
from cluster.protocol.faults import ARMED_KINDS, STAGES, Fault, points
from cluster.protocol.workload import InlineRequest, Workload
from cluster.search.trial import run_scenario

REQUESTS = tuple(InlineRequest(prompt_token_ids=tuple(range(n, n + 70)), max_tokens=20) for n in range(3))
BASE = Config(runtime="sim", engine=Engine(max_batched_tokens=32), workload=Workload(requests=REQUESTS))
ENDINGS = {"abort": "aborted", "error": "failed", "reject": "failed"}


def run(*faults, **changes):
    return run_scenario(replace(BASE, faults=faults, **changes))


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize(
    ("kind", "when"),
    [(kind, when) for kind in Search().kinds for when in points(kind) if when in STAGES],
)
def test_a_fault_fires_and_hurts_only_its_own_request(kind, when, mode):
    # With the hand-off over, only a store has a completion left to lose.
    offload = Offload(
        blocks=64 if (kind, when) == ("drop", "decode") or (when == "loaded" and kind in ARMED_KINDS) else 0
    )
    result = run(Fault(kind=kind, when=when, request=1), transfer=Transfer(mode=mode), offload=offload)
    assert result.violations == []
    assert {(fired.kind, fired.when, fired.request) for fired in result.faults} == {(kind, when, 1)}
    assert [record.status for record in result.records] == [
        "finished",
        ENDINGS.get(kind, "finished"),
        "finished",
    ]
    for record, clean in zip(result.records, run().records, strict=True):
        assert record.tokens == (
            clean.tokens if record.status == "finished" else clean.tokens[: len(record.tokens)]
        )


@pytest.mark.parametrize(
    ("when", "tokens"), [("queued", 0), ("prefill", 0), ("handoff", 1), ("loading", 1), ("decode", 1)]
)
def test_an_abort_lands_at_its_point(when, tokens):
    result = run(Fault(kind="abort", when=when, request=0))
    mine = [(span.worker, span.name) for span in result.spans if 0 in span.requests]
    assert len(result.records[0].tokens) == tokens
    assert (("prefill-0", "forward") in mine) == (when != "queued")
    assert (("decode-0", "load") in mine) == (when in ("loading", "decode"))
    assert (("decode-0", "forward") in mine) == (when == "decode")


def test_after_lets_that_many_decode_steps_pass():
    assert len(run(Fault(kind="abort", when="decode", request=0, after=5)).records[0].tokens) == 6


@pytest.mark.parametrize("when", STAGES)
@pytest.mark.parametrize("workers", [Workers(prefill=1, decode=1), Workers(colocated=1)])
def test_corruption_always_ends_in_a_violation_that_names_the_slot(when, workers):
    violation = run(Fault(kind="corrupt", when=when, request=1), workers=workers).violations[0]
    assert (violation.check, violation.request, violation.group, violation.position) == (
        "content",
        1,
        "full",
        69,
    )
    assert "damaged" in violation.message
    assert violation.history


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_worker_fault_strikes_the_role_that_it_names(side):
    result = run(Fault(kind="kill", when="loading", request=0, worker=side))
    assert [fired.worker for fired in result.faults] == [f"{side}-0"]
    assert result.violations == []
    assert [record.tokens for record in result.records] == [record.tokens for record in run().records]


def test_a_rate_strikes_about_that_share_and_depends_on_the_seed():
    many = Workload(requests=(InlineRequest(prompt_token_ids=(1, 2), max_tokens=2),) * 400)
    fault = Fault(kind="abort", when="queued", rate=0.25)
    struck = [{fired.request for fired in run(fault, workload=many, seed=seed).faults} for seed in (0, 1)]
    assert all(70 < len(requests) < 130 for requests in struck)
    assert struck[0] != struck[1]


def fired(result):
    assert result.violations == []
    return [(fault.kind, fault.when, fault.request) for fault in result.faults]


TIGHT = {
    "model": "tiny-dense",
    "workers": Workers(colocated=1),
    "engine": Engine(block_size=4, blocks=56, max_batched_tokens=256),
}


@pytest.mark.parametrize("when", ["preempted", "recomputing"])
@pytest.mark.parametrize("kind", ["abort", "error", "retry", "kill", "reset"])
def test_a_fault_finds_the_request_that_is_preempted_and_no_other(kind, when):
    result, clean = run(Fault(kind=kind, when=when), **TIGHT), run(**TIGHT)
    assert clean.counters["preemptions"] and fired(result)[0] == (kind, when, 2)
    assert result.records[2].status == ENDINGS.get(kind, "finished")
    assert result.records[0].tokens == clean.records[0].tokens


@pytest.mark.parametrize("first", [Fault(kind="transfer_fail"), Fault(kind="kill", after=2)], ids=str)
def test_a_fault_can_strike_during_recovery_from_another(first):
    abort = Fault(kind="abort", when="recomputing", request=0)
    assert fired(run(abort)) == []
    assert fired(run(replace(first, request=0), abort))[1:] == [("abort", "recomputing", 0)]


def test_a_fault_can_wait_for_its_requests_other_faults():
    kill = Fault(kind="kill", when="loading", request=0)
    early = Fault(kind="error", when="prefill", request=0)
    assert [kind for kind, *_ in fired(run(kill, early))] == ["error"]
    assert [kind for kind, *_ in fired(run(kill, replace(early, after_others=True)))] == ["kill", "error"]


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize("kind", ["abort", "error", "kill"])
def test_a_timed_fault_finds_its_request_wherever_it_is(kind, mode):
    ends_ms = run(transfer=Transfer(mode=mode)).records[1].token_ns[-2] / 1e6
    for at_ms in range(0, int(ends_ms), 37):
        result = run(Fault(kind=kind, request=1, at_ms=at_ms), transfer=Transfer(mode=mode))
        assert fired(result) == [(kind, "timed", 1)]
        assert 0 <= result.faults[0].at_ns / 1e6 - at_ms < 1
        assert result.records[1].status == ENDINGS.get(kind, "finished")


def test_a_timed_fault_counts_from_each_pass_and_strikes_a_worker_once():
    twice = replace(BASE.workload, passes=2)
    assert fired(run(Fault(kind="abort", request=1, at_ms=5), workload=twice)) == [
        ("abort", "timed", 1),
        ("abort", "timed", 4),
    ]
    assert [fault.worker for fault in run(Fault(kind="kill", at_ms=5)).faults] == ["decode-0"]
    assert fired(run(Fault(kind="abort", at_ms=1e6))) == []


def test_a_timed_fault_on_transfers_strikes_the_first_one_after_its_time():
    assert fired(run(Fault(kind="transfer_fail", request=1, at_ms=0))) == [("transfer_fail", "timed", 1)]
    loaded_ms = run().records[1].token_ns[1] / 1e6
    assert fired(run(Fault(kind="transfer_fail", request=1, at_ms=loaded_ms))) == []


def test_a_node_gets_the_same_turns_when_a_fault_is_configured_and_does_not_fire(monkeypatch):
    turns, handle = [], Node.handle
    monkeypatch.setattr(Node, "handle", lambda *call: turns.append(len(call) - 2) or handle(*call))
    run(cost=Cost(turn_ms=5))
    without, turns[:] = list(turns), []
    run(Fault(kind="abort", when="preempted"), cost=Cost(turn_ms=5))
    assert turns == without and max(turns) > 1


def test_a_delay_holds_the_messages_that_it_names_and_those_behind_them():
    def second_tokens_ms(**keys):
        result = run(cost=Cost(delays=(Delay(ms=500, **keys),)))
        assert result.violations == []
        return [record.token_ns[1] // 500_000_000 for record in result.records]

    assert second_tokens_ms(message="released", request=1) == [0, 1, 1]
    assert second_tokens_ms(message="released", request=2, sender="prefill") == [0, 0, 1]
    assert second_tokens_ms(message="released", sender="decode-0") == [0, 0, 0]


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize(("for_ms", "failed"), [(0, 1), (400, 2), (2000, 3)])
def test_a_lasting_transfer_fail_strikes_every_hand_off_until_it_ends(mode, for_ms, failed):
    requests = tuple(replace(each, at_ms=at_ms) for each, at_ms in zip(REQUESTS, (0, 200, 1000), strict=True))
    result = run(
        Fault(kind="transfer_fail", request=0, for_ms=for_ms),
        transfer=Transfer(mode=mode, on_failure="fail"),
        workload=Workload(requests=requests),
    )
    assert result.violations == []
    assert [record.status for record in result.records] == ["failed"] * failed + ["finished"] * (3 - failed)


@pytest.mark.parametrize("preempt", [True, False])
def test_a_reset_preempts_only_if_it_is_told_to(preempt):
    result = run(Fault(kind="reset", request=1, preempt=preempt))
    assert result.violations == [] and bool(result.counters["preemptions"]) == preempt
