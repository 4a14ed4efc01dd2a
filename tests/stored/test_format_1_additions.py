"""The kinds of file that joined format 1 after its first release. They too are never to be changed."""

import shutil
from pathlib import Path

import pytest

from cluster import api
from cluster.config.file import load_config
from tests.stored.test_format_1 import key_paths
from tests.support.command import read_lines, read_summary
from tests.support.inputs import write

STORED = Path(__file__).with_name("format-1-additions")
LLAMA = Path(__file__).parents[2] / "docs/examples/llama-3-70b"


def test_the_added_defaults_stay_since_a_repro_leaves_them_out(tmp_path):
    sections = "runtime: sim, slo: {ttft_ms: 400, attainment: 0.9}, faults: [{kind: abort}], fewest_gpus: {}"
    assert load_config(STORED / "defaults.yaml") == load_config(
        write(tmp_path, "bare.yaml", f"{{{sections}}}")
    )


@pytest.mark.parametrize("known", ["known.yaml", "hunt", "known-hunt"])
def test_a_stored_id_still_names_its_finding(tmp_path, known):
    found = api.hunt(
        STORED / "hunt/repro.yaml", ["search.vary=[]"], scenarios=1, known=STORED / known, out=tmp_path
    )
    assert not found.summary["violations"] and [
        finding["known"] for finding in found.summary["findings"]
    ] == [True]


def test_the_scenario_of_a_known_finding_still_shows_it(tmp_path):
    folder = STORED / "known-hunt"
    found = api.hunt(folder / "known-1.yaml", ["search.vary=[]"], scenarios=1, known=folder, out=tmp_path)
    (now,), (before,) = found.summary["findings"], read_summary(folder)["findings"]
    assert (now["id"], now["repro"]) == (before["id"], "known-1.yaml")
    assert key_paths(now) >= key_paths(before)


def test_a_run_with_ranks_and_timed_faults_ends_alike(tmp_path):
    now, before = api.run(STORED / "ranks/config.yaml", out=tmp_path).summary, read_summary(STORED / "ranks")
    assert [now[key] for key in ("requests", "faults", "passes")] == [
        before[key] for key in ("requests", "faults", "passes")
    ]
    assert key_paths(read_summary(tmp_path)) >= key_paths(before)


def test_a_run_sized_from_a_data_sheet_takes_the_same_window_and_writes_every_stored_key(tmp_path):
    assert api.run(STORED / "sized/config.yaml", [f"model={LLAMA}"], out=tmp_path).ok
    now, before = read_summary(tmp_path), read_summary(STORED / "sized")
    assert now["tokens"] == before["tokens"]
    assert now["costs"]["kv_bytes_per_token"] == before["costs"]["kv_bytes_per_token"]
    assert key_paths(now) >= key_paths(before)
    rows, old_rows = (read_lines(folder / "requests.jsonl") for folder in (tmp_path, STORED / "sized"))
    assert key_paths(rows) >= key_paths(old_rows)


def test_a_search_for_the_fewest_gpus_writes_every_stored_key(tmp_path):
    assert api.sweep(STORED / "fewest-gpus/config.yaml", [f"model={LLAMA}"], out=tmp_path).ok
    assert key_paths(read_summary(tmp_path)) >= key_paths(read_summary(STORED / "fewest-gpus"))


@pytest.mark.parametrize(
    ("folder", "shown"),
    [
        ("hunt", "done-before-all-ranks"),
        ("known-hunt", "only known findings"),
        ("ranks", "tiny-mamba"),
        ("sized", "70.6B"),
        ("fewest-gpus", "TP4"),
    ],
)
def test_a_folder_gets_its_report(tmp_path, folder, shown):
    assert shown in api.report(shutil.copytree(STORED / folder, tmp_path / folder)).read_text()


def test_a_repro_for_another_engine_keeps_that_engines_own_settings():
    vllm, sglang = (load_config(STORED / f"{name}-repro.yaml") for name in ("vllm-real", "sglang"))
    assert vllm.vllm.kv_transfer_config["decode"]["kv_connector"] == "NixlPushConnector"
    assert sglang.sglang.args.decode == {"disaggregation_decode_enable_radix_cache": True}
