"""SGLang's own EAGLE worker, around a drafter whose KV is tagged and checked."""

import pytest

from cluster.search.trial import try_scenario
from tests.support.sglang import needs_sglang, run, scenarios, sglang_class

pytestmark = needs_sglang

DRAFTS = "engine.draft_tokens=2", "workload.synthetic.output_tokens=12", "workload.passes=1"


@pytest.mark.parametrize(
    "setup",
    [
        ["engine.steps_in_flight=1", "engine.max_batched_tokens=8"],
        ["model=tiny-mla", "sglang.args.all.disaggregation_transfer_backend=nixl"],
        ["ranks.prefill=2"],
        ["sglang.env.decode.SGLANG_TEST_RETRACT=true"],
        ["sglang.env.decode.SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION=true"],
    ],
)
def test_drafts_leave_the_output_as_it_is(setup):
    result = run(*DRAFTS, *setup)
    assert not result.violations and result.counters["steps.drafter"]
    assert {record.status for record in result.records} == {"finished"}


def test_some_drafts_hold_and_some_fail():
    result = run(*DRAFTS, "workers={colocated: 1}", "engine.steps_in_flight=1", "engine.draft_tokens=5")
    assert 3 < result.counters["steps"] < 8  # 3 if all held, and 12 if none did


def test_a_hunt_finds_a_draft_pool_that_is_not_sent(monkeypatch):
    for name in "prefill:PrefillBootstrapQueue", "decode:DecodePreallocQueue":
        queue = sglang_class(f"disaggregation.{name}")
        real = queue._init_kv_manager

        def without_the_draft_pool(self, real=real):
            self.draft_token_to_kv_pool = None
            return real(self)

        monkeypatch.setattr(queue, "_init_kv_manager", without_the_draft_pool)
    with_drafts = (each for each in scenarios(20) if each.engine.draft_tokens)
    assert any(try_scenario(each).finding == "content/wrong-draft-kv" for each in with_drafts)


def test_a_hidden_state_that_is_not_handed_over_is_found(monkeypatch):
    buffers = sglang_class("disaggregation.utils:MetadataBuffers")
    real = buffers.set_buf

    def without_the_state(self, request, *arguments, **keywords):
        request.hidden_states_tensor = request.hidden_states_tensor * 0
        return real(self, request, *arguments, **keywords)

    monkeypatch.setattr(buffers, "set_buf", without_the_state)
    assert run(*DRAFTS).violations[0].rule == "wrong-hidden-state"
