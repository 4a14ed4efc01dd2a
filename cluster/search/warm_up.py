"""Pays for an engine's lazy imports and caches once, or each scenario's process would pay again."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, get_args

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import Config, Dimension, Search
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.results import NEVER_RETURNS
from cluster.protocol.workload import Workload
from cluster.runtime.fatal import PROCESS_ENDED
from cluster.search.isolated import try_isolated
from cluster.search.scenarios import scenario
from cluster.search.trial import try_scenario
from cluster.subjects.hosted.importing import importing_for_good
from cluster.subjects.registry import SUBJECTS, FullConfig

_SCENARIOS = 6


def warm_up(config: Config) -> None:
    """It runs a few scenarios of the engine's own in this process, with nothing of the user's."""
    _warm_up(config.subject, getattr(getattr(config, config.subject, None), "allow_untested", False))


@cache
def _warm_up(subject: str, allow_untested: bool) -> None:
    options: Any = SUBJECTS[subject].options
    section = {subject: options(allow_untested=allow_untested)} if options else {}
    everything = Search(vary=get_args(Dimension))
    base = FullConfig(runtime="sim", subject=subject, model="tiny-dense", search=everything, **section)
    with suppress(InputError, RunError):  # the hunt's own scenarios say what is wrong
        _import_ahead(scenario(base, 0))
        for number in range(_SCENARIOS):
            config = _cut_short(scenario(base, number))
            violation = try_isolated(config).violation  # first, since the engine may be what is broken
            if violation and violation.rule in (NEVER_RETURNS, PROCESS_ENDED):
                return
            try_scenario(config)


def _cut_short(config: Config) -> Config:
    """A second request would warm nothing more."""
    first = (config.workload.requests or ())[:1]
    workload = Workload(requests=tuple(replace(each, max_tokens=min(each.max_tokens, 4)) for each in first))
    return replace(config, workload=workload, faults=())


@importing_for_good()
def _import_ahead(config: Config) -> None:
    subject = SUBJECTS[config.subject]
    subject.check(config, describe(config).layout)  # it imports the engine, with the stand-ins in place
    for module in subject.lazy_imports:
        with suppress(
            Exception
        ):  # a release may lack it; if it is broken, the scenario that needs it says so
            import_module(module)
