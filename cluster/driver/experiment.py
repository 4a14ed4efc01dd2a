"""Checks a config against its model and workload, before any process starts or any weight loads."""

from math import inf

from msgspec import Struct
from msgspec.structs import replace

from cluster.driver.dispatch import Dispatcher
from cluster.driver.router import Router
from cluster.driver.sizing import (
    as_deployed,
    check_request_count,
    check_size,
    check_workers,
    with_page_size,
    with_pool,
)
from cluster.engine.admission import Admitter
from cluster.engine.connector import Connector
from cluster.engine.kv.cache import KvCache
from cluster.engine.kv.groups import why_it_cannot_fit
from cluster.engine.kv.zeroing import Zeroing
from cluster.engine.loads import Loads
from cluster.engine.node import Node
from cluster.engine.policy import Policy
from cluster.engine.ranks.group import RankGroup
from cluster.engine.scheduler import Scheduler
from cluster.engine.stores.experts.announcer import Announcer
from cluster.engine.stores.experts.capture import Capture
from cluster.model.describe import ModelInfo, describe
from cluster.model.text import Tokenizer, load_tokenizer
from cluster.parts import load_object, parts_for, replaced_part
from cluster.protocol.config import Config, Ranks
from cluster.protocol.errors import InputError
from cluster.protocol.layout import Layout
from cluster.protocol.tags import MAX_POSITIONS
from cluster.protocol.workload import WorkItem
from cluster.subjects.registry import subject_for
from cluster.workload.items import load_workload
from cluster.workload.lazy_prompt import LazyPrompt
from cluster.workload.windows import Window

_SAMPLE = 20_000  # requests
# Whatever is built through `Parts`. A subclass of anything else would be left out in silence.
_REPLACEABLE = (
    Connector, Policy, Router, Dispatcher, Node, Scheduler, Admitter, Loads, KvCache, Zeroing,
    Announcer, Capture, RankGroup,
)  # fmt: skip


class Experiment(Struct, frozen=True):
    config: Config
    info: ModelInfo
    layout: Layout  # the model's, except that a simulated trace has no context limit
    items: list[WorkItem]
    tokenizer: Tokenizer
    notices: tuple[str, ...] = ()  # what the user should know about how their input was read
    heavy_windows: tuple[Window, ...] = ()  # of the trace, under `start_s: busiest`


def prepare_model(config: Config) -> Experiment:
    """For a run whose requests come later, and so with no items."""
    if config.router:
        raise InputError(
            "router: only `kvrig run` tests a real router; to leave it out, add --set router=null"
        )
    _check_parts(config)
    info = describe(config)
    layout, tokenizer = as_deployed(config, info.layout), load_tokenizer(info)
    _check_features(config, layout)
    if config.capture_experts and layout.expert_shape is None:
        raise InputError(f"capture_experts: {config.model} has no routed experts; try `model: tiny-moe`")
    if any(fault.kind == "corrupt" for fault in config.faults):
        if not config.checks:
            raise InputError("faults: `corrupt` must end in a violation, so it needs `checks: true`")
        if all(group.window == 1 for group in layout.groups):
            raise InputError("faults: `corrupt` needs a group that looks back; these windows are 1")
    return Experiment(config, info, layout, [], tokenizer, tuple(info.notices))


def prepare(config: Config) -> Experiment:
    """Raises `InputError` for anything that would stop or hang the run."""
    check_workers(config)
    experiment, workload = prepare_model(config), config.workload
    if workload.synthetic and (count := min(workload.synthetic.requests, workload.limit or inf)) > _SAMPLE:
        # Making millions of requests takes minutes, and the first few thousand are like the rest.
        check_request_count(int(count) * (workload.turns or 1) * workload.passes)
        sample = replace(workload, limit=max(1, _SAMPLE // (workload.turns or 1)), warm_up_s=None)
        _with_workload(experiment, replace(config, workload=sample, faults=()), is_sample=True)
    return _with_workload(experiment, config)


def _with_workload(experiment: Experiment, config: Config, is_sample: bool = False) -> Experiment:
    layout = experiment.layout
    items, made_up, notices, windows = load_workload(config, layout, experiment.tokenizer)
    if made_up and config.runtime == "sim" and not config.engine.max_context:
        layout = replace(layout, max_context=MAX_POSITIONS)
    for index, fault in enumerate(config.faults):
        if fault.request is not None and fault.request >= len(items):
            raise InputError(
                f"faults.{index}.request: must be from 0 to {len(items) - 1}, an index in the workload, "
                f"not {fault.request}"
            )
    _check_tokens(items, layout)
    if config.runtime == "sim":
        layout = with_page_size(config, layout, items)
    check_size(config, layout, items)
    smallest_pool = with_pool(config, layout)
    _check_capacity(items, layout, smallest_pool, is_sample)
    subject_for(config).check(smallest_pool, layout)
    notices = [
        *experiment.notices,
        *notices,
        *_unused_ranks(config),
        *_other_release(config),
        *subject_for(config).notices(config),
    ]
    return replace(
        experiment, layout=layout, items=items, notices=tuple(notices), heavy_windows=tuple(windows)
    )


def _unused_ranks(config: Config) -> list[str]:
    """A sweep over layouts may well set the ranks of every role, so this is no error."""
    if config.has_ranks or config.ranks == Ranks():
        return []
    return [
        f"ranks: it names no role that has workers, so each {' and '.join(config.rank_counts)} worker has one"
    ]


def _other_release(config: Config) -> list[str]:
    if not config.fails:
        return []
    version = subject_for(config).version(config)
    if ".".join(version.split(".")[:2]) in config.fails.releases:
        return []
    releases = ", ".join(config.fails.releases)
    return [f"this repro is known to fail on {config.subject} {releases}, and this is {version}"]


def _check_features(config: Config, layout: Layout) -> None:
    lacks = subject_for(config).lacks(config)
    if config.has_ranks and "ranks" in lacks:
        raise InputError(f"ranks: kvrig runs this set-up of {config.subject} with one rank a worker only")
    if layout.has_state and "recurrent" in lacks:
        raise InputError(
            f"model: this set-up of {config.subject} takes no `recurrent` group; try `model: tiny-dense`"
        )


def _check_parts(config: Config) -> None:
    own_bugs = [("bugs", bug) for bug in config.bugs if ":" in bug]
    for key, path in own_bugs + [("parts", part) for part in config.parts]:
        part = load_object(key, path)
        if not isinstance(part, type) or not issubclass(replaced_part(part), _REPLACEABLE):
            names = ", ".join(kind.__name__ for kind in _REPLACEABLE)
            raise InputError(f"{key}: {path!r} is not a subclass of a part that can be replaced: {names}")
    parts_for(config)
    if config.subject != "builtin" and (config.bugs or config.parts):
        raise InputError(f"bugs, parts: these change kvrig's own engine, but the subject is {config.subject}")


def _check_tokens(items: list[WorkItem], layout: Layout) -> None:
    for index, item in enumerate(items):
        if not item.prompt:
            raise InputError(f"request {index} ({item.origin}): its prompt has no tokens")
        if not isinstance(item.prompt, LazyPrompt) and (token := max(item.prompt)) >= layout.vocab_size:
            raise InputError(
                f"request {index} ({item.origin}): token id {token} is outside the model's vocabulary, "
                f"0 to {layout.vocab_size - 1}"
            )


def _check_capacity(items: list[WorkItem], layout: Layout, config: Config, is_sample: bool) -> None:
    """Names the largest request that cannot fit, so that one change to the config admits them all."""
    sizes = [(len(item.prompt), item.max_tokens, item.pieces) for item in items]
    engine = subject_for(config).sizing(config)
    layout = replace(layout, max_context=subject_for(config).max_context(config, layout))
    causes = {size: why_it_cannot_fit(layout, engine, *size) for size in set(sizes)}
    if unfit := [index for index, size in enumerate(sizes) if causes[size]]:
        worst = max(unfit, key=lambda index: sum(sizes[index][:2]))
        others = f" It is the largest of {len(unfit)} that cannot fit." if len(unfit) > 1 else ""
        others += f" Only the first {len(items):,} requests were looked at." * is_sample
        raise InputError(f"request {worst} ({items[worst].origin}): {causes[sizes[worst]]}.{others}")
