"""Writes a finding in SGLang as one pytest file."""

import json
from collections.abc import Iterator
from pathlib import Path

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.results import HOST_TABLE, Violation
from cluster.protocol.subject import ExportedTest, Replay
from cluster.subjects.export.places import places
from cluster.subjects.export.pytest_file import fails_with, last_assertions, source_of
from cluster.subjects.export.recorder import variable
from cluster.subjects.export.script import shortened
from cluster.subjects.export.table_check import assert_no_request_in
from cluster.subjects.groups import groups_of
from cluster.subjects.sglang import arguments, installed
from cluster.subjects.sglang.export.recorder import SglangRecorder
from cluster.subjects.sglang.export.scripted_engine import Engine
from cluster.subjects.sglang.incoming import AFTER_HOLD, FREED_PAGE
from cluster.subjects.sglang.model.placeholders import install_placeholders

_CHECKS = ("content", "output", "race", "outcome", "progress", "leak", "crash")


def export(config: Config, violation: Violation, replay: Replay) -> ExportedTest:
    if violation.check not in _CHECKS or any(fault.kind == "corrupt" for fault in config.faults):
        raise InputError(f"this {violation.check} violation has no test outside kvrig; share the repro")
    recorder = SglangRecorder()
    model = Path(arguments.FIXED["model_path"], "config.json")
    recorder.constants["MODEL"] = json.loads(model.read_text(encoding="utf-8"))
    recorder.record(replay)
    source = source_of(
        recorder,
        violation,
        list(_lines(recorder, violation)),
        engine=f"SGLang {installed.version()}",
        variables=installed.OFFLINE,
        first_import="sglang.srt.managers.scheduler",
        called=[Engine, *[assert_no_request_in] * violation.rule.startswith(HOST_TABLE)],
        first_calls=[install_placeholders],
    )
    found = places(recorder, violation, config.engine.block_size)
    return ExportedTest(source, list(_needs(config)), found, fails_with(violation))


def _lines(recorder: SglangRecorder, violation: Violation) -> Iterator[str]:
    lines, request = recorder.lines, violation.request or 0
    if violation.check == "outcome":  # the router's hang-up only follows from the failure
        room, worker = recorder.rooms[request]
        lines = [line for line in lines if not line.endswith(f".abort({room})")]
    yield from shortened(lines, violation)
    if violation.rule in (FREED_PAGE, AFTER_HOLD):
        prefill = variable(recorder.peers[request, violation.worker or ""])
        yield f"{prefill}.assert_writes_are_held_by({recorder.alive[violation.worker or '']})"
    yield "run_to_end()"
    if violation.check == "outcome":
        yield f"{variable(worker)}.assert_served({room})"
    if violation.rule.startswith(HOST_TABLE):
        table = violation.rule.removeprefix(f"{HOST_TABLE}-")
        yield f"assert_no_request_in({recorder.alive[violation.worker or '']}.tables(), {table!r})"
    yield from last_assertions(violation)


def _needs(config: Config) -> Iterator[str]:
    window = max(group.window for group in groups_of(config))
    attention = "MLA" if describe(config).layout.latent else "full attention"
    yield f"A model with {attention}{f' and a sliding window of {window}' if window else ''}"
    for role in config.rank_counts:
        given = arguments.sizes(config, role) | arguments.choices(config, role)
        sizes = [f"{name}={given[name]}" for name in arguments.sizes(config, role)]
        options = [each.partition(".")[2] for each in arguments.needs(config, role)]
        sizes += [f"tp_size={config.ranks.of(role)}"] * config.has_ranks
        options += [f"{name}={value}" for name, value in arguments.drafter(config).items()]
        yield f"Sizes of a {role} server: {_listed(sizes)}"
        yield f"Its options other than the defaults: {_listed(options) or 'none'}"


def _listed(settings: list[str]) -> str:
    return ", ".join(f"`{ascii(each)[1:-1].replace('`', '')}`" for each in settings)
