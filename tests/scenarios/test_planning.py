"""A planner's questions, from a model's `config.json` to the fewest GPUs, and the figures on the way."""

import json
from collections import Counter
from itertools import product

import pytest

from cluster import api
from cluster.check import race
from cluster.config.file import dump_config, load_config, with_values
from cluster.experiments.sweep.gpu_search import Deployment, GpuSearch, Misses
from cluster.protocol.commands import Send
from cluster.protocol.errors import InputError
from cluster.runtime.sim.runtime import Simulation
from tests.support.inputs import experiment, write
from tests.support.model_configs import GPT_OSS, JAMBA, LLAMA_70B, QWEN_SMALL
from tests.support.planning import model_folder, requests, summary

H100 = {"model": "tiny-dense", "cost": {"profile": "h100"}}


@pytest.fixture
def folder_of(tmp_path_factory):
    return lambda raw: model_folder(tmp_path_factory.mktemp("model"), raw)


def test_transfers_weigh_what_the_profiles_model_does_and_its_gpus_are_counted():
    found = summary(requests(prompt=1600), **H100)
    assert (found["transfers"]["bytes"], found["gpus"]) == (524_288_000, 8)


def test_waiting_for_a_decode_slot_is_not_transfer():
    found = summary(requests(2, output=200), engine__max_seqs=1, **H100)
    assert found["time_split_ms"]["transfer"] == pytest.approx(2.1, abs=0.01)
    assert found["time_split_ms"]["decode_queue"] > 2500
    prefill, decode = (worker["utilisation"] for worker in found["workers"])
    assert prefill < 0.02 and 0.98 < decode < 1


@pytest.mark.parametrize(
    ("model", "moved"),
    [
        (GPT_OSS, (1600 + 128) * 36_864),
        (JAMBA, 1600 * 16_384 + 28 * 8192 * (16 + 3) * 2),
    ],
)
def test_a_hand_off_moves_the_bytes_of_each_kind_of_layer(folder_of, model, moved):
    found = summary(requests(prompt=1600), model=folder_of(model), checks=True)
    assert found["ok"] and found["transfers"]["bytes"] == pytest.approx(moved, rel=1e-4)


def test_a_model_gets_its_own_times_or_a_warning(folder_of):
    small, large = folder_of(QWEN_SMALL), folder_of(LLAMA_70B)
    assert "Set cost.gpu" in summary(model=large)["warnings"][0]
    quick = summary(model=small, cost__gpu="h100")
    slow = summary(model=large, cost__gpu="h100", ranks={"prefill": 8, "decode": 2})
    assert not slow["warnings"] and slow["gpus"] == 10
    assert slow["tpot_ms"]["mean"] > 70e9 / 3350e6 > 5 * quick["tpot_ms"]["mean"]
    spare = {role: 0.9 * 80 * 2**30 * ranks - 141.1e9 for role, ranks in (("prefill", 8), ("decode", 2))}
    expected = {role: size / (16 * 327_680) for role, size in spare.items()}
    assert slow["costs"]["pool_blocks"] == pytest.approx(expected, rel=0.02)


def test_each_role_runs_on_the_pool_of_its_own_ranks(folder_of):
    settings = {"model": folder_of(LLAMA_70B), "cost__gpu": "h100", "engine__max_batched_tokens": 8192}
    found = summary(requests(12, 4000, 400), ranks={"prefill": 2, "decode": 8}, **settings)
    assert found["time_split_ms"]["decode_queue"] == 0
    found = summary(requests(12, 4000, 400), ranks={"prefill": 8, "decode": 2}, **settings)
    assert found["time_split_ms"]["decode_queue"] > 1000


@pytest.mark.parametrize("engine", ["{}", "{blocks: 2048}"])
def test_a_pool_that_was_set_stays_set_and_one_that_was_not_stays_unset(tmp_path, folder_of, engine):
    text = f"runtime: sim\nmodel: {folder_of(QWEN_SMALL)}\ncost: {{gpu: h100}}\nengine: {engine}"
    config = load_config(write(tmp_path, "config.yaml", text))
    assert (config.engine.blocks == 2048) == (engine != "{}")
    assert with_values(config, {"seed": 0}) == config
    for defaults in True, False:
        assert load_config(write(tmp_path, "saved.yaml", dump_config(config, defaults))) == config


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"workload__passes": 10**9}, "workload.passes: .* more than the limit"),
        ({"cost__latency_ms": 1e300}, "cost.latency_ms: .* days"),
        ({"cost__decode_ms": [1e308, 1e308, 0]}, "cost.decode_ms: .* days"),
        ({"cost__link_gbps": 1e-300}, "cost.link_gbps: .* days"),
        ({"workers": {"colocated": 1000}, "engine__blocks": 4_000_000}, "4,000,000,000 blocks in all"),
        ({"cost__gpu": "h100"}, "needs a real model"),
        ({"cost__gpu": "h100", "model": LLAMA_70B}, "weights take 131 GiB.* more ranks"),
        ({"cost__gpu": "h100", "model": LLAMA_70B, "ranks__prefill": 3}, "64"),
        ({"cost": {"gpu": "h100", "profile": "a100"}}, "either this or `cost.profile`"),
        ({"fewest_gpus": {}}, "needs an `slo`"),
    ],
)
def test_what_can_never_fit_or_finish_is_refused_at_once(folder_of, settings, cause):
    model = {"model": folder_of(settings["model"])} if "model" in settings else {}
    with pytest.raises(InputError, match=cause):
        experiment(requests(), **settings | model)


def test_repeats_of_a_trace_claim_no_interval_and_the_report_names_its_inputs(tmp_path):
    rows = "arrived_at,num_prefill_tokens,num_decode_tokens\n0,40,3\n0.5,90,5\n"
    trace = write(tmp_path, "mine.csv", rows)
    text = f"runtime: sim\nmodel: tiny-dense\nworkload: {{file: {trace}}}\nrepeats: 3"
    outcome = api.sweep(write(tmp_path, "config.yaml", text), out=tmp_path / "out")
    assert {figure["ci95"] for figure in outcome.summary["points"][0]["metrics"].values()} == {None}
    assert any("repeats did not differ" in notice for notice in outcome.summary["notices"])
    page = (outcome.folder / "report.html").read_text()
    assert "mine.csv, 2 requests" in page and "default coefficients" in page and "95% confidence" not in page


@pytest.mark.parametrize(("prompts", "outputs", "mixing"), [*product((3, 40), (2, 25), (1.0, 1.6))])
def test_the_search_finds_what_trying_everything_would(prompts, outputs, mixing):
    def misses(each):
        def short(load, workers, ranks):
            return min(1, 0.08 * (load / (workers * ranks**0.8)) ** 4)

        if each.colocated:
            return Misses(*[short((prompts + outputs) * mixing, each.colocated, each.ranks)] * 3, 1)
        ttft = short(prompts, each.prefill, each.ranks)
        tpot = 0 if each.prompts_only else short(outputs, each.decode, each.decode_ranks)
        return Misses(min(1, ttft + tpot), ttft, tpot, 1)

    def fewest(deployments):
        return min(each.gpus for each in deployments if not each.prompts_only and misses(each).any <= 0.1)

    ranks, counts = (2, 4, 8), range(1, 65)
    search = GpuSearch(dict.fromkeys(("colocated", "prefill", "decode"), ranks), 0.9, 256).run()
    tried, wanted = [], next(search)
    with pytest.raises(StopIteration):
        while True:
            tried += wanted
            wanted = search.send(list(map(misses, wanted)))
    colocated = [Deployment(colocated=count, ranks=each) for count in counts for each in ranks]
    split = [Deployment(0, *each) for each in product(range(1, 33), range(1, 33), ranks, ranks)]
    assert fewest(tried) == fewest(colocated + split) and len(set(tried)) < 150


def test_a_sweep_names_the_fewest_gpus_and_resumes_to_the_same_answer(tmp_path, folder_of):
    config = {
        "runtime": "sim", "checks": False, "model": folder_of(LLAMA_70B), "cost": {"gpu": "h100"},
        "workload": requests(40, 600, 6, rate=25), "fewest_gpus": {"ranks": [1, 2, 4]},
        "slo": {"ttft_ms": 400, "tpot_ms": 70, "attainment": 0.9},
    }  # fmt: skip
    path = write(tmp_path, "config.yaml", json.dumps(config))

    def interrupt(done, total):
        if done == 7:
            raise KeyboardInterrupt

    assert api.sweep(path, out=tmp_path / "resumed", on_progress=interrupt).exit_status == 130
    found = api.sweep(path, out=tmp_path / "resumed").summary
    assert found["points"] == api.sweep(path, out=tmp_path / "whole").summary["points"]
    (best,) = found["fewest_gpus"]
    chosen = [f"{key}={json.dumps(best[key])}" for key in ("workers", "ranks")]
    alone = api.run(path, chosen, out=tmp_path / "alone").summary
    assert alone["gpus"] == best["gpus"] > 4 and alone["slo"]["attainment"] == best["attainment"] >= 0.9
    assert not any(p["holds"] for p in found["points"] if p["metrics"]["gpus"]["mean"] < best["gpus"])
    assert any("1 rank were left out" in notice for notice in found["notices"])
    hopeless = api.sweep(path, ["slo.ttft_ms=1", "fewest_gpus.max_gpus=8"], out=tmp_path / "none").summary
    assert hopeless["fewest_gpus"] == [{"values": {}, "gpus": None}]


def test_a_long_decode_queue_keeps_its_leases_with_a_message_a_beat():
    run = experiment(requests(60, 20, 8), model="tiny-dense", engine__max_seqs=2, transfer__lease_s=0.3)
    sent = Counter()

    def listen(now_ns, who, events, commands):
        sent.update(type(command.message).__name__ for command in commands if isinstance(command, Send))

    result = Simulation(run.config, run.layout, run.items, listen).run()
    assert not result.violations and not result.counters["transfers.failed"]
    beats = max(record.end_ns for record in result.records) / 50e6
    assert sent["Heartbeats"] > 10 and sent["Heartbeat"] + sent["Heartbeats"] < 10 * beats


def test_the_race_check_walks_a_step_once_however_many_transfers_begin_during_it(monkeypatch):
    walks, accesses = Counter(), race.accesses

    def counted(op, layout, me):
        walks[me, getattr(op, "op", None)] += 1
        return accesses(op, layout, me)

    monkeypatch.setattr(race, "accesses", counted)
    assert summary(requests(60, 20, 8), model="tiny-dense", checks=True)["ok"]
    assert max(count for (_, op), count in walks.items() if op is not None) in (1, 2)  # also as it is issued
