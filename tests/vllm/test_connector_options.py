"""Each harness lists every option that its connector's source reads, and a hunt draws those that it can."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from cluster.subjects.vllm.connector_search import MULTI_OPTIONS
from cluster.subjects.vllm.connectors.drawing import Drawn
from cluster.subjects.vllm.transfer_config import connectors_of, shipped_harnesses
from tests.support.vllm import needs_vllm, release, scenarios
from tests.vllm.option_names import options_read_in

pytestmark = needs_vllm

V1 = "distributed/kv_transfer/kv_connector/v1"
SOURCES = {
    "NixlConnector": [f"{V1}/nixl"],
    "NixlPushConnector": [f"{V1}/nixl"],
    "MooncakeConnector": [f"{V1}/mooncake"],
    "MooncakePullConnector": [f"{V1}/mooncake"],
    "MooncakeStoreConnector": [f"{V1}/mooncake_store"],
    "MoRIIOConnector": [f"{V1}/moriio"],
    "OffloadingConnector": [
        f"{V1}/offloading*",
        "v1/kv_offload/*.py",
        "v1/kv_offload/cpu",
        "v1/kv_offload/fs",
        "v1/kv_offload/tiering/spec.py",
    ],
    "ExampleConnector": [f"{V1}/example_connector.py"],
    "SimpleCPUOffloadConnector": [f"{V1}/simple_cpu_offload_connector.py", "v1/simple_kv_offload"],
    "MultiConnector": [f"{V1}/multi_connector.py"],
    "LMCacheMPConnector": ["integration/vllm/lmcache_mp_connector.py"],
}
OPTIONS = {each.serves[0]: each.options for each in shipped_harnesses()} | {"MultiConnector": MULTI_OPTIONS}


# That one takes any of LMCache's hundred settings, by a prefix.
@pytest.mark.parametrize("connector", sorted(OPTIONS.keys() - {"LMCacheConnectorV1Dynamic"}))
def test_a_connectors_list_has_the_options_in_its_source(connector):
    package = find_spec("lmcache" if "LMCache" in connector else "vllm")
    if release() < 36 or not package:
        pytest.skip("the lists are those of vLLM 0.36 and its LMCache")
    folder = Path(package.origin).parent
    read = options_read_in([path for pattern in SOURCES[connector] for path in folder.glob(pattern)])
    assert read == OPTIONS[connector].keys() - {"global_segment_size"}  # a key of Mooncake's own file


def test_a_hunt_draws_each_option_and_each_role_of_a_store():
    drawn = [each for config in scenarios(1500) for each in connectors_of(config)]
    keys = {key for each in drawn for key in each.get("kv_connector_extra_config", ())}
    for connector in {each["kv_connector"] for each in drawn}:
        options = OPTIONS[connector]
        assert {key for key, it in options.items() if isinstance(it, Drawn) and it.since <= release()} <= keys
    roles = {each["kv_role"] for each in drawn if each["kv_connector"] == "MooncakeStoreConnector"}
    assert roles == {"kv_both", "kv_producer", "kv_consumer"}


def test_a_named_connector_keeps_the_options_that_are_set_and_has_the_others_drawn():
    given = "vllm.kv_transfer_config.colocated.kv_connector_extra_config.eviction_policy=lru"

    def drawn(*settings):
        configs = scenarios(60, "vllm-offloading", given, *settings)
        return [each["kv_connector_extra_config"] for config in configs for each in connectors_of(config)]

    assert {each["eviction_policy"] for each in drawn()} == {"lru"}
    assert len({each["cpu_bytes_to_use"] for each in drawn()}) > 1
    assert any("blocks_per_chunk" in each for each in drawn())
    assert not any("blocks_per_chunk" in each for each in drawn("search.vary=[groups, workload]"))
