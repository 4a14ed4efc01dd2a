"""`vllm.harness`, and what a connector is told of its device."""

import json
import os
import sys
from pathlib import Path

import pytest

from cluster.protocol.errors import InputError
from cluster.search import export
from tests.support.vllm import needs_vllm, run
from tests.vllm.test_export import written_test

pytestmark = needs_vllm

MODULE = "tests.vllm.harnesses"
EXAMPLES = Path(__file__).parents[2] / "docs/examples/connector"
TWICE = (
    "workload={synthetic: {requests: 3, prompt_tokens: 14, output_tokens: 3}, concurrency: 1, passes: 2}",
    "engine.prefix_cache=false",
    "faults=[]",
)


def native(connector="NativeStore", harness="NativeHarness"):
    settings = {"kv_connector": connector, "kv_connector_module_path": MODULE, "kv_role": "kv_both"}
    options = {"harness": f"{MODULE}:{harness}", "kv_transfer_config": {"colocated": settings}}
    return "vllm-real-own-connector", f"vllm={json.dumps(options)}", *TWICE


def test_a_connector_gets_cuda_a_fresh_folder_a_server_and_its_native_copies():
    first, second = run(*native()), run(*native())
    assert first.violations == [] and first.digest == second.digest
    assert first.counters["loads.NativeStore"] == 3
    assert not any(name.startswith("unrepeatable") for name in first.counters)
    harnesses = sys.modules[MODULE]
    assert {str(each) for each in harnesses.SEEN["devices"]} == {"cuda:0"}
    assert harnesses.SEEN["answers"] == {True} and harnesses.SEEN["staged"] == [1] * 4
    assert all(not files and not os.path.exists(folder) for folder, files in harnesses.FOLDERS[-2:])
    with pytest.raises(OSError, match="no such library"):  # only its workers had the stand-in
        harnesses.launch_kernel([], [], 0, 0)
    assert not harnesses.torch.cuda.is_available()


def test_the_server_and_the_folder_outlive_a_worker():
    result = run(*native(), "faults=[{kind: kill, when: decode, request: 2}]")
    harnesses = sys.modules[MODULE]
    assert result.violations == []
    assert harnesses.SERVED[-1][:2] == ["colocated-0", "colocated-0-1"]
    assert harnesses.FOLDERS[-1][1] != []


def test_a_native_copy_that_nothing_waits_for_is_found():
    assert run(*native("NativeStoreOnAnotherStream")).violations[0].check in ("race", "content")


def test_nixl_goes_through_host_buffers_since_it_is_told_of_cuda(monkeypatch):
    both = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    roles = f"vllm.kv_transfer_config={json.dumps({'prefill': both, 'decode': both})}"
    result = run("vllm-nixl", roles, *TWICE)
    assert result.violations == [] and result.counters["loads.NixlConnector"]
    monkeypatch.setattr(
        "vllm.distributed.kv_transfer.kv_connector.utils._make_src_and_dst_indices", lambda **_: ([], [])
    )
    assert run("vllm-nixl", roles, *TWICE).violations


def test_a_harness_gives_the_proxy_its_fields_and_leaves_the_rest_to_the_shipped_one():
    result = run("vllm-nixl", f"vllm.harness={MODULE}:ForgetsTheBlocks", *TWICE)
    assert sys.modules[MODULE].SEEN["returned"]["remote_block_ids"]
    assert result.violations and not result.counters["loads.NixlConnector"]


@pytest.mark.parametrize(
    ("harness", "message"),
    [
        ("Absent", "vllm.harness: cannot load"),
        ("NativeStore", "vllm.harness: .* is no subclass of cluster.subjects.vllm.harness.Harness"),
        ("ForgetsTheBlocks", "vllm.harness: the `serves` of .* names a connector"),
        ("ReplacesNothing", "vllm.harness: .*json:no_such_name"),
        ("Raises", r"KeyError at harnesses.py:\d+ in simulate"),
    ],
)
def test_a_harness_that_cannot_be_used_is_bad_input(harness, message):
    with pytest.raises(InputError, match=message):
        run(*native(harness=harness))


def test_the_manuals_example_loads_and_its_exported_test_runs_its_harness(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")]))
    config = str(EXAMPLES / "file_store.yaml")
    result = run(config)
    assert result.violations == [] and result.counters["loads.FileStore"] and result.faults
    test = written_test(config, *TWICE)
    assert "finish_copy" in test.source.partition("run_to_end(")[0]
    assert "<folder>/colocated-0" in test.source and "/kvrig-scenario-" not in test.source
    assert export._failure_of(test.source, "test_it.py") == ""
