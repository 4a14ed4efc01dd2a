"""The shipped configs, on whichever vLLM is installed: a repro fails where it says, and a connector loads."""

import pytest

from cluster.config.file import load_config, shipped_configs
from cluster.driver.experiment import prepare
from cluster.findings.severity import severity_of
from cluster.findings.shipped import looks_like
from cluster.protocol.errors import InputError
from cluster.protocol.results import Finding
from cluster.search.trial import try_scenario
from cluster.subjects.registry import subject_for
from tests.support.vllm import REPROS, needs_vllm, release, run

CONNECTORS = sorted(
    {name for name in shipped_configs() if name.startswith("vllm-")}
    - {*REPROS, "vllm-defaults", "vllm-real", "vllm-router"}
)
# Before these releases, each of these repros meets another bug first.
OLDER_BUG_FIXED_IN = {
    "vllm-prompts-outgrow-pool": 35,
    "vllm-moriio-abort-in-load": 35,
    "vllm-moriio-keeps-write-state": 35,
    "vllm-moriio-backoff-counts-reads": 36,
}


def prepared(name):
    try:
        return prepare(load_config(name))
    except InputError as error:
        assert "need" in str(error) and "vLLM 0." in str(error)
        assert name not in REPROS or f"0.{release()}" not in REPROS[name].releases
        assert release() < 36 or "lmcache" in name
        pytest.skip(str(error))


@needs_vllm
@pytest.mark.parametrize("name", REPROS)
def test_a_repro_fails_on_the_releases_that_have_its_bug_and_on_no_other(name):
    experiment, fails = prepared(name), REPROS[name]
    trial, listed = try_scenario(experiment.config), f"0.{release()}" in fails.releases
    assert not trial.refusal
    assert (trial.finding or "").startswith(fails.finding) == listed
    if fails.releases[-1] == f"0.{release()}":
        assert severity_of(trial.violation) == fails.severity
        found = Finding(trial.finding, 0, experiment.config, trial.violation, [], shrunk=True)
        assert looks_like(found).name == name
    assert listed or not trial.finding or release() < OLDER_BUG_FIXED_IN.get(name, 33)
    assert any("known to fail on" in notice for notice in experiment.notices) != listed


@needs_vllm
@pytest.mark.parametrize("name", CONNECTORS)
def test_a_connector_loads_kv_under_its_faults(name):
    config = prepared(name).config
    if (name, release()) == ("vllm-mooncake", 31):
        pytest.skip("an abort during a load kills that release's engine")
    result, connectors = run(name), subject_for(config).named_connectors(config)
    its_own = [REPROS["vllm-lmcache-keeps-ids"].finding] if name == "vllm-lmcache" else []
    assert [f"{each.check}/{each.rule}" for each in result.violations] == its_own
    assert connectors and all(result.counters[f"loads.{connector}"] for connector in connectors)
    assert {fired.kind for fired in result.faults} == {fault.kind for fault in config.faults}
    assert not any(counter.startswith("unrepeatable") for counter in result.counters)


@needs_vllm
def test_only_a_fault_that_is_asked_to_breaks_the_contract_and_the_finding_says_so():
    assert "broke vLLM's contract" in run("vllm-repeated-completion").violations[0].note
    assert run("vllm-repeated-completion", "faults.0.breaks_contract=false").violations == []
    assert run("vllm-half-written-store", "faults.0.breaks_contract=false").violations == []
    assert run("vllm-window-hole").violations[0].note == ""


@needs_vllm
def test_a_retry_finding_names_who_sends_the_leg_again():
    note = run("vllm-retry-released-handoff").violations[0].note
    assert "service mesh" in note and "smg" in note
