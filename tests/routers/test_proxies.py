"""The suite on a correct proxy, on proxies with one bug each, and on programs that never serve.

All share one prefill and one decode server, which take most of the time to start.
"""

import asyncio
import json
import os
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from cluster.config.file import load_config
from cluster.protocol.errors import RunError
from cluster.routers.cases import CASES
from cluster.routers.launch import prepare_router
from cluster.routers.notes import Expire
from cluster.routers.servers.fleet import running_fleet
from cluster.routers.stage import completion
from cluster.routers.suite import Suite
from tests.support.routers import EXAMPLE, VLLMS_OWN, needs_servers

pytestmark = needs_servers

BUGGY = Path(__file__).with_name("buggy_proxy.py")
OPTIONS = ["--port", "{port}", "--prefill", "{prefill_url}", "--decode", "{decode_url}"]
SHORT = ("transfer.lease_s=6", "router.known=[]")
HASTY = "router.patience_s=15"  # for a proxy that is meant to use it up


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    experiment = prepare_router(load_config(EXAMPLE))
    servers = running_fleet(experiment.config, experiment.layout, tmp_path_factory.mktemp("servers"))
    with asyncio.Runner() as runner:
        yield runner, runner.run(servers.__aenter__())
        runner.run(servers.__aexit__(None, None, None))


@pytest.fixture
def suite(fleet, tmp_path):
    def run(*overrides, command=None):
        commands = [f"router.command={json.dumps(command)}"] if command else []
        experiment = prepare_router(load_config(EXAMPLE, [*commands, *overrides]))
        (tmp_path / "logs").mkdir()
        return fleet[0].run(Suite(experiment, fleet[1], tmp_path, lambda _: None).run())

    before = set(psutil.Process().children())
    yield run
    assert set(psutil.Process().children()) <= before


def buggy(name):
    return ["python", str(BUGGY), name, *OPTIONS]


def findings(result):
    return {case.name: case.findings for case in result.cases if case.findings}


def test_a_correct_proxy_has_only_vllms_own_findings(suite):
    result = suite("transfer.lease_s=6")
    assert findings(result) == VLLMS_OWN
    assert {party for case in result.cases for party in case.at_fault} == {"engine"}
    assert [case.name for case in result.cases if not case.ok] == ["several-workers"]
    assert result.violations == []  # the example knows them all
    assert result.counters["loads.NixlConnector"] > 50


@pytest.mark.parametrize(
    ("bug", "case", "finding"),
    [
        ("KeepsMinTokens", "min-tokens", "outcome/other-status"),
        ("RestoresMaxTokensAsZero", "no-max-tokens", "outcome/other-status"),
        ("RelaysNoHandOff", "plain", "reuse/not-handed-off"),
        ("PairsLegsByClientsId", "shared-request-id", "content/handoff-of-another-request"),
        ("DropsDecodeLeg", "hang-up-between-legs", "leak/handoff-dropped"),
        ("HangUpsOpenBreaker", "many-hang-ups", "progress/never-recovers"),
        ("RetriesWithOldHandOff", "decode-reset", "content/handoff-sent-again"),
        ("WaitsAfterPrefillFails", "prefill-unavailable", "progress/no-answer"),
        ("PrefillMakesAllTokens", "plain", "reuse/prefill-decodes"),
        ("ReversesBlocks", "plain", "content/handoff-altered"),
        ("AsksForOneTokenLess", "plain", "outcome/other-text"),
        ("EndsBrokenStreamQuietly", "stream-reset", "outcome/cut-short"),
    ],
)
def test_a_planted_bug_is_caught_and_blamed_on_the_router(suite, bug, case, finding):
    patience = [HASTY] if finding.startswith("progress") else []
    result = suite(*SHORT, *patience, f"router.cases=[{case}]", command=buggy(bug))
    assert finding in findings(result)[case]
    assert {each.at_fault for each in result.violations} == {"router"}


def test_a_finding_shows_both_legs_as_commands(suite):
    result = suite(*SHORT, "router.cases=[plain]", command=buggy("ReversesBlocks"))
    commands = [shlex.split(line) for line in result.violations[0].history if "curl" in line]
    assert [words[1] for words in commands] == [
        f"${to}/v1/completions" for to in ("ROUTER", "PREFILL", "DECODE")
    ]
    client, prefill, decode = (json.loads(words[-1]) for words in commands)
    assert client["prompt"] == prefill["prompt"] == decode["prompt"]
    assert prefill["max_tokens"] == 1 and decode["kv_transfer_params"]["remote_block_ids"]


def test_a_workload_and_its_faults_go_through_the_router(suite):
    workload = (
        "workload={concurrency: 3, passes: 2, synthetic: "
        "{requests: 6, prefixes: 2, prefix_tokens: 32, prompt_tokens: [3, 20], output_tokens: 5}}"
    )
    faults = (
        "faults=[{kind: abort, when: decode, request: 0}, {kind: reject, when: handoff, request: 2}, "
        "{kind: stall, when: prefill, request: 3}, {kind: error, when: decode, after: 1, request: 4}]"
    )
    result = suite(*SHORT, "router.cases=[workload]", workload, faults)
    assert [(case.name, case.ok) for case in result.cases] == [("workload", True), ("healed", True)]
    assert sorted(fault.request for fault in result.faults) == [0, 2, 3, 4, 6, 8, 9, 10]
    assert result.counters["excused.failed-after-a-fault"] >= 2  # the proxy may retry after a reset


def test_a_workload_goes_on_after_a_kill_and_a_repeated_leg_is_vllms_fault(suite):
    workload = "workload={concurrency: 1, synthetic: {requests: 3, prompt_tokens: 20, output_tokens: 4}}"
    faults = "faults=[{kind: kill, when: decode, request: 0}, {kind: retry, request: 2}]"
    result = suite(*SHORT, "router.cases=[workload]", workload, faults)
    assert [(fault.kind, fault.worker) for fault in result.faults] == [
        ("kill", "decode-0"),
        ("retry", "decode-0"),
    ]
    assert {(each.id, each.request) for each in result.violations} >= {
        ("completion/lease-of-a-repeated-leg", 2)
    }
    assert {each.at_fault for each in result.violations} == {"engine"}


def test_a_workload_shows_a_bug_at_its_request(suite):
    requests = (
        "[{prompt_token_ids: [1, 2, 3], max_tokens: 2}, {prompts: [[4, 5, 6], [7, 8, 9]], max_tokens: 2}]"
    )
    result = suite(*SHORT, "router.cases=[workload]", f"workload.requests={requests}")
    assert findings(result) == {"workload": VLLMS_OWN["two-prompts"]}
    assert {each.request for each in result.violations} == {1}


def test_a_router_that_dies_is_a_finding_with_its_log_and_is_started_again(suite):
    result = suite(*SHORT, "router.cases=[stream, token-ids]", command=buggy("DiesOnStreams"))
    crash = result.violations[0]
    assert (crash.case, crash.id, crash.at_fault) == ("stream", "crash/router-died", "router")
    assert "exited with status 7" in crash.message and crash.history[-1] == "cannot relay a stream"
    assert [case.name for case in result.cases if case.ok] == ["token-ids"]


def test_an_engine_that_dies_is_blamed_and_started_again(suite, monkeypatch):
    async def dies(stage):
        server = stage.fleet.of("decode")[0]
        os.killpg(server.pid, signal.SIGKILL)
        await stage.until(lambda: not server.is_up)
        await stage.ask(completion(stage.text()))

    monkeypatch.setitem(CASES, "dies", dies)
    result = suite(*SHORT, "router.cases=[dies]")
    assert findings(result) == {"dies": ["crash/engine-died"]} and result.cases[0].at_fault == ["engine"]


def test_blocks_that_no_lease_explains_are_a_leak(suite, fleet, monkeypatch):
    prefill, history = fleet[1].of("prefill")[0], fleet[1].history
    hidden = []

    async def leaks(stage):
        await stage.ask_directly(
            prefill, completion(stage.text()), kv_transfer_params={"do_remote_decode": True}
        )
        await prefill.holdings(600)
        hidden.append(list(history.leases.values())[-1])
        hidden[0].state = "released"  # as if the engine had said so, and kept the blocks

    monkeypatch.setitem(CASES, "leaks", leaks)
    result = suite(*SHORT, HASTY, "router.cases=[leaks]")
    prefill.order(Expire(hidden[0].name))
    assert [(each.id, each.message) for each in result.violations] == [
        ("leak/held-at-rest", "At rest, prefill-0 holds 3 blocks and 1 requests.")
    ]


@pytest.mark.parametrize(
    ("code", "settings", "cause"),
    [
        ("raise SystemExit(4)", [], "exited with status 4 before it was ready"),
        ("signal.pause()", ["router.patience_s=5"], "did not listen on http://127.0.0.1"),
        ("serve('127.0.0.1')", ["router.ready=/health", HASTY], "did not answer GET /health with 200"),
        ("serve('127.0.0.1')", ["router.register={path: /w, body: {}}"], "gave HTTP 501"),
        ("serve('127.0.0.1')", [HASTY], r"did not serve a plain request \(the last one got HTTP 501"),
    ],
)
def test_a_router_that_never_serves_is_an_error_with_its_log(suite, code, settings, cause):
    with pytest.raises(RunError, match=cause) as error:
        suite(*settings, command=program(code))
    assert "router.log, ends:" in str(error.value) and "    starting up" in str(error.value)


def test_without_a_namespace_a_router_that_binds_every_address_is_ended(suite):
    with pytest.raises(RunError, match=r"listens on 0\.0\.0\.0"):
        suite("router.isolate=false", command=program("serve('0.0.0.0')"))


def program(code):
    prelude = (
        "import signal, sys; from http.server import *; print('starting', 'up', flush=True); "
        "Handler = type('H', (BaseHTTPRequestHandler,), dict(log_message=lambda *_: None)); "
        "serve = lambda host: HTTPServer((host, int(sys.argv[1])), Handler).serve_forever(); "
    )
    return [sys.executable, "-c", prelude + code, "{port}"]
