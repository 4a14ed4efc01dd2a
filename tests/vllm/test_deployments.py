"""A user's own deployment: their arguments, their model's KV, and roles that differ."""

import json
from pathlib import Path

import pytest

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.protocol.errors import InputError
from cluster.subjects.vllm import real_model
from tests.support.model_configs import DEEPSEEK_V3, DEEPSEEK_V3_2, GPT_OSS, QWEN3_NEXT
from tests.support.vllm import needs_vllm, release, run, scenarios, wrap

pytestmark = needs_vllm

NIXL_WORKER = "distributed.kv_transfer.kv_connector.v1.nixl.base_worker:NixlBaseConnectorWorker"
PROMPTS = [[1, 2, 3, 4, 5, 6, 7] * 3, [7, 6, 5, 4, 3, 2] * 4, [2, 2, 3] * 7]
TWICE = [{"prompt_token_ids": each, "max_tokens": 3, "at_ms": 300 * n} for n, each in enumerate(PROMPTS * 2)]
CALM = ("faults=[]", f"workload={json.dumps({'requests': TWICE})}")
MODELS = {
    "DeepseekV3ForCausalLM": DEEPSEEK_V3,
    "DeepseekV32ForCausalLM": DEEPSEEK_V3_2,
    "GptOssForCausalLM": GPT_OSS,
    "Qwen3NextForCausalLM": QWEN3_NEXT,
}


@pytest.fixture(autouse=True)
def newest():
    if release() < 36:
        pytest.skip("a model's own layers need vLLM 0.36")


def args(**by_scope):
    return f"vllm.args={json.dumps(by_scope)}"


def folder_of(architecture, tmp_path):
    given = MODELS[architecture] | {"architectures": [architecture], "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(given | {"dtype": "bfloat16"}))
    return tmp_path


def loads(result):
    return sum(count for name, count in result.counters.items() if name.startswith("loads."))


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.parametrize("connector", ["vllm-nixl", "vllm-offloading"])
def test_a_real_models_config_is_enough_to_load_its_kv(architecture, connector, tmp_path):
    tier = "vllm.kv_transfer_config.colocated.kv_connector_extra_config.cpu_bytes_to_use=8000000"
    more = [tier, "faults=[{kind: evict, at_ms: 850}]"] if "offloading" in connector else []
    result = run(connector, *CALM, f"model={folder_of(architecture, tmp_path)}", *more)
    assert result.violations == [] and loads(result)


@pytest.mark.parametrize("architecture", MODELS)
def test_narrowing_a_model_keeps_the_kinds_of_its_specs_and_groups(architecture, tmp_path, monkeypatch):
    from cluster.subjects.vllm.model import real_layers
    from cluster.subjects.vllm.model.edges import install_tag_model
    from cluster.subjects.vllm.model.engine import engine_config

    def kinds(group, _):
        specs = group.kv_cache_specs.values()
        each = {
            (type(s).__name__, str(getattr(s, "cache_role", "")), getattr(s, "dtype", None)) for s in specs
        }
        return group.manager_config.manager_cls, each, len({spec.page_size_bytes for spec in specs})

    def planned(hf_config):
        model = Path(real_layers.__file__).parent
        with engine_config({"model": str(model), "hf_config": hf_config}) as settings:
            return real_layers.planned_groups(settings)[0]

    folder = folder_of(architecture, tmp_path)
    whole = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    narrowed = real_model.hf_config_of(load_config("vllm-nixl", [f"model={folder}"]))
    install_tag_model()
    real_layers.install_real_layers(architecture)
    monkeypatch.setattr(real_layers, "_kind_of", kinds)
    assert 10 < narrowed["num_hidden_layers"] < 13
    assert planned(narrowed) == planned(whole)


def test_a_hunt_keeps_the_users_model(tmp_path):
    folder = folder_of("DeepseekV3ForCausalLM", tmp_path)
    assert {(each.model, each.groups) for each in scenarios(8, "vllm", f"model={folder}")} == {
        (str(folder), None)
    }


def test_an_indexer_that_is_not_moved_is_found():
    """A connector that saves each layer as it has run never hears of an indexer, which has no hooks."""
    settings = {"kv_connector": "OnlyHookedLayers", "kv_connector_module_path": "tests.vllm.connectors"}
    named = f"vllm.kv_transfer_config.colocated={json.dumps(settings | {'kv_role': 'kv_both'})}"
    common = ("vllm-offloading", *CALM, named, "engine.prefix_cache=false")
    assert run(*common, "model=tiny-mla").violations == []
    assert run(*common, "model=tiny-sparse-mla").violations[0].check == "content"


@pytest.mark.parametrize(
    "settings",
    [
        [args(decode={"block_size": 8})],
        [
            args(decode={"VLLM_KV_CACHE_LAYOUT": "LBNHC"}),
            "vllm.kv_transfer_config.decode.enable_permute_local_kv=true",
        ],
        [f"vllm.kv_transfer_config.{role}.kv_buffer_device=cpu" for role in ("prefill", "decode")],
        ["vllm.kernel_block_size=2"],
        [args(all="VLLM_KV_CACHE_LAYOUT=LHBNC vllm serve --kv-cache-dtype fp8")],
        ["model=tiny-linear", "ranks.decode=2", args(all={"prefix_match_unit": 2})],
    ],
    ids=["larger blocks", "another layout", "host buffers", "kernel blocks", "fp8", "linear attention"],
)
def test_nixl_hands_off_between_such_workers(settings):
    result = run("vllm-nixl", *CALM, *settings)
    assert result.violations == [] and loads(result) >= len(PROMPTS)


def test_larger_blocks_that_are_not_rearranged_are_found(monkeypatch):
    wrap(monkeypatch, NIXL_WORKER, "post_process_device_kv_on_receive", lambda *_, **__: None)
    assert run("vllm-nixl", *CALM, args(decode={"block_size": 8})).violations[0].check == "content"


def test_kv_of_another_precision_is_wrong_though_it_is_as_large():
    assert run("vllm-mooncake", *CALM, args(decode={"dtype": "float16"})).violations[0].check == "content"


def test_two_names_of_one_precision_or_layout_are_no_difference():
    fp8 = args(prefill={"kv_cache_dtype": "fp8"}, decode={"kv_cache_dtype": "fp8_e4m3"})
    usual = args(decode={"dtype": "bfloat16", "VLLM_KV_CACHE_LAYOUT": "HND", "max_model_len": "auto"})
    for result in run("vllm-mooncake", *CALM, fp8), run("vllm-nixl", *CALM, usual):
        assert result.violations == [] and loads(result)


def test_kv_events_are_made_and_go_to_nobody(monkeypatch):
    made = []
    wrap(monkeypatch, "distributed.kv_events:NullEventPublisher", "publish", lambda *got: made.append(got))
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://127.0.0.1:5557"}
    assert run("vllm-nixl", *CALM, args(all={"kv_events_config": events})).violations == [] and made


def test_a_hit_inside_a_block_needs_its_copy(monkeypatch):
    again = [TWICE[1], TWICE[1] | {"at_ms": 900}]
    settings = ("faults=[]", f"workload={json.dumps({'requests': again})}", "model=tiny-mamba")
    settings += (args(all={"prefix_match_unit": 2}),)
    result = run("vllm-offloading", *settings)
    assert result.violations == [] and result.records[-1].prefix_hit == 22
    monkeypatch.setattr("vllm.v1.worker.gpu.model_runner.copy_kv_cache_blocks_inplace", lambda *_: None)
    assert run("vllm-offloading", *settings).violations[0].check == "content"


def test_what_a_hit_inside_a_block_copies_past_its_end_is_no_fault():
    prompts = [[*PROMPTS[1][:22], last] for last in (1, 5)]
    requests = [
        {"prompt_token_ids": each, "max_tokens": 3, "at_ms": 900 * n} for n, each in enumerate(prompts)
    ]
    result = run("vllm-partial-hits", "faults=[]", f"workload={json.dumps({'requests': requests})}")
    assert result.violations == [] and result.records[-1].prefix_hit == 22


def test_a_hunt_for_partial_hits_keeps_the_prefix_cache():
    assert all(each.engine.prefix_cache for each in scenarios(10, "vllm-partial-hits"))


def test_copies_of_the_two_states_in_one_page_are_no_race():
    result = run("vllm-moriio-read", *CALM, "model=tiny-linear", "groups=null", "vllm.mixed_precision=false")
    assert result.violations == [] and loads(result)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"all": "--worker-cls mine.Worker"}, "cannot honour `worker_cls`"),
        ({"all": "--enable-prompt-embeds"}, "cannot honour `enable_prompt_embeds`"),
        ({"decode": "--blok-size 4"}, "for decode: `vllm serve` has no argument `blok_size`"),
        ({"all": "vllm serve --enforce-eager a/b"}, "a model's name goes before the flags"),
        ({"all": "--scheduler-cls no.such.Class"}, "`scheduler_cls`"),
        ({"all": "VLLM_MLA_DISABLE=1"}, "cannot honour `VLLM_MLA_DISABLE`"),
        ({"all": "--async-scheduling-depth 4"}, "`async_scheduling_depth` must be 2"),
        ({"all": "--scheduling-policy fair"}, "invalid choice: 'fair'"),
        ({"all": "--max-model-len 20"}, "exceed the model's context of 20"),
        ({"prefill": "--block-size 8"}, "a multiple of prefill's"),
        ({"decode": "--kv-cache-dtype fp8"}, "refuses a peer whose"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(given, cause):
    with pytest.raises(InputError, match=cause):
        prepare(load_config("vllm-nixl", [*CALM, args(**given)]))


def test_an_argument_reaches_only_its_roles_engine(monkeypatch):
    seen = {}

    def note(init, scheduler, *arguments, **keywords):
        init(scheduler, *arguments, **keywords)
        settings = scheduler.vllm_config
        seen[settings.kv_transfer_config.kv_role] = settings.scheduler_config.long_prefill_token_threshold

    wrap(monkeypatch, "v1.core.sched.scheduler:Scheduler", "__init__", note)
    assert run("vllm-nixl", *CALM, args(prefill="--long-prefill-token-threshold 5")).violations == []
    assert seen["kv_producer"] == 5 != seen["kv_consumer"]


def test_the_example_from_llm_ds_guide_runs(tmp_path):
    text = (Path(__file__).parents[2] / "docs/examples/deepseek_wide_ep.yaml").read_text()
    text = text.replace("deepseek-ai/DeepSeek-R1-0528", str(folder_of("DeepseekV3ForCausalLM", tmp_path)))
    (tmp_path / "mine.yaml").write_text(text.replace("size 16", "size 2"))
    assert "all2all_backend" in " ".join(prepare(load_config(tmp_path / "mine.yaml")).notices)
    result = run(tmp_path / "mine.yaml", "workload.limit=4")
    assert result.violations == [] and loads(result)
