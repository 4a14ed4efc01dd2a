"""Simulates a scenario, which is a config whose requests are inline, and says what came of it."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from msgspec.structs import asdict, replace

from cluster.driver.experiment import Experiment
from cluster.driver.sizing import with_pool
from cluster.findings.severity import is_milder, severity_of
from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.errors import CrashedAtStart, InputError, RunError
from cluster.protocol.layout import Layout
from cluster.protocol.results import RunResult, Violation
from cluster.protocol.subject import Listener
from cluster.protocol.tokens import with_output
from cluster.protocol.workload import Image, InlineRequest, WorkItem, Workload
from cluster.runtime.fatal import patience_s
from cluster.runtime.observer import Observer
from cluster.runtime.sim.runtime import Simulation
from cluster.search.identity import finding_id
from cluster.search.novelty import Moment, State, moments
from cluster.search.probes import Place, newly_run
from cluster.search.story import tell
from cluster.search.trace import Trace
from cluster.search.watchdog import Stuck, watchdog
from cluster.subjects.registry import contract_for, subject_for
from cluster.workload.items import inline_items

_ALLOCATIONS_PER_COLLECTION = 200_000  # by default, looking for cycles takes a sixth of a hunt


class Reuse(NamedTuple):
    """In order of weight, since a hit in the pool saves a load."""

    hit_tokens: int = 0
    in_pool: int = 0  # of those
    loads: int = 0  # from a connector: hand-offs, and hits in a store

    def __str__(self) -> str:
        return f"{self.hit_tokens:,} tokens hit, {self.in_pool:,} of them in a pool, and {self.loads:,} loads"


@dataclass
class Failure:
    id: str
    violation: Violation
    story: list[str]
    steps: int = 0  # before it
    ended: int = 0  # requests that a worker had ended by then


@dataclass
class Trial:
    """`coverage` has the run's counters, `fault.<kind>.<when>` and `requests.<status>`."""

    refusal: str | None = None  # why the subject would not run it
    crash_at_start: Failure | None = None  # if that is why; only a base that starts makes it a finding
    cut: bool = False  # the hunt's time ran out first
    violation: Violation | None = None
    finding: str | None = None  # the violation's id
    story: list[str] = field(default_factory=list)
    coverage: Counter[str] = field(default_factory=Counter)
    fired: tuple[tuple[int, int], ...] = ()  # each fault that fired, by index, and its request
    reached: dict[State, Moment] = field(default_factory=dict)  # see `novelty`
    steps: int = 0  # a measure of its cost that is the same on every machine
    turns: int = 0  # another, which also counts an engine that only polls
    digest: str | None = None
    failures: list[Failure] = field(default_factory=list)  # the first, and more if the run went on
    lines: dict[Place, float] = field(default_factory=dict)  # of the files with probes: when each first ran
    struck_calls: set[tuple[int, str]] = field(default_factory=set)  # each fault that struck one, by index
    reuse: Reuse = field(default_factory=Reuse)


def is_as_bad(trial: Trial, first: Trial) -> bool:
    """Whether it shows the same finding, and no milder a harm."""
    if trial.finding != first.finding or not (trial.violation and first.violation):
        return False
    return not is_milder(severity_of(trial.violation), severity_of(first.violation))


def run_scenario(config: Config, listener: Listener | None = None) -> RunResult:
    return Simulation(config, describe(config).layout, inline_items(config), listener).run()


def try_scenario(config: Config, deadline: float | None = None) -> Trial:
    """In this process. Raises `OutOfTime` if it is still running at `deadline`, by `time.monotonic`."""
    try:
        with watchdog(patience_s(config, inline_items(config)), deadline) as pulse:
            return try_watched(config, pulse)
    except Stuck as stuck:
        return fatal_trial(config, stuck.violation)


def try_watched(config: Config, pulse: Callable[[], None]) -> Trial:
    """Calls `pulse` after each turn."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        return _try(config, pulse)
    finally:
        gc.set_threshold(*thresholds)


def fatal_trial(config: Config, violation: Violation) -> Trial:
    """Of a scenario that never came back, and so has no steps to tell of."""
    layout = describe(config).layout
    finding = finding_id(replace(RunResult.empty("violation"), violations=[violation]), [], layout)
    story = tell(config, layout, [], violation)
    return Trial(
        violation=violation, finding=finding, story=story, failures=[Failure(finding, violation, story)]
    )


def _try(config: Config, pulse: Callable[[], None]) -> Trial:
    trace = Trace(config)
    lines: dict[Place, float] = {}
    turns = count()

    def after_turn() -> None:
        pulse()
        next(turns)
        lines.update(dict.fromkeys(newly_run(), trace.now_ns / 1e6))

    try:
        pulse()
        layout = describe(config).layout
        subject_for(config).check(config, layout)
        simulation = Simulation(config, layout, inline_items(config), trace.hear, trace.tap)
        result = run_to_its_end(simulation, Observer(None, trace.note, after_turn))
    except CrashedAtStart as error:
        after_turn()
        return Trial(refusal=str(error), crash_at_start=_crash_at_start(config, str(error)), lines=lines)
    except InputError as error:
        return Trial(refusal=str(error))
    after_turn()
    steps, coverage = trace.steps, result.counters
    coverage.update([f"fault.{fired.kind}.{fired.when}" for fired in result.faults])
    coverage.update([f"requests.{record.status}" for record in result.records if record.status])
    coverage["requests.submitted"] = len(result.records)
    trial = Trial(
        coverage=coverage, fired=tuple((f.index, f.request) for f in result.faults), steps=len(steps)
    )
    trial.lines, trial.struck_calls = lines, trace.struck_calls
    trial.turns, trial.digest = next(turns), result.digest
    in_pool = sum(record.prefix_hit + record.decode_prefix_hit for record in result.records)
    loads = sum(n for key, n in coverage.items() if key.startswith("loads."))
    trial.reuse = Reuse(in_pool + sum(record.offload_hit for record in result.records), in_pool, loads)
    if result.violations:
        trial.failures = _failures(config, layout, result, trace)
        first = trial.failures[0]
        trial.violation, trial.finding, trial.story = first.violation, first.id, first.story
    else:
        trial.reached = moments(config, steps, coverage)
    return trial


def _crash_at_start(config: Config, message: str) -> Failure:
    note = "The base starts with this config. `kvrig run` cannot know that, so it exits with status 2."
    return fatal_trial(config, Violation("crash", message, note=note)).failures[0]


def run_to_its_end(simulation: Simulation, observer: Observer) -> RunResult:
    try:
        return simulation.run(observer)
    except RunError:
        result = simulation.result("violation")
        if not result.violations or simulation.config.on_violation == "stop":
            raise
        return result  # past a violation, the engine may be in a state that the adapter cannot follow


def _failures(config: Config, layout: Layout, result: RunResult, trace: Trace) -> list[Failure]:
    """The first of each rule for each request."""
    firsts: dict[object, Violation] = {}
    for violation in result.violations:
        firsts.setdefault((violation.check, violation.rule, violation.request), violation)
    failures = []
    for violation in list(firsts.values())[: None if config.on_violation == "continue" else 1]:
        steps = trace.steps_before(violation)
        its = layout_at(violation, config, layout)
        name = finding_id(replace(result, violations=[violation]), steps, its)
        ended = sum(step.what == "ended" for step in steps)
        failures.append(Failure(name, violation, tell(config, its, steps, violation), len(steps), ended))
    return failures


def layout_at(violation: Violation, config: Config, layout: Layout) -> Layout:
    role = config.workers.roles().get(violation.worker or "")
    return subject_for(config).as_seen_by(role, config, layout)[1] if role else layout


def _simulated_prompts(items: list[WorkItem]) -> list[list[int]]:
    """A later turn holds the replies that the simulated model gives to those before it."""
    prompts = [list(item.prompt) for item in items]
    for item, prompt in zip(items, prompts, strict=True):
        if turn := item.continues:
            earlier = with_output(prompts[turn.index], min(turn.reply_tokens, items[turn.index].max_tokens))
            prompt[: len(earlier)] = earlier
    return prompts


def with_inline_requests(experiment: Experiment) -> Config:
    """The same experiment in a form that needs no file, and that can be shrunk."""
    config = replace(with_pool(experiment.config, experiment.layout), fails=None)
    if "workload" in config.search.vary:
        return replace(config, workload=Workload())
    draws = contract_for(config).draws_tokens
    requests = tuple(
        InlineRequest(
            prompt_token_ids=tuple(prompt),
            max_tokens=item.max_tokens,
            at_ms=item.at_ns / 1e6,
            stop_token_ids=item.stop_tokens,
            experts_from=item.experts_from or 0,
            wants_experts=item.experts_from is not None or not config.capture_experts,
            prompts=item.choice.prompts[1:] if item.choice else (),
            n=item.choice.n if item.choice else 1,
            images=tuple(Image(*image) for image in item.images),
            pieces=item.pieces,
            temperature=item.sampling.temperature if draws else 0,
            seed=item.sampling.drawn_with if draws else None,
            **asdict(item.tenant),
        )
        for item, prompt in zip(experiment.items, _simulated_prompts(experiment.items), strict=True)
        if not (item.choice and item.choice.number)
    )
    workload = Workload(
        requests=requests, concurrency=config.workload.concurrency, passes=config.workload.passes
    )
    return replace(config, workload=workload)
