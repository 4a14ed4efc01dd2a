"""SGLang's own operations on its KV are queued on streams, and its stores are judged."""

import pytest

from cluster.standins.device.streams import Stream
from tests.support.sglang import needs_sglang, run, sglang_class

pytestmark = needs_sglang

RETRACTS = (
    "sglang.env.decode.SGLANG_TEST_RETRACT=true",
    "sglang.args.decode.disaggregation_decode_retraction_backup=cpu_tensor",
    "workload.synthetic.output_tokens=12",
)
UNIFIED = (
    "groups=[{kind: full}, {kind: window, window: 6}]",
    "workers={colocated: 1}",
    "sglang.args.all.enable_unified_memory=true",
)


@pytest.mark.parametrize(
    ("owner", "method", "setup"),
    [
        ("mem_cache.memory_pool:MHATokenToKVPool", "load_cpu_copy", RETRACTS),
        ("mem_cache.kv.memory.arena:KVArena", "bind_zero_units", UNIFIED),
    ],
)
def test_an_operation_on_a_stream_that_nothing_waits_for_is_a_race(monkeypatch, owner, method, setup):
    assert not run(*setup).violations
    real = getattr(sglang_class(owner), method)

    def on_another_stream(*arguments, **keywords):
        with Stream(), monkeypatch.context() as patch:
            patch.setattr(sglang_class("platforms:current_platform"), "synchronize", lambda: None)
            return real(*arguments, **keywords)

    monkeypatch.setattr(sglang_class(owner), method, on_another_stream)
    found = run(*setup).violations
    assert found and found[0].check in ("race", "content")


def test_a_backup_is_not_counted_as_the_host_tiers_work():
    result = run(*RETRACTS)
    assert result.counters["preemptions"] and not result.counters["stores.hicache"]


def test_a_page_that_is_stored_before_it_is_full_is_found(monkeypatch):
    setup = ("workers={colocated: 1}", "offload.blocks=64", "engine.steps_in_flight=1")
    setup += ("workload.synthetic.output_tokens=2",)
    assert not run(*setup).violations
    cache = sglang_class("mem_cache.unified_radix_cache:UnifiedRadixCache")
    real = cache.checkpoint

    def with_the_last_token(self, req, up_to=None, **keywords):
        """It was sampled, but never computed."""
        return real(self, req, up_to=up_to + req.finished(), **keywords)

    monkeypatch.setattr(cache, "checkpoint", with_the_last_token)
    result = run(*setup, "sglang.env.all.SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE=false")
    assert result.violations[0].rule == "stored-too-soon"
