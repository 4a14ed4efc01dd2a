"""Words a summary's figures, once for both the terminal and the HTML report."""

import re
from collections import defaultdict
from typing import Any

from cluster.protocol.results import AT_START
from cluster.report.metrics import MISSES
from cluster.report.summary import Summary

LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "inter-token", "e2e_ms": "end to end"}
_LINES_SHOWN = 5
_MISSED_SHOWN = 12


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "-"
    return (
        f"{value:,.0f}"
        if abs(value) >= 10 ** (digits - 1) or isinstance(value, int)
        else f"{value:.{digits}g}"
    )


def violation_place(violation: dict[str, Any]) -> str:
    keys = ("case", "request", "worker", "group", "block", "position")
    return ", ".join(f"{key} {violation[key]}" for key in keys if violation.get(key) is not None)


def facts(summary: Summary) -> dict[str, str]:
    """By label. A line with nothing to say is left out."""
    found = {}
    if "scenarios" in summary:
        found["Scenarios"] = f"{summary['scenarios']:,} tried in {number(summary['wall_s'])} s"
        if summary.get("refused"):
            found["Scenarios"] += f"; the subject refused {summary['refused']:,} of them"
        if summary.get("cut"):
            found["Scenarios"] += f"; {summary['cut']:,} more cut when the time was up"
        found["Refusals"] = _most_common(summary.get("refusals", {}))
    if lines := summary.get("changed_lines"):
        found["Changed lines"] = _changed_lines(lines)
    if trials := summary.get("trials"):
        found["Trials"] = f"{trials['done']:,} of {trials['planned']:,}, in {number(summary['wall_s'])} s"
    found |= {name.capitalize(): " | ".join(texts) for name, texts in summary.get("inputs", {}).items()}
    if not summary["ok"]:
        found["Fewest GPUs so far"] = "; ".join(map(_answer_so_far, summary.get("fewest_gpus", ())))
    if summary.get("requests", {}).get("submitted"):
        found |= _run_facts(summary)
    found["Excused"] = ", ".join(
        f"{reason} {count:,}" for reason, count in summary.get("excused", {}).items()
    )
    log = summary.get("engine_log", {})  # what it says as it starts is the same in every run
    found["Engine's log"] = _most_common({line: log[line] for line in log if not line.startswith(AT_START)})
    if "scenarios" in summary:  # a hunt adds up counts, but no times
        found |= dict.fromkeys(("Model", "Costs", "Expected error", "Tokens", "Throughput"), "")
    return {label: text for label, text in found.items() if text}


def _changed_lines(lines: dict[str, Any]) -> str:
    missed = defaultdict(list)
    for each in lines["missed"]:
        missed[each["file"]].append(str(each["line"]))
    rows = [
        f"not run: {file}:{', '.join(numbers[:_MISSED_SHOWN])}{', ...' * (len(numbers) > _MISSED_SHOWN)}"
        for file, numbers in missed.items()
    ]
    if len(rows) > _MISSED_SHOWN:
        rows[_MISSED_SHOWN:] = [f"{len(rows) - _MISSED_SHOWN:,} more files are in summary.json"]
    return "\n".join([f"{lines['ran']:,} of {lines['total']:,} ran", *rows])


def _most_common(counts: dict[str, int]) -> str:
    lines = [f"{count:,}: {reason}" for reason, count in counts.items()]
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"{len(lines) - _LINES_SHOWN:,} more are in summary.json"]
    return "\n".join(lines)


def latency_rows(summary: Summary) -> list[list[str]]:
    """Name, mean, p50, p90 and p99."""
    measured = [key for key in LATENCIES if summary.get(key, {}).get("mean") is not None]
    return [[LATENCIES[key], *map(number, summary[key].values())] for key in measured]


def _run_facts(summary: Summary) -> dict[str, str]:
    tokens, transfers, slo = summary["tokens"], summary["transfers"], summary["slo"]
    clock = "simulated s" if summary["runtime"] == "sim" else "s"
    tiers = {"prefix_hit": "pool", "offload_hit": "offload tier", "decode_prefix_hit": "decode side"}
    over = f" over {', '.join(sorted(set(summary['transports'].values())))}" if summary["transports"] else ""
    return {
        "Model": summary["model"],
        **cost_facts(summary.get("costs")),
        "Workers": ", ".join(map(_worker, summary["workers"])),
        "GPUs": str(summary["gpus"]) if summary.get("gpus", 0) > len(summary["workers"]) else "",
        "Requests": ", ".join(f"{count:,} {status}" for status, count in summary["requests"].items()),
        "Warm-up": f"{count:,} of them, left out of the tokens, latencies and SLO"
        if (count := summary.get("warm_up_requests"))
        else "",
        "Wrong outputs": _wrong_outputs(summary.get("passes", [])),
        "Tokens": f"{tokens['prompt']:,} prompt, {tokens['output']:,} output",
        "Throughput": f"{number(summary['output_tokens_per_s'])} output tokens/s and "
        f"{number(summary['requests_per_s'])} requests/s, over {number(summary['duration_s'])} {clock}",
        "SLO": _slo(slo) if slo else "",
        "Mean time": ", ".join(
            f"{stage.replace('_', ' ')} {number(time)} ms"
            for stage, time in summary["time_split_ms"].items()
            if time
        ),
        "Cache hits": ", ".join(
            f"{tier} {tokens[key]:,} tokens ({tokens[key] / tokens['prompt']:.1%})"
            for key, tier in tiers.items()
            if tokens[key]
        ),
        "Transfers": f"{transfers['count']:,} ({number(transfers['bytes'] / 2**20)} MiB{over}), "
        f"{transfers['failed']:,} failed, {transfers['stray_completions']:,} stray completions"
        if any(transfers.values())
        else "",
        "Zeroed/exempt": ", ".join(
            f"{group} {blocks['zeroed']:,}/{blocks['exempt']:,}"
            for group, blocks in summary["zeroing"].items()
        ),
        "Faults fired": ", ".join(f"{kind} {count:,}" for kind, count in summary["faults"].items()),
    }


def _answer_so_far(answer: dict[str, Any]) -> str:
    at = "".join(f"{key} {value}: " for key, value in answer["values"].items())
    if answer["gpus"] is None:
        return f"{at}nothing that was tried meets the SLO"
    return f"{at}{answer['gpus']}, as {answer['deployment']}, where {answer['attainment']:.1%} meet the SLO"


def cost_facts(costs: dict[str, Any] | None) -> dict[str, str]:
    if not costs:
        return {}
    size = f"{costs['kv_bytes_per_token']:,} bytes of KV a token"
    if costs.get("state_bytes"):
        size += f", {number(costs['state_bytes'] / 2**20)} MiB of state a request"
    if "parameters" in costs:
        size += f", {number(costs['parameters'] / 1e9)}B parameters"
        size += f" in {number(costs['weight_bytes'] / 2**30)} GiB"
    pools = ", ".join(f"{role} {blocks:,} blocks" for role, blocks in costs.get("pool_blocks", {}).items())
    return {"Costs": f"{costs['steps']}; {size}", "Expected error": _expected_error(costs), "Pools": pools}


def _expected_error(costs: dict[str, Any]) -> str:
    if not (errors := costs.get("expected_error")):
        return ""
    tpot, ttft = errors["tpot"], errors["ttft"]
    return (
        f"TPOT {tpot['median']:.0%} and TTFT {ttft['median']:.0%} at the median; "
        f"one set-up in ten is off by over {tpot['p90']:.0%} and {ttft['p90']:.0%}"
    )


def _slo(slo: dict[str, Any]) -> str:
    missed = [f"{share:.1%} missed {MISSES[name]}" for name, share in slo.get("missed", {}).items() if share]
    shares = ", ".join([f"{slo['attainment']:.1%} met it", *missed])
    return f"{shares}; goodput {number(slo['goodput_per_gpu'])} requests/s per GPU"


def _worker(worker: dict[str, Any]) -> str:
    details = [f"{worker['device']}, pid {worker['pid']}"] if worker["pid"] else []
    if len(ranks := worker.get("ranks", ())) > 1:
        devices = f" on {', '.join(dict.fromkeys(rank['device'] for rank in ranks))}" if worker["pid"] else ""
        details = [f"{len(ranks)} ranks{devices}"]
    details += [f"{worker['utilisation']:.0%} busy"] if worker.get("utilisation") else []
    return f"{worker['name']} ({', '.join(details)})" if details else worker["name"]


def _wrong_outputs(passes: list[dict[str, Any]]) -> str:
    if len(passes) < 2 and not any(each["wrong"] for each in passes):
        return ""
    return ", ".join(
        f"{each['wrong']:,} of {each['requests']:,} in pass {number}"
        for number, each in enumerate(passes, 1)
        if each["wrong"] is not None
    )


def like_violations(violations: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Those that differ only in their numbers are one group."""
    groups = defaultdict(list)
    for violation in violations:
        groups[violation["check"], re.sub(r"\d+", "", violation["message"])].append(violation)
    return list(groups.values())


def more_like_it(alike: list[dict[str, Any]]) -> str:
    if cases := [each["case"] for each in alike if "case" in each]:
        return f"Also in {', '.join(cases)}"
    requests = dict.fromkeys(str(each["request"]) for each in alike if each.get("request") is not None)
    return f"{len(alike)} more like it" + (f", on request {', '.join(requests)}" if requests else "")
