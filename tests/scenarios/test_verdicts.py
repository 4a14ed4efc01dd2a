"""A pass must have tested something, and a violation must be the subject's fault."""

import errno
import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from cluster import api
from cluster.config.file import load_config
from cluster.driver import experiment
from cluster.engine.kv.cache import KvCache
from cluster.engine.ranks.group import RankGroup
from cluster.engine.stores.offload import OffloadConnector
from cluster.experiments.sweep import one_trial, runner
from cluster.plugin import Connector, Dispatcher, Memory, Node, Sequence
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.ids import Address
from cluster.protocol.messages import Abort
from cluster.protocol.results import CutShort, Hunt, Violation
from cluster.report import folder
from cluster.report.exercised import untested_by_hunt
from cluster.runtime.sim import runtime
from cluster.search.trial import run_scenario
from decode.pull import PullConnector
from prefill.leases import Leases


@pytest.fixture
def run(tmp_path):
    def outcome(*settings, part=None, bug=None, command=api.run, **options):
        config = tmp_path / "config.yaml"
        config.write_text(
            "runtime: sim\nmodel: tiny-dense\ntransfer: {lease_s: 0.5}\n"
            "workload: {synthetic: {requests: 4, prompt_tokens: 70, output_tokens: 4}}"
        )
        named = [
            f"{key}=['{__name__}:{each.__name__}']" for key, each in (("parts", part), ("bugs", bug)) if each
        ]
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        return command(config, [*settings, *named], out=out, **options)

    return outcome


def violation(outcome):
    assert outcome.exit_status == 1
    return outcome.summary["violations"][0]


class ReadsFromNobody(PullConnector):
    def __init__(self, node):
        super().__init__(node)
        start = self.copies.start
        self.copies.start = lambda copy, read: start(
            replace(copy, source=Memory(Address("prefill-0", 9))), read
        )


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_reading_from_an_incarnation_that_does_not_exist_is_a_violation(run, policy):
    found = violation(run(f"transfer.on_failure={policy}", bug=ReadsFromNobody))
    assert found["check"] == "outcome" and "with prefill-0#9, failed" in found["message"]


class MovesNothing(Connector):
    pass


@pytest.mark.parametrize("options", [{}, {"command": api.hunt, "scenarios": 3}], ids=["run", "hunt"])
def test_a_connector_that_moves_no_kv_is_no_pass(run, options):
    outcome = run(part=MovesNothing, **options)
    assert (outcome.exit_status, outcome.summary["ok"]) == (3, False)
    assert "MovesNothing loaded no KV" in outcome.summary["stopped"]


@pytest.mark.parametrize("options", [{}, {"command": api.hunt, "scenarios": 3}], ids=["run", "hunt"])
def test_a_bug_that_cannot_fire_on_the_model_is_a_warning(run, options):
    outcome = run("bugs=[zero-by-token-range]", **options)
    (warning,) = outcome.summary["warnings"]
    assert outcome.ok and "zero-by-token-range is on, but never fired" in warning


class ExpiresLate(Leases):
    ticks = 0

    def tick(self):
        self.ticks += 1
        if self.ticks % 3 == 0:
            super().tick()
        elif self.held:
            self.out.want_tick()


def test_a_silent_lease_must_not_outlive_its_time(run):
    drops = "{kind: drop, target: heartbeat}, {kind: drop, target: release, when: handoff}"
    silence = f"faults=[{drops}, {{kind: abort, when: handoff}}]"
    assert run(silence).ok
    found = violation(run(silence, bug=ExpiresLate))
    assert found["check"] == "leak" and "long after it fell silent" in found["message"]


class NoHeartbeats(PullConnector):
    def _renew(self, handoff):
        self.out.want_tick()


class DeafToHeartbeats(Leases):
    def tick(self):
        for lease in self.held.values():
            lease.age = getattr(lease, "age", 0) + 1
            lease.quiet_ticks = lease.age
        super().tick()


@pytest.mark.parametrize("bug", [NoHeartbeats, DeafToHeartbeats])
def test_a_lease_that_the_engine_lets_lapse_is_not_blamed_on_late_messages(run, bug):
    long_queue = ["engine.max_seqs=1", "workload.synthetic.output_tokens=40"]
    assert run(*long_queue).ok
    assert violation(run(*long_queue, bug=bug))["check"] in ("leak", "completion")


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_lease_that_the_set_up_cannot_keep_is_a_warning(run, policy):
    outcome = run("transfer.lease_s=0.02", "cost.latency_ms=200", f"transfer.on_failure={policy}")
    (warning,) = outcome.summary["warnings"]
    assert outcome.ok and "came late" in warning


@pytest.mark.parametrize("at_ms", range(0, 1000, 100))
def test_a_run_waits_for_a_slow_message_however_its_end_falls_between_probes(run, at_ms):
    """The heartbeat that explains the second request's failure comes seconds after it has failed."""
    requests = [{"prompt_token_ids": [1], "max_tokens": 2, "at_ms": ms} for ms in (0, at_ms)]
    delays = "[{message: heartbeat, request: 1, ms: 5000}, {sender: decode-0, receiver: driver, ms: 300}]"
    outcome = run(f"workload={{requests: {requests}}}", f"cost.delays={delays}", "transfer.on_failure=fail")
    (warning,) = outcome.summary["warnings"]
    assert outcome.ok and "came late" in warning


class NeverOffers(OffloadConnector):
    def offer(self, seq, hit):
        super().offer(seq, hit)


TWICE_THROUGH_THE_TIER = ["offload.blocks=64", "engine.prefix_cache=false", "workload.passes=2"]


def test_a_tier_that_is_written_and_never_hit_is_a_violation(run):
    assert run(*TWICE_THROUGH_THE_TIER).summary["exercised"]["hits.OffloadConnector"] == 4 * 64
    assert violation(run(*TWICE_THROUGH_THE_TIER, bug=NeverOffers))["check"] == "reuse"


def test_a_tier_that_the_workload_never_comes_back_to_is_a_warning(run):
    outcome = run("offload.blocks=64")
    assert outcome.ok and "OffloadConnector stored KV and never loaded" in outcome.summary["warnings"][0]


class OwnTier(OffloadConnector):
    pass


@pytest.mark.parametrize("options", [{}, {"command": api.hunt, "scenarios": 1}], ids=["run", "hunt"])
def test_a_named_connector_that_only_stores_is_no_pass(run, options):
    outcome = run("offload.blocks=64", "search.vary=[]", part=OwnTier, **options)
    assert outcome.summary["exercised"]["stores.OffloadConnector"] and outcome.exit_status == 3
    assert run(*TWICE_THROUGH_THE_TIER, "search.vary=[]", part=OwnTier, **options).ok


def test_loads_count_only_in_scenarios_that_pass():
    config = load_config("everything", [f"parts=['{__name__}:OwnTier']"])
    hunt = Hunt(scenarios=9, coverage=Counter({"loads.OffloadConnector": 3}), refusals=Counter())
    assert "loaded no KV" in untested_by_hunt(config, hunt)


def test_a_push_is_not_taken_for_a_tier_that_nobody_reads(run):
    summary = run("transfer.mode=push").summary
    assert summary["exercised"]["stores.PushWriter"] and not summary["warnings"]


def test_a_section_for_another_subject_is_a_warning(run):
    assert "the `sglang` section was not used" in run("sglang.allow_untested=true").summary["warnings"][0]


@pytest.mark.parametrize(
    "setting",
    ["vllm.connector=mine:Mine", "vllm.kv_transfer_config={decode: {}}", "sglang.args.all={page_size: 4}"],
)
def test_another_subjects_settings_are_refused(setting):
    with pytest.raises(InputError, match=f"needs `subject: {setting.partition('.')[0]}`"):
        load_config("demo", [setting])


@pytest.mark.parametrize(
    ("setting", "words"), [("engine.blocks=2", "raise engine.blocks"), ("workload.passes=2", "the limit")]
)
def test_millions_of_impossible_requests_are_refused_before_they_are_made(run, monkeypatch, setting, words):
    def load_few(config, *arguments):
        assert config.workload.limit
        return load(config, *arguments)

    load = experiment.load_workload
    monkeypatch.setattr(experiment, "load_workload", load_few)
    with pytest.raises(InputError, match=words):
        run("workload.synthetic.requests=10000000", setting)


def test_thousands_of_real_engines_are_refused_before_one_is_imported(run):
    with pytest.raises(InputError, match="8,192 ranks in all"):
        run("subject=vllm", "workers={prefill: 1024, decode: 1024}", "ranks={prefill: 4, decode: 4}")


class CachesItsTailInSilence(KvCache):
    def publish(self, seq):
        super().publish(seq)
        self.pool.cache((0, seq.request.id), seq.tables[0][-1])


class KeepsFailedStores(OffloadConnector):
    def on_event(self, event):
        return super().on_event(replace(event, copied=99) if hasattr(event, "copied") else event)


class ForgetsResets(KvCache):
    def reset(self):
        pass


@pytest.mark.parametrize(
    ("bug", "settings", "words"),
    [
        (CachesItsTailInSilence, [], "ends at token 80 is cached, but only 70 tokens are computed"),
        (
            KeepsFailedStores,
            ["offload.blocks=64", "faults=[{kind: transfer_fail, when: queued}]"],
            "offload slot",
        ),
        (ForgetsResets, ["workload.passes=2", "faults=[{kind: reset, request: 3}]"], "from before a reset"),
    ],
)
def test_caches_are_judged_by_what_enters_them_and_not_by_what_the_engine_says(run, bug, settings, words):
    assert run(*settings).ok
    found = violation(run(*settings, bug=bug))
    assert found["check"] == "publish" and words in found["message"]


class CrashesLate(Node):
    def handle(self, now_ns, *events):
        commands = super().handle(now_ns, *events)
        assert self.counters["loads.PullConnector"] < 2
        return commands


def test_the_summary_says_what_ran_and_what_it_did_even_through_a_crash(run):
    summary = run().summary
    assert summary["subject"]["name"] == "builtin" and summary["subject"]["version"]
    assert summary["exercised"] == {"hits.PullConnector": 280, "loads.PullConnector": 4, "preemptions": 0}
    crashed = run(bug=CrashesLate)
    assert violation(crashed)["check"] == "crash" and crashed.summary["exercised"]["loads.PullConnector"] >= 2


class KeepsQuietAboutDeaths(Dispatcher):
    def lost(self, worker):
        self.up.pop(worker.name, None)


def test_the_dispatcher_can_be_replaced_like_any_part(run):
    assert run("faults=[{kind: kill, request: 0}]").ok
    assert (
        violation(run("faults=[{kind: kill, request: 0}]", bug=KeepsQuietAboutDeaths))["check"] == "progress"
    )


def test_a_hang_says_what_its_request_waits_for(tmp_path):
    found = violation(api.run("completion-sent-once", out=tmp_path))
    assert f"On {found['worker']} it waits for the end of load" in found["message"]


def test_a_leak_names_the_owner_of_the_blocks(tmp_path):
    found = violation(api.run("wait-forever-after-abort", out=tmp_path))
    assert f"request {found['request']} wrote them last" in found["message"]
    assert found["history"][0].startswith(f"request {found['request']}: block ")


def test_like_violations_are_shown_once(run):
    outcome = run(bug=ReadsFromNobody)
    page = (outcome.folder / "report.html").read_text()
    assert len(outcome.summary["violations"]) == 4 and page.count('<section class="violation">') == 1
    assert "3 more like it, on request 1, 2, 3" in page


@pytest.mark.parametrize("step", ["summarize", "request_rows", "render_report"])
def test_a_signal_while_results_are_written_loses_no_violation(run, monkeypatch, step):
    work, shown = getattr(folder, step), []
    monkeypatch.setattr(folder, step, lambda *given: signal.raise_signal(signal.SIGINT) or work(*given))
    outcome = run("faults=[{kind: corrupt}]", on_verdict=shown.append)
    saved = json.loads((outcome.folder / "summary.json").read_text())
    assert violation(outcome)["check"] == saved["violations"][0]["check"] == "content"
    assert shown[0]["violations"] and saved["stopped"] == "interrupted"


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_loses_no_violation(run, monkeypatch):
    outcome = run(
        "faults=[{kind: corrupt}]", on_progress=lambda *_: monkeypatch.setattr(Path, "write_text", no_space)
    )
    saved = json.loads((outcome.folder / "summary.json").read_text())
    assert violation(outcome)["check"] == saved["violations"][0]["check"] == "content"
    assert "No space left" in saved["stopped"] and not saved["complete"]


@pytest.mark.parametrize("long_before", [False, True])
def test_a_verdict_on_a_full_disk_is_whole_json_within_the_room_that_it_has(
    tmp_path, monkeypatch, long_before
):
    out = folder.new_run_folder(tmp_path, "")
    found = [{"check": "output", "message": "x" * 100}] * 2000
    summary = {"format": 1, "ok": False, "complete": False, "stopped": "full", "violations": found}
    if long_before:
        folder.save_verdict(out, summary)
    room = (out / "summary.json").stat().st_size
    monkeypatch.setattr(Path, "write_text", no_space)
    folder.save_verdict(out, summary)
    assert json.loads((out / "summary.json").read_text())["violations"][0] == found[0]
    assert (out / "summary.json").stat().st_size <= room


def test_a_signal_while_outputs_are_checked_loses_no_wrong_output(run, monkeypatch):
    def check(record, *_):
        if record.request:
            raise KeyboardInterrupt
        return Violation("output", "a wrong token", 0)

    monkeypatch.setattr(runtime, "check_record", check)
    outcome = run()
    assert violation(outcome)["check"] == "output" and outcome.summary["stopped"] == "interrupted"


def test_an_error_later_in_a_hunt_loses_no_finding(run):
    def fail(*_):
        raise KeyError("kvrig's own")

    options = {"command": api.hunt, "scenarios": 2, "on_progress": fail}
    outcome = run("search.vary=[]", bug=ReadsFromNobody, **options)
    assert violation(outcome)["check"] == "outcome" and "kvrig's own" in outcome.summary["stopped"]
    with pytest.raises(KeyError):
        run(**options)


class OwnPull(PullConnector):
    pass


def test_a_part_in_the_place_of_a_connector_that_the_set_up_lacks_is_no_pass(run):
    assert run(part=OwnPull).ok
    assert run("transfer.mode=push", part=OwnPull).exit_status == 3


def test_a_load_whose_request_was_aborted_meanwhile_tests_nothing(run):
    assert run("faults=[{kind: abort, when: loading, rate: 1}]", part=OwnPull).exit_status == 3


def test_a_sweep_passes_only_if_a_named_connector_moved_kv_at_some_point(run):
    layouts = "sweep={workers: [{colocated: 1}, {prefill: 1, decode: 1}]}"
    used, idle = (run(layouts, part=part, command=api.sweep) for part in (OwnPull, MovesNothing))
    assert used.ok and len(used.summary["points"]) == 2
    assert used.summary["warnings"][0].startswith("at {workers: colocated: 1}: PullConnector loaded no KV")
    assert idle.exit_status == 3 and "MovesNothing loaded no KV" in idle.summary["stopped"]


@pytest.mark.parametrize("trouble", ["later error", "own error", "signal", "full disk", "full journal"])
def test_a_sweep_loses_no_violation(run, monkeypatch, trouble):
    launch, summarize = one_trial.launch, runner.summarize_sweep

    def troubled(experiment, address):
        result = launch(experiment, address)
        if trouble == "later error" and experiment.config.seed == 2:
            raise RunError("the workers did not start")
        if trouble == "own error":
            raise CutShort(result)
        if trouble == "full disk":
            monkeypatch.setattr(Path, "write_text", no_space)
        if trouble == "full journal":
            monkeypatch.setattr("cluster.experiments.sweep.journal.Journal._append", no_space)
        return result

    monkeypatch.setattr(one_trial, "launch", troubled)
    if trouble == "signal":
        monkeypatch.setattr(
            runner, "summarize_sweep", lambda *given: signal.raise_signal(signal.SIGINT) or summarize(*given)
        )
    outcome = run("faults=[{kind: corrupt}]", "sweep={seed: [1, 2]}", command=api.sweep)
    saved = json.loads((outcome.folder / "summary.json").read_text())
    assert violation(outcome)["check"] == saved["violations"][0]["check"] == "content"


def test_a_sweep_saves_a_violation_and_its_repro_before_it_goes_on(run, tmp_path):
    def look(done, total):
        (out,) = tmp_path.glob("*/trials.jsonl")
        saved.append(json.loads(out.with_name("summary.json").read_text())["violations"])
        assert out.with_name("repro-0-0.yaml").exists()

    saved = []
    outcome = run("faults=[{kind: corrupt}]", "sweep={seed: [1, 2]}", command=api.sweep, on_progress=look)
    assert outcome.summary["complete"] and saved[0][0]["message"] == violation(outcome)["message"]


def test_a_request_that_starts_afresh_after_a_reset_is_not_taken_for_its_older_load():
    faults = "faults=[{kind: reset, when: loading, request: 0}, {kind: transfer_fail, request: 0}]"
    requests = "workload.requests=[&a {prompt_token_ids: [1, 2, 3, 4, 5], max_tokens: 2}, *a]"
    setup = [
        "groups=[{kind: full}, {kind: window, window: 8}]",
        "engine.block_size=2",
        "workload.concurrency=1",
    ]
    result = run_scenario(load_config("everything", [faults, requests, *setup]))
    assert len(result.faults) == 2
    assert result.records[1].decode_prefix_hit == 4
    assert result.violations == []


def test_a_log_probability_that_is_lost_in_a_push_is_a_wrong_output(monkeypatch):
    config = load_config(
        "everything", ["transfer.mode=push", "workload.requests=[{prompt_token_ids: [1], max_tokens: 2}]"]
    )
    assert run_scenario(config).violations == []
    monkeypatch.setattr(Sequence, "logprob", property(lambda _: 0.0, lambda *_: None), raising=False)
    assert [violation.rule for violation in run_scenario(config).violations] == ["wrong-logprobs"]


ONE_REQUEST = "workload.requests=[{prompt_token_ids: [1, 2], max_tokens: 2}]"


@pytest.mark.parametrize(("method", "answer"), [("reports_now", False), ("rank_copies", [])])
def test_an_operation_that_its_ranks_never_report_is_a_violation_and_no_endless_run(
    monkeypatch, method, answer
):
    monkeypatch.setattr(RankGroup, method, lambda *_: answer)
    result = run_scenario(load_config("everything", ["ranks={prefill: 2, decode: 2}", ONE_REQUEST]))
    assert result.violations[0].rule == "never-reported"


def test_a_request_that_wants_no_experts_gets_none_and_still_leaves_them_for_a_later_hit():
    request = "prompt_token_ids: [1, 2, 3], max_tokens: 2"
    requests = f"workload.requests=[{{{request}, wants_experts: false}}, {{{request}, at_ms: 500}}]"
    settings = ["model=tiny-moe", "capture_experts=true", "engine.block_size=2", requests]
    result = run_scenario(load_config("everything", settings))
    assert result.violations == []
    assert [(bool(record.experts), record.prefix_hit) for record in result.records] == [(False, 0), (True, 2)]


def test_a_death_does_not_excuse_a_lease_that_ignores_its_revocation(monkeypatch):
    config = load_config("everything", [ONE_REQUEST, "faults=[{kind: kill, when: handoff}]"])
    assert run_scenario(config).violations == []
    heed = Leases.on_event
    monkeypatch.setattr(
        Leases,
        "on_event",
        lambda self, event: not isinstance(getattr(event, "message", None), Abort) and heed(self, event),
    )
    assert [violation.rule for violation in run_scenario(config).violations] == ["lease-outlives-its-release"]


def test_what_is_stored_after_a_reset_can_be_hit_though_the_request_looked_nothing_up():
    """With no prefix cache, and after a failed load, nothing else would renew its hashes."""
    settings = [
        "groups=[{kind: full}]",
        "workers={colocated: 1}",
        "engine={block_size: 2, steps_in_flight: 1, prefix_cache: false}",
        "offload.blocks=8",
        "workload={concurrency: 1, requests: [&a {prompt_token_ids: [1, 5, 1], max_tokens: 1}, *a, *a]}",
        "faults=[{kind: transfer_fail, request: 1}, {kind: reset, when: recomputing, request: 1}]",
    ]
    result = run_scenario(load_config("everything", settings))
    assert (len(result.faults), result.violations, result.records[2].offload_hit) == (2, [], 2)
