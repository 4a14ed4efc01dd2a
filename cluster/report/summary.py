"""Builds `summary.json` and the rows of `requests.jsonl` from what a run found."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, get_args

import msgspec

from cluster.driver.experiment import Experiment
from cluster.driver.replies import as_sent
from cluster.findings.severity import security_advice, severity_of
from cluster.findings.title import title_of
from cluster.findings.traits import as_run
from cluster.protocol.config import Config
from cluster.protocol.layout import GroupKind
from cluster.protocol.results import RunResult, Status, Violation
from cluster.report import metrics
from cluster.report.costs import cost_warnings, describe_costs
from cluster.report.exercised import exercised, kv_loaded, untested, warnings
from cluster.subjects.registry import subject_for

FORMAT = 1
EXCERPT_TOKENS = 120

Summary = dict[str, Any]


def summarize(experiment: Experiment, result: RunResult, wall_s: float) -> Summary:
    config, records, counters = experiment.config, result.records, result.counters
    statuses = Counter(record.status for record in records)
    fired = Counter(fault.kind for fault in result.faults)
    stopped = result.stopped or (None if result.violations else untested(kv_loaded(config, counters)))
    warming = {index for index, item in enumerate(experiment.items) if item.warm_up}
    measured = [record for record in records if record.index not in warming]
    timings = metrics.run_metrics(measured, config.slo, config.gpus, not config.workload.concurrency)
    span_ns = metrics.duration_ns(records) or math.inf
    return {
        "format": FORMAT,
        "ok": not result.violations and stopped is None,
        "complete": stopped is None,
        "stopped": stopped,
        "subject": {"name": config.subject, "version": subject_for(config).version(config)},
        "runtime": config.runtime,
        "model": config.model,
        "checks": config.checks,
        "wall_s": round(wall_s, 3),
        "violations": _violations(config, result),
        "warnings": warnings(config, result) + cost_warnings(experiment),
        "notices": [*experiment.notices, *result.notices],
        "requests": {"submitted": len(records)} | {status: statuses[status] for status in get_args(Status)},
        "warm_up_requests": len(records) - len(measured),
        "tokens": {
            "prompt": sum(record.prompt_tokens for record in measured),
            "output": sum(len(record.tokens) for record in measured),
            "prefix_hit": sum(record.prefix_hit for record in measured),
            "offload_hit": sum(record.offload_hit for record in measured),
            "decode_prefix_hit": sum(record.decode_prefix_hit for record in measured),
        },
        "passes": _passes(result),
        "faults": {fault.kind: 0 for fault in config.faults} | fired,
        "exercised": exercised(counters),
        "excused": _counted(counters, "excused."),
        "engine_log": _counted(counters, "logged."),
        "transfers": {
            key: counters[f"transfers.{key}"] for key in ("count", "bytes", "failed", "stray_completions")
        },
        "zeroing": {
            kind: {key: counters[f"zeroing.{kind}.{key}"] for key in ("zeroed", "exempt")}
            for kind in get_args(GroupKind)
            if any(group.kind == kind for group in experiment.layout.groups)
        },
        "workers": [
            msgspec.to_builtins(worker)
            | {"utilisation": round(min(1, result.busy_ns.get(worker.name, 0) / span_ns), 4)}
            for worker in result.workers
        ],
        "gpus": config.gpus,
        "costs": describe_costs(experiment),
        "transports": result.transports,
        **timings,
        "digest": result.digest,
        **({"cases": msgspec.to_builtins(result.cases)} if config.router else {}),
    }


def titled(config: Config, violation: Violation) -> dict[str, Any]:
    """A violation's entry. `config` is of the scenario that showed it."""
    return {
        **msgspec.to_builtins(violation),
        "title": title_of(config, violation),
        "severity": severity_of(violation),
        "security": security_advice(config, violation),
    }


def _violations(config: Config, result: RunResult) -> list[dict[str, Any]]:
    if config.router:  # their cases name them
        return list(map(msgspec.to_builtins, result.violations))
    fired = {fault.index for fault in result.faults}
    return [titled(as_run(config, fired), violation) for violation in result.violations]


def _counted(counters: Counter[str], prefix: str) -> dict[str, int]:
    return {
        key.removeprefix(prefix): count for key, count in counters.most_common() if key.startswith(prefix)
    }


def _passes(result: RunResult) -> list[dict[str, int | None]]:
    """`wrong` is None where the outputs were not compared with the reference."""
    requests = Counter(record.pass_number for record in result.records)
    wrong = Counter(record.pass_number for record in result.records if record.request in (result.wrong or ()))
    return [
        {"requests": requests[number], "wrong": None if result.wrong is None else wrong[number]}
        for number in sorted(requests)
    ]


def request_rows(experiment: Experiment, result: RunResult) -> Iterator[dict[str, Any]]:
    faults = defaultdict(list)
    for fault in result.faults:
        faults[fault.request].append(
            {"kind": fault.kind, "when": fault.when, "worker": fault.worker, "at_ms": metrics.ms(fault.at_ns)}
        )
    decode = experiment.tokenizer.decode
    for record in sorted(result.records, key=lambda record: record.request):
        item = experiment.items[record.index]
        real_prompt = as_sent(item, record).prompt if isinstance(item.prompt, tuple) else ()
        yield {
            "index": record.index,
            "pass": record.pass_number,
            "request": record.request,
            "status": record.status or "unfinished",
            "reason": record.reason,
            "wrong": None if result.wrong is None else record.request in result.wrong,
            "origin": item.origin,
            "warm_up": item.warm_up,
            "prompt_tokens": record.prompt_tokens,
            "prompt_tail": decode(real_prompt[-EXCERPT_TOKENS:]),
            "output_token_ids": record.tokens,
            "text": decode(record.tokens),
            "arrival_ms": metrics.ms(record.arrival_ns),
            "end_ms": None if record.end_ns is None else metrics.ms(record.end_ns),
            "ttft_ms": metrics.ttft_ms(record),
            "tpot_ms": metrics.tpot_ms(record),
            "e2e_ms": metrics.e2e_ms(record),
            "time_split_ms": metrics.time_split_ms(record),
            "prefix_hit": record.prefix_hit,
            "offload_hit": record.offload_hit,
            "decode_prefix_hit": record.decode_prefix_hit,
            "workers": record.workers,
            "faults": faults.get(record.request, []),
        }


def verdict(summary: Summary) -> str:
    """The one line that leads every report."""
    if violations := summary["violations"]:
        checks = ", ".join(dict.fromkeys(violation["check"] for violation in violations))
        if "changed_lines" in summary:
            return f"FAILED: the change is worse than its base ({checks})"
        return f"FAILED: {len(violations)} violation{'s' * (len(violations) > 1)} ({checks})"
    if summary.get("stopped"):
        return f"INCOMPLETE: {summary['stopped']}"
    if cases := [case for case in summary.get("cases", ()) if case["ok"]]:
        what = "only known findings" if any(case["known"] for case in cases) else "no violation"
        return f"PASSED: {what} in {len(cases)} cases"
    if "scenarios" in summary:
        what = "nothing is worse than on the base" if "changed_lines" in summary else "no violation"
        if findings := [each for each in summary.get("findings", ()) if not each.get("on_base")]:
            what = "only known findings"
            if any(each.get("below_severity") for each in findings):
                what = "nothing as severe as --severity"
            elif all(each.get("documented_limit") for each in findings):
                what = "only limits that the engine documents"
        return f"PASSED: {what} in {summary['scenarios'] - summary.get('refused', 0):,} scenarios"
    return "PASSED: all checks held" if summary["checks"] else "FINISHED: checks were off"


def exit_status(summary: Summary) -> int:
    if summary["violations"]:
        return 1
    if summary.get("stopped"):
        return 130 if summary["stopped"] == "interrupted" else 3
    return 0
