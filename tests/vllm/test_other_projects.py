"""Stores in files, LMCache's in-process connector and SpoolCache: each loads, and has a planted bug found."""

import gc
import os
import tempfile
from importlib import import_module
from importlib.util import find_spec

import pytest

from cluster.search.trial import run_scenario
from tests.support.vllm import needs_vllm, release, run, scenarios
from tests.vllm.test_harness import EXAMPLES, TWICE
from tests.vllm.test_shipped import prepared

pytestmark = needs_vllm

SPOOLCACHE = str(EXAMPLES / "spoolcache.yaml")
ON_DISK = "vllm.kv_transfer_config.colocated.kv_connector_extra_config.kv_offload_backend=disk"


@pytest.fixture
def spoolcache(monkeypatch):
    if not find_spec("spoolcache") or release() > 34:
        pytest.skip("it needs `pip install spoolcache==0.3.0`, and vLLM 0.34 or older")
    monkeypatch.syspath_prepend(EXAMPLES)


def open_files():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def repeats_and_leaves_nothing(folder, name, *overrides):
    run(name, *overrides, "workload.limit=1")  # a library may open some for good
    first = run(name, *overrides)
    descriptors = open_files()
    second = run(name, *overrides)
    assert first.violations == [] and first.digest == second.digest
    assert any(count for key, count in first.counters.items() if key.startswith("loads."))
    assert open_files() <= descriptors
    assert not list(folder.glob("kvrig-*"))
    assert "EngineCore" not in {type(each).__name__ for each in gc.get_objects()}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("vllm-tiering", ()),
        ("vllm-tiering", ("ranks.colocated=2",)),
        ("vllm-file-system", ()),
        ("vllm-example", ()),
        ("vllm-simple-offload", (ON_DISK, "engine.prefix_cache=true", "engine.blocks=6")),
        ("vllm-lmcache-in-process", ()),
    ],
)
def test_a_stores_files_end_with_their_scenario(temporary, name, overrides):
    prepared(name)
    repeats_and_leaves_nothing(temporary, name, *TWICE, *overrides)


def test_what_comes_back_from_the_tier_of_files_is_checked(monkeypatch):
    """The tier in host memory holds less than one pass, so the second pass must read the files."""
    small = "vllm.kv_transfer_config.colocated.kv_connector_extra_config.cpu_bytes_to_use=16384"
    assert run("vllm-tiering", *TWICE, small).violations == []
    tier = import_module("vllm.v1.kv_offload.tiering.fs.manager")
    load = tier.batch_load_block
    monkeypatch.setattr(
        tier, "batch_load_block", lambda paths, *rest, **more: load(paths[::-1], *rest, **more)
    )
    assert run("vllm-tiering", *TWICE, small).violations[0].check == "content"


def test_spoolcache_loads_and_starts_again_on_the_files_of_a_worker_that_was_killed(spoolcache, temporary):
    kill = "faults=[{kind: kill, when: decode, request: 2}]"
    repeats_and_leaves_nothing(temporary, SPOOLCACHE, kill)


def first_that_only_the_bug_fails(name, plant):
    """The connector has bugs of its own, so a scenario counts only if it passes without this one."""
    for config in scenarios(20, name):
        if any(request.images for request in config.workload.requests):  # SpoolCache refuses them
            continue
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            found = run_scenario(config).violations
        if found and not run_scenario(config).violations:
            return found[0]
    return None


def test_a_hunt_finds_that_lmcache_does_not_wait_for_its_loads():
    prepared("vllm-lmcache-in-process")
    run("vllm-lmcache-in-process", "workload.limit=1")  # imports it as kvrig does
    kind = import_module("lmcache.inprocess.v1.gpu_connector.gpu_connectors").VLLMPagedMemGPUConnectorV2
    load = kind.batched_to_gpu

    def without_waiting(self, *arguments, **keywords):
        self.load_stream.synchronize = lambda: None
        load(self, *arguments, **keywords)

    def plant(patch):
        patch.setattr(kind, "batched_to_gpu", without_waiting)

    assert first_that_only_the_bug_fails("vllm-lmcache-in-process", plant).check in ("race", "content")


def test_a_hunt_finds_that_spoolcache_writes_a_file_before_its_copy_has_ended(spoolcache):
    def plant(patch):
        patch.setattr("spoolcache.gpu._PinnedSlot.record_use", lambda slot, stream: None)

    assert first_that_only_the_bug_fails(SPOOLCACHE, plant).check in ("race", "content")
