import re
from pathlib import Path

import pytest
from msgspec import inspect

from cluster.config.file import dump_config, load_config, shipped_configs
from cluster.protocol.config import Config, Workers
from cluster.protocol.errors import InputError
from cluster.protocol.workload import Synthetic
from tests.support.inputs import write


@pytest.fixture
def load(tmp_path):
    return lambda text, *overrides: load_config(write(tmp_path, "run.yaml", text), overrides)


def test_an_unset_workload_is_the_default_synthetic_one(load):
    assert load("seed: 1\nworkload:\nfaults:\n").workload.synthetic == Synthetic()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_config_saved_on_windows_reads_the_same(load, encoding):
    assert load("seed: 7\r\nruntime: sim\r\n".encode(encoding)) == load("seed: 7\nruntime: sim")


def test_numbers_read_as_people_mean_them(load):
    config = load("seed: 010\nengine: {blocks: '64', max_seqs: 1_000}\ntransfer: {lease_s: 1e-2}")
    assert (config.seed, config.engine.blocks, config.engine.max_seqs) == (10, 64, 1000)
    assert config.transfer.lease_s == 0.01


def test_free_form_values_read_as_people_mean_them_and_survive_being_written_back(load):
    config = load(
        "subject: vllm\nruntime: sim\n"
        "vllm: {extra_config: {on: off, 1: 'no', a: [Yes, y, .5e3, '1e3', 1:30, 0x1F, 2024-01-02]}}"
    )
    values = [True, "y", 500, "1e3", "1:30", "0x1F", "2024-01-02"]
    assert config.vllm.extra_config == {"on": False, "1": "no", "a": values}
    assert load(dump_config(config)) == config


def test_an_override_changes_one_use_of_an_anchor(load):
    config = load("faults: [&a {kind: abort}, *a]", "faults.1.kind=error")
    assert [fault.kind for fault in config.faults] == ["abort", "error"]


def test_colons_in_brackets_tabs_after_keys_and_two_merges_are_read(load):
    config = load("parts: [mod:Class]\nseed:\t4\nengine: {<<: {blocks: 8}, <<: {blocks: 9, max_seqs: 2}}")
    assert (config.parts, config.seed) == (("mod:Class",), 4)
    assert (config.engine.blocks, config.engine.max_seqs) == (8, 2)


def test_anchors_and_merges_work(load):
    config = load("faults:\n- &a {kind: abort, rate: 0.5}\n- {<<: *a, kind: error}")
    assert [(fault.kind, fault.rate) for fault in config.faults] == [("abort", 0.5), ("error", 0.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed: 1\nengine:\n  blokcs: 3",
            r"run.yaml line 3: engine.blokcs: unknown key; did you mean `blocks`",
        ),
        ("lease_s: 3", "did you mean `transfer.lease_s`"),
        ("engine.blocks: 3", "written as nested keys"),
        ("runtime: gpu", "runtime: 'gpu' is not one of .'ray', 'sim'"),
        ("engine: {steps_in_flight: 3}", "steps_in_flight: 3 is greater than the maximum of 2"),
        ("engine: 5", "engine: 5 is not of type 'object'"),
        ("cost: {prefill_ms: [1, 2]}", "prefill_ms: .1, 2. is too short; it takes 3"),
        (
            "workload: {synthetic: {prompt_tokens: [1, 0]}}",
            "prompt_tokens.1: 0 is less than the minimum of 1",
        ),
        ("faults:\n- kind: abort\n- rate: 1", "line 3: faults.1: 'kind' is a required"),
        ("sweep: {seed: 3}", "sweep.seed: 3 is not of type 'array'"),
        ("engine: {blocks: '64', max_seqs: x}", "max_seqs: 'x' is not of type 'integer'"),
        ("vllm:\n  extra_config: [1]", "line 2: vllm.extra_config: .1. is not of type 'object'"),
        ("sweep: {seed: []}", "needs at least one value"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is already set on line 1"),
        ("cost: {latency_ms: .inf}", "latency_ms: must be a finite number"),
        ("cost: {latency_ms: .nan}", "latency_ms: must be a"),
        ("version: 3\nnew_key: 1", "upgrade kvrig"),
        ("engine:\n\tblocks: 1", "line 2: .*not tabs"),
        ("seed: !!python/object/apply:os.getpid []", "tag .* is not allowed"),
        ("seed: !!int x", "cannot read the value"),
        ("", "it is empty"),
        ("- 1", "a config is a mapping"),
        ("workers: {colocated: 1, decode: 1}", "`colocated` replaces both roles"),
        ("workers: {colocated: 0}", "workers.colocated: must be at least 1"),
        ("workers: {prefill: 0}", "workers.prefill: must be at least 1"),
        ("groups: []", "at least one group"),
        ("groups: [{kind: full}, {kind: full}]", "at most one `full`"),
        ("groups: [{kind: full, window: 4}]", "has no window"),
        ("groups: [{kind: ring}]", "groups.0.window: must be from 1"),
        ("faults: [{kind: retry, when: queued}]", "must be one of handoff, loading, loaded, decode"),
        ("faults: [{kind: abort, target: release}]", "`abort` has no target"),
        ("faults: [{kind: stall, target: release}]", "must be one of compute, transfer"),
        ("faults: [{kind: abort, worker: decode}]", "take a worker"),
        ("faults: [{kind: abort, rate: 1, request: 0}]", "not both"),
        ("faults: [{kind: pause, ms: -1}]", "only `clock_skew`"),
        ("faults: [{kind: pause, for_ms: 5}]", "faults.0.for_ms: `pause` strikes once"),
        ("faults: [{kind: evict, preempt: false}]", "faults.0.preempt: is for a `reset`"),
        ("faults: [{kind: library_error}]", "faults.0.kind: acts on .* vLLM or SGLang"),
        ("search: {faults: [abort, disconnect]}", "search.faults.1: acts on"),
        ("thread_order: 3", "thread_order: acts on"),
        ("slo: {attainment: 0.9}", "needs `ttft_ms`"),
        ("workload: {file: a, synthetic: {}}", "only one of `file` and `synthetic`"),
        ("workload: {rate: 1, synthetic: {rate: 2}}", "only one of `rate`"),
        ("workload: {shots: {file: a}}", "needs a prompt file"),
        ("workload: {synthetic: {output_tokens: [9, 1]}}", "lowest, highest"),
        ("workload: {turns: 1000, synthetic: {requests: 20000}}", "limit of 10,000,000 requests"),
        ("workload: {requests: []}", "at least one request"),
        ("workload: {rate: 1, requests: [{prompt_token_ids: [1], max_tokens: 1}]}", "run as written"),
        (
            "workload: {requests: [{prompt_token_ids: [1], max_tokens: 1, experts_from: 2}]}",
            "past the prompt",
        ),
    ],
)
def test_a_mistake_is_named_with_its_place_and_the_way_out(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * (5 << 20), "4 MiB"),
        ("a: " + "[" * 40, "32 levels"),
        ("a: &a [*a]", "32 levels"),
        ("a: &a {<<: *a}", "32 levels"),
        (ALIAS_BOMB, "1,000,000 values"),
    ],
    ids=["size", "nesting", "cycle", "merge cycle", "aliases"],
)
def test_a_config_past_a_limit_is_refused(load, text, limit):
    with pytest.raises(InputError, match=f"limit of {limit}"):
        load(text)


@pytest.mark.parametrize(
    ("text", "override", "expected"),
    [
        ("workers: {prefill: 2, decode: 3}", "workers={colocated: 2}", Workers(colocated=2)),
        ("workers: {prefill: 2, decode: 3}", "workers.colocated=2", Workers(colocated=2)),
        ("workers: {prefill: 2, decode: 3}", "workers.colocated=0", Workers(prefill=2, decode=3)),
        ("workers: {colocated: 2}", "workers.decode=3", Workers(prefill=1, decode=3)),
    ],
)
def test_setting_one_kind_of_worker_replaces_the_other_kind(load, text, override, expected):
    assert load(text, override).workers == expected


def test_an_override_reaches_into_a_list_and_can_append_to_it(load):
    config = load("faults: [{kind: abort, rate: 0.5}]", "faults.0.request=0", "faults[1]={kind: error}")
    assert [(f.kind, f.rate, f.request) for f in config.faults] == [("abort", None, 0), ("error", None, None)]


def test_either_name_of_the_rate_overrides_the_other(load):
    assert load("workload: {synthetic: {rate: 1}}", "workload.rate=2").workload.synthetic.rate == 2
    assert load("workload: {rate: 1}", "workload.synthetic.rate=2").workload.rate is None


def test_null_unsets_a_key(load):
    assert load("slo: {ttft_ms: 1}\nseed: 4", "slo=null", "seed=") == load("version: 1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed", "dotted.key=value"),
        ("=1", "not a dotted key"),
        ("seed.x=1", "no keys under it"),
        ("faults.5.rate=1", "index from 0 to 0"),
        ("engine.blocks=0", "--set engine.blocks=0: engine.blocks: 0 is less"),
        ("bugs=[a", "not valid YAML"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(InputError, match=message):
        load("seed: 1", override)


def test_paths_follow_the_config_file_but_those_of_an_override_follow_the_shell(load, tmp_path):
    config = load("workload: {file: a.txt}\nsweep: {workload.file: [b.txt], workload: [{file: c.txt}]}")
    assert config.workload.file == str(tmp_path / "a.txt")
    assert config.sweep == {
        "workload.file": [f"{tmp_path}/b.txt"],
        "workload": [{"file": f"{tmp_path}/c.txt"}],
    }
    workload = load("workload: {synthetic: {requests: 3}, passes: 2}", "workload.file=a.txt").workload
    assert (workload.file, workload.synthetic, workload.passes) == (str(Path.cwd() / "a.txt"), None, 2)


def test_a_model_is_a_path_only_if_that_folder_exists(load, tmp_path):
    assert load("model: org/name").model == "org/name"
    (tmp_path / "org/name").mkdir(parents=True)
    assert load("model: org/name").model == str(tmp_path / "org/name")


@pytest.mark.parametrize("name", shipped_configs())
def test_a_written_config_loads_as_the_same_config(load, name):
    config = load_config(name)
    assert load(dump_config(config)) == load(dump_config(config, defaults=False)) == config


def test_a_misspelt_shipped_name_gets_the_nearest():
    with pytest.raises(InputError, match="did you mean `offload-size`"):
        load_config("ofload-size")


def test_the_docs_name_every_key():
    def keys(kind):
        for inner in (*getattr(kind, "types", ()), *filter(None, [getattr(kind, "item_type", None)])):
            yield from keys(inner)
        for field in getattr(kind, "fields", ()):
            yield field.name
            yield from keys(field.type)

    page = (Path(__file__).parents[2] / "docs/config.md").read_text()
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert set(keys(inspect.type_info(Config))) - quoted == set()
