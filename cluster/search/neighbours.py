"""Measures a finding by the scenarios around it: how many fail, what it needs, and which lines it takes."""

import ast
import linecache
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.search.edits import least_blocks, requests_of, with_engine, with_fault, with_requests
from cluster.search.trial import run_scenario
from cluster.subjects.export.tracing import lines_run

_TRACED = 6  # runs of each outcome, since tracing is slow
_MOST_FUNCTIONS = 8

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def other_lengths(config: Config) -> Iterator[Config]:
    """Two blocks' worth of lengths for each prompt, each once, in an order of its own."""
    size, rng = config.engine.block_size, Random(0)
    columns = []
    for request in requests_of(config):
        prompt = request.prompt_token_ids
        least = max(1, len(prompt) - size)
        padded = prompt + prompt[-1:] * 2 * size
        lengths = rng.sample(range(least, least + 2 * size), 2 * size)
        columns.append([replace(request, prompt_token_ids=padded[:n], experts_from=0) for n in lengths])
    for requests in zip(*columns, strict=True):
        changed = with_requests(config, requests)
        yield with_engine(changed, blocks=max(config.engine.blocks, least_blocks(changed)))


def without_each_condition(config: Config) -> Iterator[tuple[str, Config]]:
    for index, fault in enumerate(config.faults):
        whose = "" if fault.request is None else f" of request {fault.request}"
        yield f"The injected fault `{fault}`{whose}", with_fault(config, index)
    yield "A KV pool that runs short", with_engine(config, blocks=8 * config.engine.blocks)
    if config.engine.steps_in_flight > 1:
        yield "Scheduling that overlaps the running step", with_engine(config, steps_in_flight=1)
    if config.transfer.on_failure == "recompute" and any(f.kind == "transfer_fail" for f in config.faults):
        failing = replace(config, transfer=replace(config.transfer, on_failure="fail"))
        yield "Recomputing after a failed load, instead of failing the request", failing
    if config.thread_order:
        yield "A particular order of the engine's threads", replace(config, thread_order=0)
    if config.engine.draft_tokens:
        yield "Speculative decoding", with_engine(config, draft_tokens=0)
    if any(request.stop_token_ids for request in requests_of(config)):
        endless = [replace(request, stop_token_ids=()) for request in requests_of(config)]
        yield "A request that ends on a stop token", with_requests(config, endless)
    if len(requests_of(config)) > 1 and config.workload.concurrency != 1:
        yield "Requests that overlap", replace(config, workload=replace(config.workload, concurrency=1))


def lines_of_failures(package: str, failing: list[Config], passing: list[Config]) -> list[str]:
    """The engine's lines that every failing run reaches, and no passing one."""
    if not passing:
        return []
    home = Path(import_module(package).__file__ or "").parent
    lines = set.intersection(*[_lines_run(config, home) for config in failing[:_TRACED]])
    for config in passing[:_TRACED]:
        lines -= _lines_run(config, home)
    functions: dict[tuple[str, str], list[int]] = {}
    for file, number in sorted(lines):
        function = _functions_of(file).get(number)
        if function and not linecache.getline(file, number).lstrip().startswith(
            "except"
        ):  # a failed run is unwound
            functions.setdefault((file, function), []).append(number)
    return [
        f"`{Path(file).relative_to(home.parent)}:{numbers[0]}` in `{function}`: "
        f"`{linecache.getline(file, numbers[0]).strip().replace('`', '')}`"
        for (file, function), numbers in sorted(functions.items(), key=lambda f: -len(f[1]))[:_MOST_FUNCTIONS]
    ]


def _lines_run(config: Config, home: Path) -> set[tuple[str, int]]:
    return {
        (file, n) for file, lines in lines_run(partial(run_scenario, config), home).items() for n in lines
    }


@cache
def _functions_of(file: str) -> dict[int, str]:
    """By line, the innermost one."""
    found = [each for each in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(each, _FUNCTIONS)]
    return {n: each.name for each in found for n in range(each.body[0].lineno, (each.end_lineno or 0) + 1)}
