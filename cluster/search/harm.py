"""Runs a finished repro once more, past its violation, so that its story can go on to the harm."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.commands import Forward
from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.faults import Fault
from cluster.protocol.results import NEVER_RETURNS, RunResult, Violation
from cluster.protocol.tokens import with_output
from cluster.runtime.fatal import patience_s
from cluster.runtime.isolation.once import in_child
from cluster.runtime.observer import Observer
from cluster.runtime.sim.runtime import Simulation
from cluster.search.edits import requests_of, with_requests
from cluster.search.isolated import is_isolated
from cluster.search.steps import steps_of
from cluster.search.story import in_words, steps_to, tell
from cluster.search.trace import Trace
from cluster.search.trial import layout_at, run_to_its_end
from cluster.subjects.registry import subject_for
from cluster.workload.items import inline_items

_FORESEEING = ("race", "publish", "zeroing", "completion")  # these checks break before any harm is done
_TURNS_AFTER = 5000
_STEPS_AFTER = 8
_MOST_READERS = 3
_LATER_MS = 100


class _Run(NamedTuple):
    config: Config
    result: RunResult
    trace: Trace


def whole_story(repro: Config, violation: Violation, deadline: float | None = None) -> list[str] | None:
    """None if the run does not get as far as that violation, as when the time is up."""
    if violation.rule == NEVER_RETURNS or _is_past(deadline):
        return None
    work = partial(_story, repro, violation, deadline)
    try:
        if not is_isolated(repro):
            return work(lambda: None)
        story = in_child(lambda watcher: work(watcher.pulse), patience_s(repro, inline_items(repro)))
    except RunError:
        return None
    return None if isinstance(story, Violation) else story


def _is_past(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() > deadline


def _story(
    repro: Config, violation: Violation, deadline: float | None, pulse: Callable[[], None]
) -> list[str] | None:
    goes_on = violation.check in ("content", *_FORESEEING)
    run = _run(replace(repro, on_violation="continue" if goes_on else "stop"), deadline, pulse)
    first = next((each for each in run.result.violations if each.message == violation.message), None)
    if first is None or _is_past(deadline):
        return None
    steps, sequel = run.trace.steps_before(first), []
    if goes_on and not _harms(run) and violation.check in _FORESEEING:
        again = _run(_with_prompts_again(run, violation), deadline, pulse)
        if _harms(again):
            run, sequel = (
                again,
                [f"Later each prompt is sent again, from request {len(run.result.records)} on"],
            )
    sequel += _sequel(run, violation, len(steps)) if goes_on else ()
    return tell(repro, layout_at(violation, repro, describe(repro).layout), steps, violation, sequel)


def _run(config: Config, deadline: float | None, pulse: Callable[[], None]) -> _Run:
    trace, turns_after = Trace(config), count()
    found: list[Violation] = []

    def note(violations: Sequence[Violation]) -> None:
        trace.note(violations)
        found.extend(violations)

    def after_turn() -> None:
        pulse()
        if _is_past(deadline) or (found and next(turns_after) > _TURNS_AFTER):
            raise RunError("the run was cut")

    with subject_for(config).telling_frees():
        simulation = Simulation(config, describe(config).layout, inline_items(config), trace.hear, trace.tap)
        return _Run(config, run_to_its_end(simulation, Observer(None, note, after_turn)), trace)


def _harms(run: _Run) -> list[Violation]:
    return [each for each in run.result.violations if each.check in ("content", "crash")]


def _with_prompts_again(run: _Run, violation: Violation) -> Config:
    """What was stored or cached wrongly does harm only at a hit, and a store is asked only after a miss."""
    config, requests = run.config, requests_of(run.config)
    at_ms = max(record.end_ns or 0 for record in run.result.records) / 1e6 + _LATER_MS
    again = [
        replace(
            each,
            prompt_token_ids=tuple(with_output(each.prompt_token_ids, each.max_tokens - 1)),
            max_tokens=1,
            at_ms=at_ms + _LATER_MS * number,
        )
        for number, each in enumerate(requests, 1)
    ]
    role = config.workers.roles().get(violation.worker or "")
    evictions = [
        Fault(kind="evict", at_ms=each.at_ms - 1, worker=role if role == "prefill" else None)
        for each in again
        if violation.rule != "cached-too-soon"
    ]
    return replace(with_requests(config, [*requests, *again]), faults=(*config.faults, *evictions))


def _sequel(run: _Run, violation: Violation, told: int) -> Iterator[str]:
    harms = _harms(run)
    if not harms:
        yield "harm: none was seen, since no request went on to read wrong KV in this run's order of events"
        return
    if violation.check != "content":
        layout = layout_at(harms[0], run.config, describe(run.config).layout)
        yield from steps_to(
            run.config, layout, run.trace.steps_before(harms[0]), harms[0], told, _STEPS_AFTER
        )
        yield in_words(replace(harms[0], note=""))
    reads = {each.request: each for each in reversed(harms) if each.check == "content"}
    for read in sorted(reads.values(), key=harms.index)[:_MOST_READERS]:
        yield f"harm: {_harm_of(run, read)}"


def _harm_of(run: _Run, read: Violation) -> str:
    whose = "wrong KV" if read.kv_of is None else f"the KV of request {read.kv_of} in place of its own"
    start = f"request {read.request} has read {whose}"
    record = next((each for each in run.result.records if each.request == read.request), None)
    passes = [
        chunk.start
        for step in steps_of(run.trace.steps_before(read), read.request, read.worker)
        if isinstance(step.detail, Forward) and step.end
        for chunk in step.detail.chunks
        if chunk.request.id == read.request
    ]
    first = max(0, passes[0] + 1 - record.prompt_tokens) if record and passes else None
    if record is None or first is None or len(record.tokens) <= first:
        return f"{start}. No token of that step reaches its client in this run"
    last = len(record.tokens)
    tokens = f"tokens {first + 1} to {last} are" if last > first + 1 else f"token {last} is"
    unnoticed = ", and its client sees no error" * (record.status == "finished")
    return f"{start}. Its output {tokens} computed from that{unnoticed}"
