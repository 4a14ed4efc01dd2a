"""`pytest -m slow -s tests/search/test_deep_bugs.py` prints how many scenarios each bug takes."""

import pytest
from msgspec.structs import replace

from cluster.config.file import load_config
from cluster.search.plan import Planner
from cluster.search.runner import trials
from cluster.search.trial import try_scenario
from tests.search import deep_bugs, practice_bugs


def bugs_of(module):
    own = [
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    ]
    return [f"{module.__name__}:{name}" for name in own]


def is_found(bug):
    base = load_config("everything", [f"bugs=['{bug}']"])
    for count, (config, trial) in enumerate(trials(Planner(base), 6000, 1, None), 1):
        if trial.finding:
            assert try_scenario(replace(config, bugs=())).finding is None
            print(f"{bug}: {trial.finding} in {count}", flush=True)
            return True
    print(f"{bug}: missed", flush=True)
    return False


@pytest.mark.slow
@pytest.mark.parametrize(("module", "least"), [(deep_bugs, 8), (practice_bugs, 5)])
def test_the_search_finds_bugs_that_need_a_coincidence_a_long_run_or_a_wide_batch(module, least):
    assert len(bugs_of(module)) == 10
    assert sum(map(is_found, bugs_of(module))) >= least
