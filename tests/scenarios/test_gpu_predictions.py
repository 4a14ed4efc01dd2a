"""What `cost.gpu` predicts, against measured runs and against how each way of sharing a model must behave."""

from pathlib import Path

import numpy as np
import pytest
from msgspec import to_builtins

from cluster.experiments.calibrate import held_out
from cluster.experiments.calibrate.efficiencies import fit
from cluster.experiments.calibrate.measured_runs import measured_runs
from cluster.protocol.errors import InputError
from cluster.protocol.gpus import GPUS
from cluster.report.accuracy import EXPECTED_ERROR, outside_measured
from cluster.report.facts import facts
from cluster.runtime.launch import launch
from cluster.runtime.sim.roofline import FITTED
from tests.support.inputs import experiment, public_data
from tests.support.model_configs import DEEPSEEK_V3, GPT_OSS, LLAMA_70B, QWEN_SMALL
from tests.support.planning import model_folder, requests, summary

DEP = {"expert_parallel": True, "data_parallel_attention": True}


@pytest.fixture(scope="module")
def measured():
    runs, _ = measured_runs(Path(public_data("profiles")).parent)
    fits = held_out.fits_without_each_model(runs)
    return runs, fits, held_out.settled(runs, fits)


@pytest.fixture
def on_gpus(tmp_path):
    """The settings of one colocated worker."""

    def settings(model, ranks, gpu="b200", engine=(), **cost):
        return {
            "model": model_folder(tmp_path, model),
            "workers": {"colocated": 1},
            "ranks": {"colocated": ranks},
            "cost": {"gpu": gpu, **cost},
            "engine": {"max_batched_tokens": 8192, "block_size": 256, **dict(engine)},
        }

    return settings


def tpot(workload=None, **settings):
    return summary(workload or requests(4, 500, 4), **settings)["tpot_ms"]["p50"]


def test_models_that_a_fit_has_not_seen_are_predicted_as_well_as_each_run_says(measured):
    runs, fits, predicted = measured
    assert fit(runs) == pytest.approx(FITTED, rel=0.01)
    assert len(set(fits.values())) == 7
    ttft, tpot = abs(held_out.errors(runs, predicted)).T
    assert np.median(tpot) <= 0.15
    assert all(np.median(tpot[each]) <= 0.25 for each in held_out.grouped(runs, lambda r: r.ranks).values())
    for split, members in held_out.grouped(runs, lambda run: run.disaggregated).items():
        stated = EXPECTED_ERROR["disaggregated" if split else "colocated"]
        for name, errors in ("ttft", ttft), ("tpot", tpot):
            assert np.percentile(errors[members], (50, 90)) == pytest.approx(
                [*stated[name].values()], abs=0.01
            )
    assert np.mean(held_out.directions(runs, predicted)) > 0.9


def test_the_closed_form_is_what_the_simulator_predicts(measured):
    runs, fits, predicted = measured
    cheap = [index for index, run in enumerate(runs) if 8 <= run.clients <= 32 and run.lengths[1] <= 1024]
    kinds = {}
    for index in sorted(cheap, key=lambda index: -runs[index].clients * sum(runs[index].lengths)):
        role = "decode" if runs[index].disaggregated else "colocated"
        kinds[role, runs[index].config.parallelism(role).name] = index
    assert len(kinds) >= 6
    apart = [
        abs(predicted[index, 1] / held_out.simulated(runs[index], fits[runs[index].model])[1] - 1)
        for index in kinds.values()
    ]
    assert np.median(apart) < 0.02 and max(apart) < 0.1


def test_more_ranks_make_a_large_dense_model_quicker(on_gpus):
    times = [tpot(**on_gpus(LLAMA_70B, ranks, weight_dtype="fp8")) for ranks in (1, 2, 4, 8)]
    assert times == sorted(times, reverse=True) and 2 < times[0] / times[-1] < 3.5


def test_ranks_across_nodes_pay_for_the_network_but_not_within_a_rack(on_gpus):
    def ttft(gpu):
        return summary(requests(1, 8000), **on_gpus(LLAMA_70B, 16, gpu))["ttft_ms"]["p50"]

    assert ttft(to_builtins(GPUS["gb200"]) | {"gpus_per_node": 4}) > 1.5 * ttft("gb200")


def test_narrower_weights_take_less_room_and_less_time(on_gpus):
    wide, eight, four = (
        summary(requests(1, 4000), **on_gpus(LLAMA_70B, 1, weight_dtype=dtype))
        for dtype in ("auto", "fp8", "fp4")
    )
    tables = 2 * 2 * 128_256 * 8192
    body = wide["costs"]["weight_bytes"] - tables
    assert [each["costs"]["weight_bytes"] - tables for each in (eight, four)] == pytest.approx(
        [body / 2, body * 4.25 / 16]
    )
    for latency in "ttft_ms", "tpot_ms":
        assert wide[latency]["p50"] > 1.2 * eight[latency]["p50"] > 1.44 * four[latency]["p50"]


def test_expert_parallelism_waits_for_its_busiest_rank_and_spares_prompts_their_copies(on_gpus):
    tp, ep = (
        summary(requests(1, 8000), **on_gpus(DEEPSEEK_V3, 8, expert_parallel=on)) for on in (False, True)
    )
    assert ep["tpot_ms"]["p50"] > tp["tpot_ms"]["p50"] and ep["ttft_ms"]["p50"] < tp["ttft_ms"]["p50"]


def test_data_parallel_ranks_each_have_their_own_pool_and_limits(on_gpus):
    limits = {"max_seqs": 1, "max_batched_tokens": 1000}
    tp, dp = (on_gpus(DEEPSEEK_V3, 8, engine=limits, **split) for split in ({}, DEP))
    assert (
        6
        < summary(**dp)["costs"]["pool_blocks"]["colocated"]
        / summary(**tp)["costs"]["pool_blocks"]["colocated"]
        < 8
    )
    steps = [span for span in launch(experiment(requests(9, 2000), checks=False, **dp)).spans if span.work]
    assert (steps[0].size, len(steps[0].requests)) == (8000, 8)
    lone, eight = (summary(requests(count, 2000), **dp)["ttft_ms"]["p99"] for count in (1, 8))
    assert lone < eight < 2 * lone


@pytest.mark.parametrize("checks", [False, True])
def test_data_parallel_ranks_share_a_hand_off_that_tensor_parallel_ones_each_take_whole(on_gpus, checks):
    def transfer_ms(**split):
        roles = {"workers": {"prefill": 1, "decode": 1}, "ranks": {"prefill": 8, "decode": 8}}
        found = summary(requests(1, 1024), checks=checks, **on_gpus(DEEPSEEK_V3, 8, **split) | roles)
        assert found["ok"]
        return found["time_split_ms"]["transfer"]

    assert transfer_ms() == pytest.approx(8 * transfer_ms(data_parallel_attention=["decode"]), rel=0.01)
    assert transfer_ms() == transfer_ms(data_parallel_attention=["colocated"])


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("chance", [0, 0.7, 1])
def test_drafts_are_accepted_as_often_as_the_config_says(chance, in_flight):
    engine = {"draft_tokens": 3, "draft_acceptance": chance, "steps_in_flight": in_flight}
    result = launch(experiment(requests(4, 20, 400), model="tiny-dense", engine=engine))
    outputs = sum(len(set(record.token_ns)) for record in result.records)
    assert not result.violations
    assert 1600 / outputs == pytest.approx(sum(chance**n for n in range(4)), rel=0.06)


def test_drafts_pay_only_if_they_are_accepted(on_gpus):
    def drafted(**engine):
        return tpot(requests(1, 100, 60), **on_gpus(LLAMA_70B, 1, engine=engine))

    plain = drafted()
    assert drafted(draft_tokens=2, draft_acceptance=0) > 1.03 * plain
    assert drafted(draft_tokens=2, draft_acceptance=0.9) < 0.5 * plain
    assert (
        "set engine.draft_acceptance"
        in summary(**on_gpus(LLAMA_70B, 1, engine={"draft_tokens": 1}))["warnings"][-1]
    )


def test_a_prediction_carries_its_expected_error(on_gpus):
    found = summary(**on_gpus(DEEPSEEK_V3, 8))
    assert found["costs"]["expected_error"] == EXPECTED_ERROR["colocated"] and not found["warnings"]
    assert facts(found)["Expected error"].startswith("TPOT 14% and TTFT 55%")
    assert "a GPU other than" in summary(**on_gpus(LLAMA_70B, 4, "a100"))["warnings"][0]
    assert summary()["costs"]["expected_error"] is None


@pytest.mark.parametrize(
    ("model", "ranks", "more", "prompt", "named"),
    [
        (QWEN_SMALL, 1, {}, 100, ["under 8B"]),
        (GPT_OSS, 1, {}, 100, ["a window", "16-bit activations"]),
        (LLAMA_70B, 16, {}, 20_000, ["prompts of over", "over 8 ranks"]),
        (LLAMA_70B, 8, {"engine": {"draft_tokens": 1}}, 100, ["drafts"]),
        (DEEPSEEK_V3, 16, {}, 100, ["across nodes"]),
        (DEEPSEEK_V3, 64, {"gpu": "gb300", **DEP}, 100, ["over 32 ranks"]),
        (DEEPSEEK_V3, 32, {"gpu": "gb300", **DEP}, 100, []),
    ],
)
def test_what_was_never_measured_is_named(on_gpus, model, ranks, more, prompt, named):
    found = list(outside_measured(experiment(requests(1, prompt), **on_gpus(model, ranks, **more))))
    assert all(words in text for words, text in zip(named, found, strict=True))


def test_a_setting_that_would_do_nothing_is_refused(on_gpus):
    for settings, cause in (
        (on_gpus(LLAMA_70B, 8, expert_parallel=True), "cost.expert_parallel: .* no routed experts"),
        ({"cost__weight_dtype": "fp8"}, "cost.weight_dtype: needs `cost.gpu`"),
        ({"engine__draft_acceptance": 0.5, "runtime": "ray"}, "draft_acceptance: .* `runtime: sim`"),
        ({"engine__max_chunk_tokens": 8, "subject": "vllm"}, "max_chunk_tokens: is for kvrig's own engine"),
    ):
        with pytest.raises(InputError, match=cause):
            experiment(requests(), **settings)
