import numpy as np
import pytest

from cluster.protocol.errors import InputError
from tests.support.inputs import experiment


def prompts(workload, **settings):
    return [tuple(item.prompt) for item in experiment(workload, **settings).items]


def test_the_seed_alone_decides_the_prompts():
    assert prompts(None, seed=1) == prompts(None, seed=1) != prompts(None, seed=2)


def test_prompts_share_nothing_unless_asked_to():
    assert (
        len({prompt[:4] for prompt in prompts({"synthetic": {"requests": 3000, "prompt_tokens": 4}})}) == 3000
    )
    shared = prompts({"synthetic": {"prompt_tokens": [8, 9], "prefix_tokens": 32, "prefixes": 3}})
    assert (len({prompt[:32] for prompt in shared}), len(set(shared))) == (3, 100)
    assert {len(prompt) for prompt in shared} == {40, 41}


def test_a_turn_holds_the_turn_before_it_and_a_reply():
    first, second = prompts(
        {"synthetic": {"requests": 1, "prompt_tokens": 8, "output_tokens": 5}, "turns": 2}
    )
    assert (second[:8], len(second)) == (first, 8 + 5 + 8)


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2)])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness, variation):
    items = experiment({"synthetic": {"requests": 10_000, "rate": 5}, "burstiness": burstiness}).items
    gaps = np.diff([item.at_ns / 1e9 for item in items])
    assert gaps.mean() == pytest.approx(0.2, rel=0.06)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.06)


def test_with_no_rate_all_arrive_at_once_and_ignore_end_of_sequence():
    assert {(item.at_ns, item.stop_tokens) for item in experiment().items} == {(0, ())}


def test_each_request_samples_from_its_own_seed():
    seeds = {
        item.sampling.seed for seed in (0, 1) for item in experiment({"temperature": 1}, seed=seed).items
    }
    assert len(seeds) == 200


def test_experts_are_asked_for_only_under_capture():
    workload = {"requests": [{"prompt_token_ids": [1, 2], "max_tokens": 1, "experts_from": 1}]}
    assert experiment(workload, model="tiny-moe").items[0].experts_from is None
    assert experiment(workload, model="tiny-moe", capture_experts=True).items[0].experts_from == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capture_experts": True}, "has no routed experts"),
        ({"faults": [{"kind": "abort", "request": 100}]}, "must be from 0 to 99"),
        ({"workload__burstiness": 2}, "needs a rate"),
    ],
)
def test_what_the_workload_or_model_cannot_give_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        experiment(**settings)
