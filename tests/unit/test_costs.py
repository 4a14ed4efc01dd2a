"""What a step and a copy cost, and how a profile reaches a config."""

import pytest

from cluster.config.file import dump_config, load_config, with_values
from cluster.protocol.cost import Cost, Point, Work, step_ms
from cluster.protocol.errors import InputError
from cluster.runtime.sim.cost import CostModel
from tests.support.inputs import experiment, write

MINE = "version: 1\ncost:\n  decode_ms: [7, 0, 0]\n  link_gbps: 30\n"


def load(folder, cost, *overrides, profile=MINE):
    write(folder, "mine.yaml", profile)
    return load_config(write(folder, "config.yaml", f"cost: {cost}\n"), overrides)


def test_a_mixed_step_pays_one_fixed_part_and_every_term():
    cost = Cost(prefill_ms=(10, 1, 0.5), decode_ms=(20, 0.25, 3))
    assert step_ms(cost, Work(prompt_tokens=4, squares=16, context=100, batch=2)) == 20 + 4 + 8 + 25 + 6


@pytest.mark.parametrize(("tokens", "ms"), [(1, 10), (4, 10), (6, 13), (8, 16), (24, 48)])
def test_a_curve_is_flat_then_straight_then_proportional(tokens, ms):
    curve = (Point(tokens=4, ms=10), Point(tokens=8, ms=16))
    cost = Cost(prefill_ms=(0, 0, 0), decode_ms=(0, 0, 0), curve=curve)
    assert step_ms(cost, Work(prompt_tokens=tokens - 1, batch=1)) == ms


def test_a_copy_weighs_what_the_profiles_model_would():
    run = experiment(model="tiny-dense", cost={"profile": "rtx4090", "link_gbps": 8})
    assert CostModel(run.config, run.layout).copy_ns(3) == 3 * 16 * 131_072


def test_what_a_profile_leaves_out_of_a_step_is_free(tmp_path):
    expected = Cost(prefill_ms=(0, 0, 0), decode_ms=(7, 0, 0), link_gbps=30)
    assert load(tmp_path, "{profile: mine.yaml}").cost == expected


def test_a_link_beside_a_profile_wins_even_at_its_default(tmp_path):
    assert load(tmp_path, "{profile: mine.yaml, link_gbps: 200}").cost.link_gbps == 200


def test_setting_a_profile_replaces_the_steps_and_keeps_a_link_that_it_lacks(tmp_path):
    cost = load(tmp_path, "{prefill_ms: [1, 2, 3], link_gbps: 5}", "cost.profile=h100").cost
    assert cost == load(tmp_path, "{profile: h100, link_gbps: 5}").cost


def test_a_sweep_point_takes_its_own_profile_and_link_in_either_order(tmp_path):
    values = {"cost.link_gbps": 9, "cost.profile": str(tmp_path / "mine.yaml")}
    point = with_values(load(tmp_path, "{profile: a100}"), values)
    assert point.cost == Cost(prefill_ms=(0, 0, 0), decode_ms=(7, 0, 0), link_gbps=9)


def test_a_saved_config_reruns_without_its_profile(tmp_path):
    config = load(tmp_path, "{profile: mine.yaml}", profile=MINE + "  curve: [{tokens: 2, ms: 3}]\n")
    (tmp_path / "mine.yaml").unlink()
    assert load_config(write(tmp_path, "saved.yaml", dump_config(config))) == config


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        ("{profile: a200}", "line 1: cost.profile: 'a200' is not a file or one of a100, h100, rtx4090"),
        ("{profile: [a100]}", "cost.profile: .* is not a file"),
        ("{profile: .}", "cannot read .*profile.yaml"),
        ("{profile: a100, decode_ms: [1, 0, 0]}", "cost.decode_ms: .* either this or `cost.profile`"),
        ("{curve: [{tokens: 4, ms: 1}, {tokens: 4, ms: 2}]}", "cost.curve.1.tokens: must be above the 4"),
    ],
)
def test_a_bad_cost_section_is_refused(tmp_path, cost, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, cost)


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("", ": a profile has just two keys"),
        ("cost: {}", ": a profile has just two keys"),
        (MINE.replace("version: 1", "version: 3"), " line 1: version: .* upgrade kvrig"),
        (MINE + "  latency: 1", " line 5: cost.latency: unknown key; did you mean `latency_ms`"),
        (MINE + "  profile: mine.yaml", " line 5: cost.profile: one profile cannot name another"),
        (MINE + "  curve: [{tokens: 4, ms: 1}, {tokens: 2, ms: 2}]", " line 5: cost.curve.1.tokens"),
    ],
)
def test_a_bad_profile_is_refused_by_its_own_file_and_line(tmp_path, profile, message):
    with pytest.raises(InputError, match=f"mine.yaml{message}"):
        load(tmp_path, "{profile: mine.yaml}", profile=profile)


def test_a_folder_does_not_hide_a_built_in_name(tmp_path):
    for name in "a100", "tiny-dense":
        (tmp_path / name).mkdir()
    config = load_config(write(tmp_path, "config.yaml", "model: tiny-dense\ncost: {profile: a100}"))
    assert config.model == "tiny-dense" and config.cost.curve
