"""The connectors on Mooncake, MoRI and LMCache: each loads, repeats, and has a planted bug found."""

import gc
from types import CoroutineType

import pytest

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.protocol.errors import InputError
from cluster.search.trial import run_scenario
from tests.support.vllm import needs_vllm, release, run, scenarios, wrap

pytestmark = needs_vllm

V1 = "distributed.kv_transfer.kv_connector.v1"
QUIET = ("search.vary=[pool, policies, workload, timing]", "faults=[]")


def skip_unless_it_runs(name):
    if name == "vllm-mooncake-pull" and release() < 36:
        pytest.skip("this vLLM lacks it")
    if name == "vllm-lmcache" and release() > 33:
        pytest.skip("LMCache does not support this vLLM")


@pytest.mark.parametrize(
    "name",
    ["vllm-mooncake", "vllm-mooncake-pull", "vllm-mooncake-store", "vllm-moriio-write", "vllm-lmcache"],
)
def test_a_run_repeats_and_leaves_nothing(name):
    skip_unless_it_runs(name)
    result = run(name)
    assert run(name).digest == result.digest
    gc.collect()
    assert {type(each).__name__ for each in gc.get_objects()}.isdisjoint(["EngineCore", "StorageManager"])


def test_a_run_leaves_no_coroutine_of_mooncakes_to_complain_at_exit():
    for _ in range(2):  # what the first leaves is frozen with its imports
        run("vllm-mooncake", "workload.limit=1")
    waiting = [each for each in gc.get_objects() if type(each) is CoroutineType and each.cr_frame]
    assert [each for each in waiting if "mooncake" in each.cr_code.co_filename] == []


def leaves_out_the_last_range(patch):
    def shorter(send, worker, session, *columns):
        return send(worker, session, *[column[:-1] for column in columns])

    wrap(patch, f"{V1}.mooncake.mooncake_connector:MooncakeConnectorWorker", "_send_blocks", shorter)


def stores_before_the_step_ends(patch):
    def at_once(handle, thread, request):
        request.current_event = None
        handle(thread, request)

    package = "mooncake_store" if release() >= 35 else "mooncake.store"
    wrap(patch, f"{V1}.{package}.worker:KVCacheStoreSendingThread", "_handle_request", at_once)


def waits_for_no_transfer(patch):
    wrap(
        patch,
        f"{V1}.moriio.moriio_engine:MoRIIOWrapper",
        "waiting_for_transfer_complete",
        lambda *_, **__: None,
    )


def records_no_event(patch):
    from lmcache.integration.vllm.vllm_multi_process_adapter import LMCacheMPWorkerAdapter
    from lmcache.v1.platform.devices.cpu.stub_cpu_device import StubEvent

    patch.setattr(LMCacheMPWorkerAdapter, "create_recorded_event", lambda _: StubEvent())


@pytest.mark.parametrize(
    "name, plant",
    [
        ("vllm-mooncake", leaves_out_the_last_range),
        ("vllm-mooncake-store", stores_before_the_step_ends),
        ("vllm-moriio-write", waits_for_no_transfer),
        ("vllm-lmcache", records_no_event),
    ],
)
def test_a_planted_bug_is_found_in_a_scenario_that_passes_without_it(name, plant):
    skip_unless_it_runs(name)
    for config in scenarios(20, name, *QUIET):
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            checks = [violation.check for violation in run_scenario(config).violations]
        if checks and not run_scenario(config).violations:
            assert checks[0] in ("race", "content", "publish")
            return
    pytest.fail("no scenario showed it")


def test_a_step_may_read_a_failed_load_only_if_the_worker_reports_it():
    failing = ("faults=[{kind: transfer_fail, when: loading, request: 0}]", "workload.limit=2")
    assert run("vllm-moriio-read", *failing).violations == []
    with pytest.MonkeyPatch.context() as patch:
        connector = f"{V1}.moriio.moriio_connector:MoRIIOConnector"
        wrap(patch, connector, "get_block_ids_with_load_errors", lambda *_: set())
        assert run("vllm-moriio-read", *failing).violations[0].check == "content"


def test_moriio_cannot_write_to_one_of_two_decode_workers():
    with pytest.raises(InputError, match="one decode worker"):
        run("vllm-moriio-write", "workers.decode=2")


@pytest.mark.parametrize("runtime", ["sim", "ray"])
def test_lmcache_is_refused_on_a_release_that_it_does_not_support(runtime):
    if release() <= 33:
        pytest.skip("it supports this one")
    with pytest.raises(InputError, match="LMCacheMPConnector cannot run"):
        prepare(load_config("vllm-lmcache", [f"runtime={runtime}"]))


@pytest.mark.parametrize("name", ["vllm-mooncake", "vllm-moriio-read", "vllm-mooncake-store"])
def test_a_subclass_of_a_shipped_connector_needs_nothing_of_kvrigs(name, tmp_path, monkeypatch):
    roles = load_config(name).vllm.kv_transfer_config
    parent = next(iter(roles.values()))["kv_connector"]
    (tmp_path / f"own_{parent}.py").write_text(
        "from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory as factory\n"
        f"class Mine(factory.get_connector_class_by_name({parent!r})): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    own = {"kv_connector": "Mine", "kv_connector_module_path": f"own_{parent}"}
    result = run(name, *[f"vllm.kv_transfer_config.{role}.{key}={own[key]}" for role in roles for key in own])
    assert result.violations == []
    assert result.counters["loads.Mine"] == run(name).counters[f"loads.{parent}"] > 0
