"""Format 1 had `vllm.worker` and `vllm.model_runner`, and faults that broke the contract unasked."""

import pytest

from cluster.config.file import load_config
from cluster.protocol.errors import InputError
from tests.support.inputs import write

FAULTS = (
    "faults: [{kind: error, request: 0}, {kind: duplicate, target: completion}, "
    "{kind: duplicate, target: release}, {kind: abort}]"
)


def opened(tmp_path, version, section):
    text = f"version: {version}\nruntime: sim\nsubject: vllm\nvllm: {section}\n{FAULTS}"
    return load_config(write(tmp_path, "stored.yaml", text))


@pytest.mark.parametrize(
    ("version", "section", "was_modelled"),
    [
        (1, "{mixed_precision: true}", True),
        (1, "{mixed_precision: true, worker: modelled, model_runner: 1}", True),
        (1, "{mixed_precision: true, worker: real, model_runner: 2}", False),
        (2, "{mixed_precision: true}", False),
    ],
)
def test_a_config_keeps_its_other_settings_and_what_its_faults_did(tmp_path, version, section, was_modelled):
    config = opened(tmp_path, version, section)
    assert (config.version, config.vllm.mixed_precision) == (2, True)
    assert [fault.breaks_contract for fault in config.faults] == [was_modelled, was_modelled, False, False]


def test_a_worker_that_never_was_is_still_a_mistake(tmp_path):
    with pytest.raises(InputError, match="worker"):
        opened(tmp_path, 1, "{worker: imagined}")
