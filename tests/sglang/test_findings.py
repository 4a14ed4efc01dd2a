"""The shipped repros of what the search finds in SGLang, and bugs that are put into it."""

import re
from functools import partial
from pathlib import Path

import pytest

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.findings.severity import severity_of
from cluster.findings.shipped import looks_like
from cluster.protocol.results import Finding
from cluster.search.export import _failure_of
from cluster.search.trial import run_scenario, try_scenario
from cluster.subjects.registry import subject_for
from tests.support.sglang import needs_sglang, scenarios, sglang_class

ROOT = Path(__file__).parents[2]
FINDINGS = {path.stem: load_config(path).fails.finding for path in (ROOT / "configs/sglang").iterdir()}
NO_HOLD = "sglang.env.all={SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE: false}"


@needs_sglang
@pytest.mark.parametrize("name", FINDINGS)
def test_a_repro_gives_its_finding(name):
    config = prepare(load_config(name)).config
    trial = try_scenario(config)
    assert (trial.finding, severity_of(trial.violation)) == (FINDINGS[name], config.fails.severity)
    assert looks_like(Finding(trial.finding, 0, config, trial.violation, [], shrunk=True)).name == name


@needs_sglang
def test_a_finding_names_the_options_that_it_needs_and_passes_without_them():
    note = try_scenario(load_config("sglang-window-page-never-sent")).violation.note
    assert "decode.disaggregation_decode_enable_radix_cache=True" in note
    assert not try_scenario(load_config("sglang-window-page-never-sent", ["sglang.args.decode={}"])).finding


@needs_sglang
def test_a_documented_limit_is_marked():
    assert (
        "a limit that SGLang documents"
        in try_scenario(load_config("sglang-write-outlives-hold")).violation.note
    )


@needs_sglang
@pytest.mark.parametrize("gbps", [0.001, 200], ids=["slow", "over before decode's next turn"])
def test_a_late_write_is_that_limit_only_if_the_pages_were_held(gbps):
    late = [
        "faults=[{kind: abort, at_ms: 1000, request: 0}]",
        f"cost={{prefill_ms: [60000, 0, 0], link_gbps: {gbps}}}",
        "cost.delays=[{message: release, ms: 100000}, {message: push_query, ms: 100000}]",
    ]
    found = [
        try_scenario(load_config("sglang-write-outlives-hold", each)).finding
        for each in (late, [*late, NO_HOLD])
    ]
    assert found == ["race/write-outlives-hold", "race/write-into-freed-page"]


def finds(check, count, *overrides):
    trials = map(try_scenario, scenarios(count, *overrides))
    return any(trial.finding == check for trial in trials)


@needs_sglang
def test_the_search_needs_the_deferred_release():
    assert finds("race/write-into-freed-page", 60, NO_HOLD)


@needs_sglang
def test_a_page_left_out_of_a_transfer_is_found(monkeypatch):
    sender = sglang_class("disaggregation.mooncake.conn:MooncakeKVManager")
    send = sender.send_kvcache

    def skip_the_first(self, session, source, pointers, target, *rest, **options):
        return send(self, session, source[1:], pointers, target[1:], *rest, **options)

    monkeypatch.setattr(sender, "send_kvcache", skip_the_first)
    assert any(
        each.violation and each.violation.check == "content" for each in map(try_scenario, scenarios(10))
    )


@needs_sglang
@pytest.mark.parametrize(
    ("name", "overrides"),
    [("sglang-window-page-never-sent", []), ("sglang-draft-kv-never-restored", ["ranks.decode=2"])],
)
def test_an_exported_test_fails_without_kvrig(name, overrides):
    repro = load_config(name, overrides)
    violation = run_scenario(repro).violations[0]
    test = subject_for(repro).exporter.export(repro, violation, partial(run_scenario, repro))
    assert not re.search(r"(from|import) cluster", test.source)
    assert test.fails_with in _failure_of(test.source, "test_exported.py")
