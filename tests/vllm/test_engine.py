"""vLLM's whole engine in the simulator: it loads, repeats, frees its memory, and knows its own faults."""

import gc
import os
import subprocess
import sys

import pytest

from cluster import api
from cluster.protocol.errors import InputError, RunError
from cluster.search.trial import run_scenario
from tests.support.vllm import needs_vllm, run, scenarios, vllm_class

pytestmark = needs_vllm

DIGESTS = """
from cluster.search.trial import run_scenario
from tests.support.vllm import scenarios
print(*[run_scenario(each).digest for each in scenarios(12, "vllm")])
"""


def test_a_damaged_slot_in_the_engines_own_tensors_is_seen():
    (violation, *_) = run("vllm-nixl", "faults=[{kind: corrupt, when: decode, request: 0}]").violations
    assert violation.check == "content" and "damaged" in violation.message


def test_scenarios_repeat_in_a_process_with_another_hash_seed():
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    other = subprocess.run(
        [sys.executable, "-c", DIGESTS], env=environment, capture_output=True, text=True, check=True
    )
    assert other.stdout.split() == [run_scenario(each).digest for each in scenarios(12, "vllm")]


def test_no_engine_outlives_its_run():
    def parts():
        kinds = "EngineCore", "GPUModelRunner", "NixlPullConnectorWorker", "SimThread"
        return {id(each): each for each in gc.get_objects() if type(each).__name__ in kinds}

    run("vllm-multi", "workload.limit=4")  # what is left of a run that imports anything is frozen, and unseen
    earlier = parts()  # runs under LMCache leave some
    run("vllm-multi", "faults=[{kind: kill, when: loading, request: 2}]", "workload.limit=4")
    assert parts().keys() <= earlier.keys()


def test_a_connector_that_indexes_tensors_and_writes_files_runs_in_a_folder_of_the_scenarios(tmp_path):
    settings = (
        "vllm.kv_transfer_config.colocated={kv_connector: ExampleConnector, kv_role: kv_both, "
        f"kv_connector_extra_config: {{shared_storage_path: {tmp_path / 'kv'}}}}}"
    )
    prompt = "{prompt_token_ids: [1, 2, 3, 4, 5, 6, 7, 1, 2, 3], max_tokens: 2}"
    workload = f"workload={{requests: [{prompt}, {prompt}], concurrency: 1}}"
    overrides = [settings, workload, "engine.prefix_cache=false", "faults=[]"]
    outcome = api.run("vllm-offloading", overrides, out=tmp_path / "run")
    assert outcome.exit_status == 0
    assert outcome.summary["exercised"]["loads.ExampleConnector"] == 1
    assert not (tmp_path / "kv").exists()
    assert not any("wrote files" in warning for warning in outcome.summary["warnings"])


def test_a_connector_that_writes_files_of_its_own_is_said_not_to_repeat(tmp_path):
    settings = "{kv_connector: OnDisk, kv_connector_module_path: tests.vllm.connectors, kv_role: kv_both}"
    overrides = [f"vllm.kv_transfer_config.colocated={settings}", "workload.limit=2", "faults=[]"]
    outcome = api.run("vllm-offloading", overrides, out=tmp_path / "run")
    assert any("wrote files" in warning for warning in outcome.summary["warnings"])


@pytest.mark.parametrize(
    "owner, method",
    [
        ("v1.worker.gpu.model_runner:GPUModelRunner", "prepare_inputs"),
        ("v1.engine.core:EngineCore", "post_step"),
    ],
)
def test_a_method_that_kvrig_calls_and_vllm_has_lost_is_no_finding(owner, method, monkeypatch, tmp_path):
    run("vllm-nixl", "workload.limit=1")
    monkeypatch.delattr(vllm_class(owner), method)
    with pytest.raises(RunError, match=method):
        api.run("vllm-nixl", out=tmp_path / "run")


@pytest.mark.parametrize(
    "override, message",
    [
        ("vllm.kv_transfer_config.colocated.kv_connector=Nonesuch", "Nonesuch"),
        ("vllm.kv_transfer_config.colocated.kv_rôle=x", "kv_rôle"),
        ("workers={prefill: 1, decode: 1}", r"kv_transfer_config\.decode"),
        ("offload.blocks=8", "leave out `offload`"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_cause(override, message):
    with pytest.raises(InputError, match=message):
        run("vllm-offloading", override)
