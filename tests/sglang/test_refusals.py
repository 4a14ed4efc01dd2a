"""What `subject: sglang` refuses."""

import os
from importlib.util import find_spec

import pytest

from cluster.protocol.errors import InputError
from tests.support.command import kvrig
from tests.support.sglang import needs_sglang, run


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("groups=[{kind: window, window: 4}]", "a `full` group, alone or before a `window` group"),
        ("model=tiny-sparse-mla", "sparse-attention indexer"),
        ("sglang.args={prefill: {page_size: 2}, decode: {page_size: 4}}", "one whole number"),
    ],
)
def test_what_is_not_simulated_is_refused_by_name(override, message):
    with pytest.raises(InputError, match=message):
        run(override)


def test_unified_memory_is_refused_between_unequal_ranks():
    with pytest.raises(InputError, match="between unequal `ranks`"):
        run("ranks.decode=2", "sglang.args.all.enable_unified_memory=true")


@needs_sglang
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("args.all.disable_radix_cach=true", "did you mean `disable_radix_cache`"),
        ("args.all.max_running_requests=many", "Expected `int"),
        ("args.all.tp_size=2", "sets this argument itself, from `ranks`"),
        ("args.all.enable_dp_attention=true", "no stand-in"),
        ("args.all.speculative_adaptive=true", "no stand-in"),
        ("args.all.enable_lmcache=true", "no stand-in"),
        ("args.prefill.disaggregation_transfer_backend=nixl", "the same for both roles"),
        ("args.all.schedule_policy=newest", "does not start with this config"),
        ("env.all.SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION=1", "reads this once, on import"),
        ("env.all.SGLANG_TEST_RETRAC=true", "did you mean `SGLANG_TEST_RETRACT`"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        run(f"sglang.{override}")


@pytest.mark.skipif(find_spec("sglang") is not None, reason="SGLang is installed")
def test_a_missing_sglang_gets_the_way_to_install_it(tmp_path):
    done = kvrig("hunt", "sglang", "--out", tmp_path / "out")
    assert done.returncode == 2
    assert "SGLang is not installed" in done.stderr and ".ci/sglang-env" in done.stderr


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ([], 2, "but this is 0.5.0; add `--set sglang.allow_untested=true`"),
        (["--set", "sglang.allow_untested=true"], 3, "cannot import the scheduler of SGLang 0.5.0"),
    ],
)
def test_another_version_is_tried_only_on_request(tmp_path, options, status, message):
    for name, text in {"sglang/__init__.py": "", "sglang-0.5.0.dist-info/METADATA": "Version: 0.5.0"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    done = kvrig("hunt", "sglang", *options, "--out", tmp_path / "out", env=environment)
    assert done.returncode == status
    assert message in done.stderr and "Traceback" not in done.stderr
