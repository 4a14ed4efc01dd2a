"""The short test that `kvrig export` writes for a finding of the scheduler's alone."""

import ast
import json
import traceback
from functools import partial
from itertools import count

import pytest

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.search import export
from cluster.search.short_test import proven_short_test
from cluster.search.trial import run_scenario, with_inline_requests
from cluster.subjects.registry import subject_for
from tests.support.vllm import REPROS, needs_vllm, release
from tests.vllm.test_export import HOSTILE

pytestmark = needs_vllm
SHORTER_PROMPT = "workload.requests=[{prompt_token_ids: [2, 4, 3, 1, 2, 0, 4, 5, 0, 1], max_tokens: 1}]"
ONE_WORKER = ("workers={colocated: 1, prefill: 0, decode: 0}", "groups=[{kind: full}]")


def scenario(name, *overrides):
    return with_inline_requests(prepare(load_config(name, ["search.vary=[]", *overrides])))


def written(config):
    return subject_for(config).exporter.short_test(config, lambda each: partial(run_scenario, each))


@pytest.fixture
def failure_of(tmp_path_factory):
    """In this process, which saves importing vLLM again."""

    def run(source):
        names = {}
        exec(source, names)
        (test,) = [each for name, each in names.items() if name.startswith("test_")]
        try:
            test(tmp_path_factory.mktemp("model"))
        except Exception:
            return traceback.format_exc().replace('", line ', ":")
        return ""

    return run


@pytest.mark.parametrize(
    "name",
    [
        "vllm-failed-load-behind-window",
        "vllm-mooncake-stop-token",
        "vllm-moriio-keeps-ids",
        "vllm-second-reset",
        "vllm-sessions-fill-pool",
        "vllm-state-hand-off-unused",
    ],
)
def test_a_finding_of_the_schedulers_fails_its_short_test(name, failure_of):
    if f"0.{release()}" not in REPROS[name].releases:
        pytest.skip("this release does not have it")
    test = written(scenario(name))
    assert test.fails_with in failure_of(test.source)


@pytest.mark.parametrize("name", ["vllm-push-lost-write", "vllm-two-prompts", "vllm-restart-keeps-clock"])
def test_a_finding_of_a_workers_or_a_servers_has_none(name):
    assert written(scenario(name)) is None


def test_a_crash_on_a_report_that_breaks_the_contract_is_not_the_schedulers(failure_of):
    assert failure_of(written(scenario("vllm-repeated-completion")).source) == ""


def leak(real, manager, request):
    manager.block_pool.get_new_blocks(1)
    real(manager, request)


def cache_ahead(real, manager, request, *arguments, **keywords):
    blocks = real(manager, request, *arguments, **keywords)
    real(manager, request, request.num_tokens - request.num_computed_tokens)
    return blocks


@pytest.mark.parametrize(("method", "bug"), [("free", leak), ("allocate_slots", cache_ahead)])
def test_it_fails_with_a_planted_bug_and_passes_without(method, bug, failure_of):
    config = scenario("vllm-window-hole", *ONE_WORKER, "engine.max_batched_tokens=4")
    subject_for(config).import_engine(config)
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    from cluster.standins.patching import watching

    with watching({(KVCacheManager, method): bug}):
        test = written(config)
        assert test.fails_with in failure_of(test.source)
    assert failure_of(test.source) == ""


def test_it_is_kept_only_if_it_fails_as_the_repro_does_and_passes_on_a_control(failure_of):
    sizes, passing = [scenario("vllm-window-hole")], [scenario("vllm-window-hole", SHORTER_PROMPT)]
    source = proven_short_test(sizes, passing, failure_of)
    assert source.count("\n") < 125 and "monkeypatch" not in source
    failure, runs = failure_of(source), count()
    assert proven_short_test(sizes, [], failure_of) is None
    assert proven_short_test(sizes, passing, lambda _: failure) is None
    assert proven_short_test(sizes, passing, lambda _: "" if next(runs) else "TypeError: moved") is None


def test_a_users_text_stays_text(failure_of):
    text = f"{HOSTILE}\\ {{x}} \N{LINE SEPARATOR}refused import cluster"
    connector = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {text: text},
    }
    request = {"prompt_token_ids": [1] * 11, "max_tokens": 1, "cache_salt": "it's " + text.replace('"', "")}
    overrides = {
        "vllm.kv_transfer_config": {"prefill": connector, "decode": connector},
        "workload.requests": [request],
    }
    test = written(scenario("vllm-window-hole", *[f"{k}={json.dumps(v)}" for k, v in overrides.items()]))
    constants = {node.value for node in ast.walk(ast.parse(test.source)) if isinstance(node, ast.Constant)}
    assert {text, request["cache_salt"]} <= constants
    assert test.fails_with in failure_of(test.source)


@pytest.mark.slow
def test_it_fails_with_none_of_kvrigs_environment(monkeypatch):
    from cluster.subjects.vllm.installed import OFFLINE

    test = written(scenario("vllm-failed-load-blocks-queue"))
    for name in OFFLINE.keys() - {"VLLM_HOST_IP"}:
        monkeypatch.delenv(name)
    assert test.fails_with in export._failure_of(test.source, "test_it.py")


@pytest.mark.slow
def test_a_scheduler_half_that_opens_a_socket_has_none():
    config, runs = scenario("vllm-priority-caches-unwritten"), []

    def failure_of(source):
        runs.append("began")
        runs.append(export._failure_of(source, "test_it.py"))
        return runs[-1]

    assert proven_short_test([config], [config], failure_of) is None
    assert runs == ["began"]
