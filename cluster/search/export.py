"""Turns a repro into a test that needs only the engine, sees that test fail, and writes a bug report."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import chain, zip_longest
from pathlib import Path
from xml.etree import ElementTree

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError, RunError
from cluster.protocol.results import AT_START, NEVER_RETURNS, Finding, Violation
from cluster.protocol.subject import ExportedTest, Exporter
from cluster.report.bug_report import BugReport
from cluster.report.folder import write_file
from cluster.search.edits import fits, requests_of
from cluster.search.enlarge import with_long_prompts
from cluster.search.harm import whole_story
from cluster.search.neighbours import other_lengths, with_one_change
from cluster.search.private import without_private_settings
from cluster.search.short_test import proven_short_test
from cluster.search.shrink import Shrinker
from cluster.search.source_lines import SourceLines
from cluster.search.trial import Trial, is_as_bad, run_scenario, try_scenario
from cluster.search.watchdog import OutOfTime
from cluster.search.wording import moment, story_speed
from cluster.subjects.registry import subject_for

_TEST_TIMEOUT_S = 900
_TRIAL_TIMEOUT_S = 20
_CONTROLS = 3
_FRAMES = 3


def export_finding(repro: Config, out: Path, say: Callable[[str], None]) -> Path:
    """Returns the test's path. Nothing is written unless the test fails as the repro does."""
    if subject_for(repro).exporter is None:
        raise InputError(f"kvrig export is for vLLM and SGLang, but the repro's subject is {repro.subject}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder; give --out a new one")
    if find_spec("pytest") is None:
        raise InputError("kvrig export runs the test that it writes, so it needs pytest installed")
    finding = _finding_of(repro)
    name = f"test_{re.sub(r'[^a-z0-9]+', '_', finding.lower())}.py"
    repro = without_private_settings(
        repro, _exporter(repro), lambda each: try_scenario(each).finding == finding
    )
    say(f"Found {finding}. Working out what it needs, at real sizes...")
    sizes, needs = _at_real_sizes(repro)
    say("Running its test...")
    config, violation, test, failure = _first_failing_test(sizes, name)
    say("It fails. Measuring how often it strikes...")
    report, passing = _measured(
        Finding(finding, 0, config, violation, [], shrunk=True, needs=needs), test, name, failure
    )
    if passing:
        say("Running the test on a scenario that should pass...")
        _check_control(passing[:_CONTROLS], violation, name)
    short = proven_short_test(sizes, passing, lambda source: _failure_of(source, name))
    out.mkdir(parents=True, exist_ok=True)
    if short:
        report.short_file = name.replace(".py", "_scheduler.py")
        write_file(out / report.short_file, short)
        say(f"The scheduler alone shows it, in a short test: {out / report.short_file}")
    write_file(out / name, test.source)
    write_file(out / "report.md", report.markdown())
    return out / name


def _at_real_sizes(repro: Config) -> tuple[list[Config], tuple[str, ...] | None]:
    """The repro in up to three sizes, the most lifelike first, and what it needs."""
    first, sizes, needs = try_scenario(repro), [repro], None

    def attempt(config: Config, _: float | None = None) -> Trial:
        trial = try_scenario(config, time.monotonic() + _TRIAL_TIMEOUT_S)
        return trial if _failed_request(trial) == _failed_request(first) else Trial(refusal=trial.refusal)

    with suppress(OutOfTime):
        needs = Shrinker(repro, first, None, lambda better, _: sizes.append(better), attempt).needs()
    longer = with_long_prompts(sizes[-1], lambda config: fits(config) and is_as_bad(attempt(config), first))
    found = [longer, sizes[-1], repro]
    return [config for number, config in enumerate(found) if config not in found[:number]], needs


def _measured(
    finding: Finding, test: ExportedTest, file: str, failure: str
) -> tuple[BugReport, list[Config]]:
    """Also gives the scenarios nearby that pass."""
    config, violation, subject = finding.repro, finding.violation, subject_for(finding.repro)
    own = try_scenario(config)
    around = [(other, try_scenario(other)) for other in other_lengths(config)]
    changed = {text: (other, try_scenario(other)) for text, other in with_one_change(config)}
    failing = [other for other, trial in around if trial.finding == finding.id]
    cures = {text: other for text, (other, trial) in changed.items() if not (trial.finding or trial.refusal)}
    passing = [other for other, trial in around if not (trial.finding or trial.refusal)]
    passing = [each for each in chain(*zip_longest(cures.values(), passing)) if each]
    source = SourceLines([config, *failing], passing)
    story = whole_story(config, violation) or own.story
    report = BugReport(
        finding=finding,
        engine=f"{subject.package} {subject.version(config)}",
        test=test,
        file=file,
        failure=failure,
        sizes=_sizes(config),
        story=story,
        strikes=(len(failing), sum(bool(trial.finding) for _, trial in around) - len(failing), len(around)),
        cures=list(cures),
        places=[f"{moment(story_speed(config, violation), at_ns)}: {text}" for at_ns, text in test.places],
        lines=source.of_failures(),
        calls=source.of_requests(violation, test.places),
        logged=[
            key.removeprefix("logged.")
            for key in own.coverage
            if key.startswith("logged.") and AT_START not in key
        ],
    )
    return report, passing


def _failed_request(trial: Trial) -> int | None:
    """An `outcome` id says little of the cause, so another request that fails is another finding."""
    return trial.violation.request if trial.violation and trial.violation.check == "outcome" else None


def _exporter(config: Config) -> Exporter:
    exporter = subject_for(config).exporter
    assert exporter
    return exporter


def _finding_of(repro: Config) -> str:
    subject = subject_for(repro)
    engine = f"{subject.package} {subject.version(repro)}"
    trial = try_scenario(repro)
    if trial.refusal:
        raise InputError(trial.refusal)
    if trial.violation and trial.violation.rule == NEVER_RETURNS:
        raise InputError("the repro's engine never returns from a call, so its test would never end")
    if (finding := trial.finding) is None:
        raise InputError(f"the repro passes on {engine}, so there is nothing to export")
    return finding


def _first_failing_test(configs: list[Config], name: str) -> tuple[Config, Violation, ExportedTest, str]:
    failures = []
    for config in configs:
        violation = run_scenario(config).violations[0]
        test = _exporter(config).export(config, violation, partial(run_scenario, config))
        failure = _failure_of(test.source, name)
        if test.fails_with in failure:
            return config, violation, test, failure
        failures.append(failure)
    outcome = f"fails in another way: {failures[0]}" if failures[0] else "passes"
    raise RunError(f"nothing was exported, since outside the simulator the test {outcome}")


def _check_control(configs: list[Config], violation: Violation, name: str) -> None:
    """A test that can only fail shows a flaw of its own stand-ins. One scenario does not settle that, since
    the simulator may have passed it by a lucky order."""
    for config in configs:
        test = _exporter(config).export(config, violation, partial(run_scenario, config))
        if not (failure := _failure_of(test.source, name)):
            return
    raise RunError(f"nothing was exported, since the test also fails where the simulator passes: {failure}")


def _failure_of(source: str, name: str) -> str:
    """What pytest says of the test, or nothing if it passes."""
    with tempfile.TemporaryDirectory() as folder:
        write_file(Path(folder, name), source)
        command = [sys.executable, "-m", "pytest", "--junitxml=result.xml", "--assert=plain", name]
        command.append("--tb=short")
        paths = os.pathsep.join(map(os.path.abspath, sys.path))  # a user's connector may be on them
        environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        try:
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=_TEST_TIMEOUT_S)
            case = ElementTree.parse(Path(folder, "result.xml")).find(".//testcase")
        except (subprocess.TimeoutExpired, OSError) as error:
            raise RunError(f"the exported test did not run to its end: {error}") from None
    problems = [each for each in (case if case is not None else ()) if each.tag in ("failure", "error")]
    return "\n".join(
        _with_frames(each.get("message", ""), each.text or "") if each.tag == "failure" else each.text or ""
        for each in problems
    )


def _with_frames(message: str, traceback: str) -> str:
    """The last calls outside the test's file tell one crash from another."""
    frames = re.findall(r"(?m)^\S*?((?:/\w+){1,3}\.py:\d+: in \S+)$", traceback)
    return "\n  ...".join([message, *frames[-_FRAMES:]])


def _sizes(config: Config) -> str:
    lengths = ", ".join(str(len(request.prompt_token_ids)) for request in requests_of(config))
    engine = config.engine
    return f"It has {engine.blocks:,} blocks of {engine.block_size} tokens, and prompts of {lengths} tokens."
