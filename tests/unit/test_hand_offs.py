"""A decode worker that computes a prompt that it was handed is found, unless something explains it."""

import pytest
from msgspec.structs import replace

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.plugin import Node
from cluster.protocol.events import Received
from cluster.protocol.messages import Submit
from cluster.runtime.sim.runtime import simulate

SETTINGS = [
    "runtime=sim",
    "workload={synthetic: {requests: 2, prompt_tokens: 70, output_tokens: 3}}",
    "faults=[]",
]


class IgnoresPushes(Node):
    def handle(self, now_ns, *events):
        def alone(event):
            pushed = isinstance(event, Received) and isinstance(event.message, Submit)
            return replace(event, message=replace(event.message, push_from=None)) if pushed else event

        return super().handle(now_ns, *map(alone, events))


@pytest.mark.parametrize(
    ("setting", "rules"),
    [
        (f"parts=['{__name__}:IgnoresPushes']", ["unexplained-recompute"] * 2),
        ("faults=[{kind: transfer_fail, when: queued}]", []),
    ],
)
def test_only_a_failed_load_explains_it(setting, rules):
    experiment = prepare(load_config("demo", [*SETTINGS, "transfer.mode=push", setting]))
    result = simulate(experiment.config, experiment.layout, experiment.items)
    assert [violation.rule for violation in result.violations] == rules


def test_a_request_that_is_excused_hides_no_other_of_its_step():
    settings = [
        *SETTINGS,
        "workload={synthetic: {requests: 4, prompt_tokens: 70, output_tokens: 3}}",
        "engine.max_batched_tokens=512",
        "transfer.mode=push",
        "workers={prefill: 1, decode: 1}",
        f"parts=['{__name__}:IgnoresPushes']",
    ]
    experiment = prepare(load_config("demo", settings))
    result = simulate(experiment.config, experiment.layout, experiment.items)
    assert sorted(violation.request for violation in result.violations) == [0, 1, 2, 3]
