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
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.faults import Fault
from cluster.protocol.results import NEVER_RETURNS, RunResult, Violation
from cluster.protocol.tokens import with_output
from cluster.runtime.fatal import patience_s
from cluster.runtime.isolation.once import in_child
from cluster.runtime.observer import Observer
from cluster.runtime.sim.runtime import Simulation
from cluster.search.edits import fits, least_blocks, requests_of, with_engine, with_requests
from cluster.search.isolated import is_isolated
from cluster.search.steps import steps_of
from cluster.search.story import in_words, steps_to, tell
from cluster.search.trace import Trace
from cluster.search.trial import layout_at, run_to_its_end
from cluster.search.variations import with_slow_copies
from cluster.subjects.registry import subject_for
from cluster.workload.items import inline_items

_FORESEEING = ("race", "publish", "zeroing", "completion")  # these checks break before any harm is done
_TURNS_AFTER = 5000
_STEPS_AFTER = 8
_MOST_READERS = 3
_LATER_MS = 100
_SLOW_STEPS = 2  # for one block of a slow copy
_NO_HARM = (
    "harm: no request read wrong KV in the runs that were tried, but another order of events may do that"
)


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
    except (InputError, RunError):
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
    steps = run.trace.steps_before(first)
    sequel = list(_sequel(run, violation, len(steps))) if goes_on and _harms(run) else []
    if goes_on and not (sequel or run.result.stopped):
        others = (
            (words, _run(config, deadline, pulse))
            for words, config in _less_lucky(run, violation)
            if fits(config)
        )
        harmed = (
            [f"No request is harmed yet. This follows {words}:", *_sequel(other, violation, None)]
            for words, other in others
            if _harms(other) and other.result.violations[0].check == violation.check
        )
        sequel = next(harmed, [_NO_HARM])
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


def _less_lucky(run: _Run, violation: Violation) -> Iterator[tuple[str, Config]]:
    again = _with_prompts_again(run, violation)
    words = f"each prompt comes once more with its output (from request {len(requests_of(run.config))} on)"
    yield f"if {words}", again
    if violation.check in ("race", "completion"):
        step_ms = max(again.cost.prefill_ms[0], again.cost.decode_ms[0], 1)
        longer = [replace(each, max_tokens=each.max_tokens + 1) for each in requests_of(again)]
        slow = with_slow_copies(with_requests(again, longer), _SLOW_STEPS * step_ms)
        yield (
            f"if copies are slower, outputs are a token longer and {words}",
            with_engine(slow, blocks=max(slow.engine.blocks, least_blocks(slow))),
        )


def _with_prompts_again(run: _Run, violation: Violation) -> Config:
    """What was stored or cached wrongly does harm only at a hit, and a store is asked only after a miss."""
    config, requests = run.config, requests_of(run.config)
    at_ms = max(record.end_ns or 0 for record in run.result.records) / 1e6 + _LATER_MS
    again = [
        replace(
            each,
            prompt_token_ids=tuple(with_output(each.prompt_token_ids, each.max_tokens + 1)),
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
    config = replace(with_requests(config, [*requests, *again]), faults=(*config.faults, *evictions))
    return with_engine(config, blocks=max(config.engine.blocks, least_blocks(config)))


def _sequel(run: _Run, violation: Violation, told: int | None) -> Iterator[str]:
    """`told` is how many of this run's steps the story has covered, if it is of this run."""
    harms = _harms(run)
    if violation.check != "content":
        layout = layout_at(harms[0], run.config, describe(run.config).layout)
        steps = run.trace.steps_before(harms[0])
        yield from steps_to(run.config, layout, steps, harms[0], told, _STEPS_AFTER) if told else ()
        yield in_words(replace(harms[0], note=""))
    reads = {each.request: each for each in reversed(harms) if each.check == "content"}
    for read in sorted(reads.values(), key=harms.index)[:_MOST_READERS]:
        yield f"harm: {_harm_of(run, read)}"


def _harm_of(run: _Run, read: Violation) -> str:
    whose = "wrong KV" if read.kv_of is None else f"the KV of request {read.kv_of} in place of its own"
    start = f"request {read.request} has read {whose}"
    record = next((each for each in run.result.records if each.request == read.request), None)
    passes = [
        (-step.end.at_ns, chunk.start)
        for step in steps_of(run.trace.steps_before(read), read.request, read.worker)
        if isinstance(step.detail, Forward) and step.end
        for chunk in step.detail.chunks
        if chunk.request.id == read.request
    ]
    if not (record and passes):
        return start
    first, last = max(0, min(passes)[1] + 1 - record.prompt_tokens) + 1, len(record.tokens)
    if record.status is None:
        return f"{start}. Its output from token {first} on would be computed from that"
    if last < first:
        return f"{start}. No token of that step reaches its client in this run"
    tokens = f"tokens {first} to {last} are" if last > first else f"token {last} is"
    unnoticed = ", and its client sees no error" * (record.status == "finished")
    return f"{start}. Its output {tokens} computed from that{unnoticed}"
