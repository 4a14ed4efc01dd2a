"""What `subject: vllm` refuses. None of this needs vLLM."""

import os
from importlib.util import find_spec

import pytest

from cluster.protocol.errors import InputError
from tests.support.command import kvrig
from tests.support.vllm import run


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=tiny-hybrid", "engine.block_size=4"], "ring is one block"),
        (["groups=[{kind: private_window, window: 4}]"], "needs a `full` or a `window` group"),
        (["transfer.mode=push"], "name NixlPushConnector"),
        (["vllm.mixed_precision=true"], "needs two groups"),
        (["vllm.copies=a:c"], "needs `vllm.connector`"),
        (["vllm={connector: 'a:B', copies: 'a:c'}", "offload.blocks=4"], "takes the offload tier's place"),
        (["vllm={connector: 'a:B'}", "offload.blocks=4"], "takes the offload tier's place"),
        (["vllm={connector: a.B}"], "not of the form module:name"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=message):
        run("vllm", *overrides)


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_a_missing_vllm_gets_the_way_to_install_it(tmp_path):
    done = kvrig("hunt", "vllm", "--out", tmp_path / "out")
    assert done.returncode == 2
    assert "vLLM is not installed" in done.stderr and ".ci/vllm-env" in done.stderr


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ([], 2, "but this is 0.1.0; add `--set vllm.allow_untested=true`"),
        (["--set", "vllm.allow_untested=true"], 3, "cannot import vLLM's engine: ModuleNotFoundError"),
    ],
)
def test_an_untested_vllm_is_tried_only_on_request(tmp_path, options, status, message):
    (tmp_path / "vllm.py").write_text("__version__ = '0.1.0'")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = kvrig("hunt", "vllm", *options, "--out", tmp_path / "out", env=environment)
    assert done.returncode == status
    assert message in done.stderr and "Traceback" not in done.stderr
