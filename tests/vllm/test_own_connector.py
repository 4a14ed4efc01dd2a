"""A user's connector, by way of the shipped example."""

from collections import Counter

import pytest

from cluster import api
from cluster.config.file import load_config
from cluster.protocol.errors import InputError
from cluster.search.gate.compare import worse
from cluster.search.trial import run_scenario, try_scenario
from cluster.subjects.vllm import Load, Store
from tests.support.vllm import first_violation, needs_vllm, run, scenarios

pytestmark = needs_vllm

EXAMPLE = "vllm-own-connector"
WORKLOAD = (
    "workload={synthetic: {requests: 3, prompt_tokens: 14, output_tokens: 3}, concurrency: 1, passes: 2}",
    "engine.prefix_cache=false",
)


@pytest.fixture
def example():
    run(EXAMPLE, *WORKLOAD)  # imports vLLM as kvrig does
    from cluster.subjects.vllm import example

    return example


def test_the_example_survives_a_search_in_which_it_loads_and_loads_fail():
    configs = [*scenarios(20, EXAMPLE), *scenarios(8, EXAMPLE, "search.faults=[transfer_fail]")]
    results = [run_scenario(config) for config in configs]
    assert [violation for result in results for violation in result.violations] == []
    assert any(record.offload_hit for result in results for record in result.records)
    assert sum((result.counters for result in results), Counter())["transfers.failed"]


def test_the_example_works_beside_nixl_with_blocks_that_both_hold():
    result = run(EXAMPLE, *WORKLOAD, "workers={prefill: 1, decode: 1}")
    assert result.violations == []
    assert [record.offload_hit for record in result.records] == [0, 0, 0, 12, 12, 12]


def test_a_run_says_that_nixl_hands_off_and_fails_if_the_connector_then_moves_nothing(tmp_path):
    short = "workload={synthetic: {requests: 2, prompt_tokens: 3, output_tokens: 1}}"
    outcome = api.run(EXAMPLE, [short, "workers={prefill: 1, decode: 1}"], out=tmp_path)
    assert "NixlConnector, not cluster.subjects.vllm.example:PromptStore" in outcome.summary["notices"][0]
    assert outcome.summary["exercised"]["loads.NixlConnector"] == 2
    assert outcome.exit_status == 3


def test_saving_a_prompt_that_was_cut_short_is_found(example, monkeypatch):
    def careless(self, request):
        return min(request.num_prompt_tokens, request.num_computed_tokens + -request.num_computed_tokens % 4)

    monkeypatch.setattr(example.PromptStore, "savable_tokens", careless)
    assert any(v and v.check == "publish" for v in map(first_violation, scenarios(1000, EXAMPLE)))


@pytest.mark.parametrize("blocking", [True, False])
def test_a_connector_that_waits_for_nothing_needs_blocking_copies(example, monkeypatch, blocking):
    store, copies = example.PromptStore, example.copies
    match, finish = store.get_num_new_matched_tokens, store.request_finished

    def finish_at_once(self, request, block_ids):
        finish(self, request, block_ids)
        self.saved.update(self.saving.pop(request.request_id, {}))
        return False, None

    monkeypatch.setattr(store, "get_num_new_matched_tokens", lambda *call: (match(*call)[0], False))
    monkeypatch.setattr(store, "request_finished", finish_at_once)
    monkeypatch.setattr(example, "copies", lambda plan: [o._replace(blocking=blocking) for o in copies(plan)])
    result = run(EXAMPLE, *WORKLOAD)
    assert bool(result.violations) != blocking
    assert not blocking or result.records[-1].offload_hit == 12


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("copy", "neither a Load nor a Store"),
        (Load("nobody", [0], [1]), "names no request"),
        (Store("1", [1, 2], [0]), "as many slots as blocks"),
        (Store("1", [99999], [0]), "outside the pool"),
    ],
)
def test_a_copy_that_makes_no_sense_is_bad_input(example, monkeypatch, order, message):
    monkeypatch.setattr(example, "copies", lambda plan: [order])
    with pytest.raises(InputError, match=message):
        run(EXAMPLE, *WORKLOAD)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("vllm.connector=nowhere:Mine", "vllm.connector: cannot load .* PYTHONPATH"),
        ("vllm.copies=json", "vllm.copies: 'json' is not of the form"),
        ("vllm.copies=math:pi", "is not a function"),
        ("vllm.connector=json:JSONDecoder", "does not start with this config"),
        ("groups=[{kind: full}, {kind: window, window: 8}]", "lacks `SupportsHMA`"),
    ],
)
def test_a_connector_that_cannot_be_used_is_bad_input(override, message):
    with pytest.raises(InputError, match=message):
        run(EXAMPLE, override)


@pytest.mark.parametrize(
    ("error", "is_a_crash"),
    [(KeyError(3), True), (AssertionError(), True), (AssertionError("no MLA"), False), (ValueError(), False)],
)
def test_not_starting_is_worse_than_a_base_that_starts_unless_it_is_meant(monkeypatch, error, is_a_crash):
    (config,) = scenarios(1, EXAMPLE)
    base = try_scenario(config)

    def fail(*_):
        raise error

    monkeypatch.setattr("vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1.__init__", fail)
    changed = try_scenario(config)
    assert "does not start" in changed.refusal and not changed.finding
    assert [each.violation.check for each in worse(changed, base)] == ["crash"] * is_a_crash
    assert worse(changed, changed) == []


def test_a_config_is_read_without_importing_its_connector():
    """It would import vLLM before the stand-ins are in place."""
    drawn = ["thread_order=1", "faults=[{kind: library_delay}]", "vllm.connector=not_there:Connector"]
    assert load_config(EXAMPLE, drawn).thread_order == 1
