"""A bug put into the worker half of each real connector is found by the search, with no hint."""

import pytest

from tests.support.vllm import first_violation, needs_vllm, one_choice_each, run, scenarios, wrap

pytestmark = needs_vllm

CONNECTORS = "distributed.kv_transfer.kv_connector.v1"
NIXL = f"{CONNECTORS}.nixl.base_worker:NixlBaseConnectorWorker"
# One full group and these faults reach none of vLLM's own bugs.
QUIET = (
    "search.vary=[pool, policies, workload, faults, timing]",
    "search.faults=[evict]",
    "faults=[]",
    "proxy.like=careful",
)


def ends_transfers_early(patch):
    def all_done(_, worker, transfers):
        done = set(transfers)
        transfers.clear()
        return done, set()

    wrap(patch, NIXL, "_pop_done_transfers", all_done)


def never_waits_for_a_flush(patch):
    def no_flush(handle, worker, metadata):
        metadata.jobs_to_flush = set()
        handle(worker, metadata)

    wrap(patch, f"{CONNECTORS}.offloading.worker:OffloadingConnectorWorker", "handle_preemptions", no_flush)


def stores_in_reverse(patch):
    def backwards(launch, backend, src_blocks, dst_blocks, is_store, *rest, **more):
        return launch(
            backend, src_blocks[::-1] if is_store else src_blocks, dst_blocks, is_store, *rest, **more
        )

    wrap(patch, "v1.simple_kv_offload.copy_backend:DmaCopyBackend", "launch_copy", backwards)


def keeps_preemptions_to_itself(patch):
    wrap(patch, f"{CONNECTORS}.multi_connector:MultiConnector", "handle_preemptions", lambda *_: None)


def reports_without_asking_the_event(patch):
    from cluster.subjects.vllm.real.example import PinnedPromptStore

    def everything(_, events):
        ended = set(events)
        events.clear()
        return ended

    patch.setattr(PinnedPromptStore, "take_ended", everything)


@pytest.mark.parametrize(
    "name, plant",
    [
        ("vllm-nixl", ends_transfers_early),
        ("vllm-nixl-push", ends_transfers_early),
        ("vllm-offloading", never_waits_for_a_flush),
        ("vllm-simple-offload", stores_in_reverse),
        ("vllm-multi", keeps_preemptions_to_itself),
        ("vllm-real-own-connector", reports_without_asking_the_event),
    ],
)
def test_a_planted_bug_is_found_in_a_scenario_that_passes_without_it(name, plant):
    run(name, "workload.limit=1")
    for config in filter(one_choice_each, scenarios(80, name, *QUIET)):
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            violation = first_violation(config)
        if violation and violation.check in ("race", "content") and not first_violation(config):
            return
    pytest.fail("no scenario reads wrong KV or races only with the bug")
