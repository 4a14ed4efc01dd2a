"""Real vLLM engines in Ray actors, on the real transfer libraries. Each run takes about a minute."""

from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

import psutil
import pytest

from cluster import api
from tests.support.command import kvrig, read_summary
from tests.support.vllm import needs_vllm, release

pytestmark = needs_vllm

FAILURES = "{kind: transfer_fail, rate: 0.3}, {kind: error, when: decode, request: 1}"
MID_LOAD = "{kind: abort, when: loading, request: 2}, {kind: delay, request: 3}"
IN_DECODE = "{kind: abort, when: decode, rate: 0.2}"
# Whether a shared prefix is loaded depends on who computed it first. Here each prompt has six blocks of its
# own, and a pool keeps three such prompts. So the second pass loads at least 14 of the 20.
OUTGROWS_THE_POOLS = (
    "workload={passes: 2, concurrency: 2, synthetic: "
    "{requests: 20, prefixes: 2, prefix_tokens: 8, prompt_tokens: [25, 28], output_tokens: [2, 4]}}"
)


@pytest.fixture
def run(tmp_path):
    def summary(config, library, faults, *more):
        if not PathFinder.find_spec(library):  # on disk: `sys.modules` may hold a stand-in
            pytest.skip(f"{library} is not installed")
        if set(psutil.net_if_addrs()) != {"lo"}:
            pytest.skip("these libraries open ports of their own, so this needs a loopback-only namespace")
        settings = [f"--set={each}" for each in ("runtime=ray", f"faults=[{faults}]", *more)]
        done = kvrig("run", config, *settings, "--out", tmp_path, timeout=900)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
        found = read_summary(tmp_path)
        assert found["subject"] == {"name": "vllm", "version": metadata.version("vllm")}
        assert all(found["faults"].values()), found["faults"]
        return found

    return summary


def failed_loads(summary, connector):
    """Those that were promised, and that no step then read."""
    exercised = summary["exercised"]
    assert exercised[f"loads.{connector}"] > 0
    return exercised[f"hits.{connector}"] - exercised[f"loads.{connector}"]


def test_nixl_hands_off_through_failures_aborts_and_a_kill(run):
    summary = run(
        "vllm-nixl", "nixl", f"{FAILURES}, {MID_LOAD}, {{kind: kill, request: 20, worker: prefill}}"
    )
    assert failed_loads(summary, "NixlConnector") >= summary["faults"]["transfer_fail"] > 1


@pytest.mark.slow
def test_nixl_hands_off_between_ranks_and_stages_with_a_drafter(run):
    if release() < 36:
        pytest.skip("these need vLLM 0.36")
    drafter = "{speculative_config: {method: mtp, num_speculative_tokens: 2}}"
    roles = "prefill: {pipeline_parallel_size: 2}, decode: {tensor_parallel_size: 2}"
    split = f"vllm.args={{{roles}, all: {drafter}}}"
    summary = run("vllm-nixl", "nixl", "{kind: transfer_fail, request: 2}", split, "workload.limit=4")
    assert failed_loads(summary, "NixlConnector") == 1


def test_mooncake_hands_off_through_failures_and_aborts(run):
    summary = run("vllm-mooncake", "mooncake", f"{FAILURES}, {MID_LOAD}")
    assert failed_loads(summary, "MooncakeConnector") >= summary["faults"]["transfer_fail"] > 1


def test_lmcache_loads_from_a_server_that_ends_with_the_run(run):
    if release() > 33:
        pytest.skip("LMCache does not support this vLLM")
    shared_memory = set(Path("/dev/shm").glob("lmcache*"))
    faults = "{kind: transfer_fail, rate: 0.5}, {kind: error, when: decode, request: 1}"
    summary = run("vllm-lmcache", "lmcache", f"{faults}, {IN_DECODE}", OUTGROWS_THE_POOLS)
    assert failed_loads(summary, "LMCacheMPConnector") >= summary["faults"]["transfer_fail"] > 1
    assert set(Path("/dev/shm").glob("lmcache*")) <= shared_memory
    programs = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    assert not [program for program in programs if "lmcache.v1.multiprocess.server" in program]


@pytest.mark.slow
def test_mooncakes_store_loads_through_its_master(run):
    summary = run("vllm-mooncake-store", "mooncake", IN_DECODE, OUTGROWS_THE_POOLS)
    assert summary["exercised"]["loads.MooncakeStoreConnector"] > 0


def test_a_connector_that_needs_a_gpu_is_refused_before_ray_starts(tmp_path):
    with pytest.raises(api.InputError, match="OffloadingConnector copies through a GPU's driver"):
        api.run("vllm-offloading", ["runtime=ray"], out=tmp_path)
