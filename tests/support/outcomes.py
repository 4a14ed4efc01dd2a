"""Runs shipped configs on whichever engine is first on the import path, and writes what became of each.

python -m tests.support.outcomes FILE CONFIG...
"""

import sys
from pathlib import Path

import msgspec

from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.search.trial import try_scenario, with_inline_requests


class Outcome(msgspec.Struct):
    finding: str | None
    story: list[str]
    loads: int
    failed_requests: int
    faults_not_fired: int


def outcome_of(name):
    config = with_inline_requests(prepare(load_config(name, ["search.vary=[faults]"])))  # keeps its requests
    trial = try_scenario(config)
    assert trial.coverage["requests.submitted"], f"{name} did not run: {trial.refusal}"
    return Outcome(
        trial.finding,
        trial.story,
        trial.reuse.loads,
        trial.coverage["requests.failed"],
        len(config.faults) - len({index for index, _ in trial.fired}),
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(msgspec.json.encode({name: outcome_of(name) for name in sys.argv[2:]}))
