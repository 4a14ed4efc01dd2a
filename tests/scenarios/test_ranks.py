"""Ranks, recurrent state and `on_violation: continue` in the simulator."""

import pytest
from msgspec.structs import replace

from cluster import api
from cluster.check.ranks import RankCheck
from cluster.config.file import load_config, with_values
from cluster.driver.experiment import prepare
from cluster.engine.ranks.group import RankGroup
from cluster.model.describe import describe
from cluster.protocol.commands import Copy
from cluster.protocol.config import Config, Ranks
from cluster.protocol.errors import InputError
from cluster.protocol.events import CopyDone
from cluster.protocol.ids import Address, Memory, TransferId
from cluster.protocol.ranks import RankDone
from cluster.runtime.sim.device import TagDevice
from cluster.runtime.sim.runtime import simulate
from tests.support.command import read_lines

PREFILL, DECODE = Address("prefill-0"), Address("decode-0")
LOAD = Copy(
    transfer=TransferId(DECODE, 1),
    request=0,
    source=Memory(PREFILL),
    target=Memory(DECODE),
    source_blocks=(5, 6),
    target_blocks=(1, 2),
)


def run(faults=(), **settings):
    values = {"ranks": {"prefill": 2, "decode": 4}, "workload.passes": 1, "faults": list(faults)} | settings
    experiment = prepare(with_values(load_config("zeroing"), values))
    return simulate(experiment.config, experiment.layout, experiment.items)


def decode_group(prefill, decode):
    config = Config(ranks=Ranks(prefill=prefill, decode=decode))
    return RankGroup(config, describe(config).layout, DECODE)


@pytest.mark.parametrize(
    ("prefill", "decode", "copies"),
    [
        (2, 2, [(0, (5, 6), 0, (1, 2)), (1, (5, 6), 1, (1, 2))]),
        (4, 1, [(0, (5, 6), 0, (2, 4)), (2, (5, 6), 0, (3, 5))]),
        (
            1,
            4,
            [
                (0, (10, 12), 0, (1, 2)),
                (0, (10, 12), 1, (1, 2)),
                (0, (11, 13), 2, (1, 2)),
                (0, (11, 13), 3, (1, 2)),
            ],
        ),
    ],
)
def test_a_load_is_cut_into_copies_of_head_slices(prefill, decode, copies):
    parts = [part.op for part in decode_group(prefill, decode).spread(LOAD)]
    assert [(op.source.rank, op.source_blocks, op.target.rank, op.target_blocks) for op in parts] == copies


def test_a_load_with_a_failed_part_is_reported_once_after_the_last_with_the_blocks_that_all_have():
    group, check = decode_group(2, 2), RankCheck(2)
    check.issued(LOAD, group.spread(LOAD))
    failed, whole = (
        RankDone(1, 1, CopyDone(LOAD.transfer, False, 1)),
        RankDone(0, 0, CopyDone(LOAD.transfer, True, 2)),
    )
    assert group.part_ended(0, failed) is None
    assert check.ended(failed, None) is None
    done = group.part_ended(0, whole)
    assert (done.ok, done.copied) == (False, 1)
    assert check.ended(whole, replace(done, ok=True)).rule == "rank-failure-lost"


@pytest.mark.parametrize("target", ["compute", "transfer"])
def test_one_slow_rank_holds_up_its_request(target):
    stall = {"kind": "stall", "when": "handoff", "request": 0, "rank": 3, "target": target, "ms": 700}
    plain, stalled = run(), run([stall])
    assert stalled.violations == []
    assert stalled.records[0].end_ns - plain.records[0].end_ns > 650e6


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize(("kind", "when"), [("transfer_fail", "loading"), ("kill", "decode")])
def test_a_request_outlives_a_failed_or_killed_rank(mode, kind, when):
    result = run([{"kind": kind, "when": when, "request": 1, "rank": 3}], **{"transfer.mode": mode})
    assert result.violations == []
    assert len(result.faults) == 1
    assert {record.status for record in result.records} == {"finished"}
    assert result.counters["transfers.failed"] == 1 if kind != "kill" else len(result.records[1].workers) == 4


def test_a_rank_on_another_clock_moves_nothing_on_the_timeline():
    skewed = run([{"kind": "clock_skew", "when": "handoff", "request": 0, "rank": 2, "ms": -9000}])
    assert len(skewed.faults) == 1
    assert skewed.spans == run().spans


@pytest.mark.parametrize("groups", [[{"kind": "full"}], [{"kind": "recurrent"}]])
def test_damage_on_one_rank_is_seen_on_that_rank(groups):
    (violation,) = run([{"kind": "corrupt", "request": 0, "rank": 2}], groups=groups).violations
    assert violation.check == "content"
    assert violation.message.startswith("on rank 2, request 0")


def test_ranks_take_the_same_time_whether_or_not_they_are_simulated_apart():
    settings = {"cost.link_gbps": 0.01, "ranks": {"prefill": 1, "decode": 4}, "transfer.mode": "push"}
    apart, together = run(**settings), run(**settings, checks=False)
    assert [r.end_ns for r in together.records] == pytest.approx([r.end_ns for r in apart.records], rel=1e-3)


def test_a_state_that_does_not_start_from_zero_is_seen(monkeypatch):
    monkeypatch.setattr(TagDevice, "zero", lambda *_: None)
    assert "to start from zeros" in run(groups=[{"kind": "recurrent"}]).violations[0].message


def test_a_state_that_keeps_a_rejected_draft_is_seen(monkeypatch):
    forward = TagDevice.forward

    def folding_drafts(device, pieces):
        results = forward(device, pieces)
        for piece in pieces:
            device._fold(piece, piece.stamps, 0, len(piece.tokens))
        return results

    settings = {
        "groups": [{"kind": "recurrent"}],
        "engine.draft_tokens": 2,
        "workload.synthetic.output_tokens": 40,
    }
    assert run(**settings).violations == []
    monkeypatch.setattr(TagDevice, "forward", folding_drafts)
    monkeypatch.setattr(TagDevice, "keep_drafts", lambda *_: None)
    assert run(**settings).violations[0].check == "content"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"faults": [{"kind": "abort", "rank": 0}]}, "cannot strike one rank"),
        ({"faults": [{"kind": "stall", "worker": "prefill", "rank": 2}]}, "must be below 2"),
        ({"groups": [{"kind": "recurrent", "window": 3}]}, "has no window"),
        ({"ranks": {"decode": 3}}, "choose from 1, 2, 4"),
        ({"subject": "sglang", "model": "tiny-mamba", "ranks": {}}, "no `recurrent` group"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        run(**settings)


def test_two_pass_goes_on_past_violations_and_says_which_outputs_are_wrong(tmp_path):
    assert (
        api.run("two-pass", ["runtime=sim"], out=tmp_path / "clean").summary["passes"]
        == [{"requests": 32, "wrong": 0}] * 2
    )
    outcome = api.run("two-pass", ["runtime=sim", "bugs=[zero-by-token-range]"], out=tmp_path / "broken")
    first, second = outcome.summary["passes"]
    assert (outcome.exit_status, outcome.summary["requests"]["finished"], first["wrong"]) == (1, 64, 0)
    wrong = [row for row in read_lines(outcome.folder / "requests.jsonl") if row["wrong"]]
    assert len(wrong) == second["wrong"] > 0
    page = (outcome.folder / "report.html").read_text()
    assert all(f"<td>2</td><td>{row['request']}</td>" in page for row in wrong)


def test_a_run_that_goes_on_still_stops_where_a_worker_cannot():
    result = run(on_violation="continue", bugs=["ranks-disagree"])
    assert (result.violations[0].check, result.stopped, result.wrong) == ("ranks", "violation", None)


def test_ranks_for_roles_without_workers_get_a_notice():
    experiment = prepare(load_config("zeroing", ["workers={colocated: 1}", "ranks={prefill: 2}"]))
    assert any("each colocated worker has one" in notice for notice in experiment.notices)
