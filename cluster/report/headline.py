"""What a report opens with: the answer and the SLO, and whether they are good news."""

from typing import Any, Literal, NamedTuple

from cluster.report.comparison import setting
from cluster.report.facts import number
from cluster.report.summary import Summary, exit_status, verdict
from cluster.report.trade_off import mean

_ROUNDING = 1e-9


class Headline(NamedTuple):
    lines: list[str]  # the first is the title
    tone: Literal["good", "bad", "warning"]


def headline(summary: Summary) -> Headline:
    """The verdict leads if there is no answer to give, or if a run held both its checks and its SLO."""
    status, slo = exit_status(summary), summary.get("slo") or {}
    if status or "scenarios" in summary or not (slo or summary.get("fewest_gpus")):
        return Headline([verdict(summary)], "bad" if status == 1 else "warning" if status else "good")
    if "fewest_gpus" in summary:
        met, lines = _fewest_gpus(summary["fewest_gpus"])
        target = slo.get("attainment")
    elif "points" in summary:
        if not any("slo_attainment" in point["metrics"] for point in summary["points"]):
            return Headline([verdict(summary)], "good")
        met, lines = _points(summary["points"])
        target = slo.get("attainment")
    else:
        target = slo.get("target")
        met = slo["attainment"] >= (target or 1) - _ROUNDING
        lines = [f"SLO {'MET' if met else 'MISSED'}: {_share(slo['attainment'])} of the requests met it"]
    lines.append(_slo(slo, target))
    leads = met and summary["checks"] and "points" not in summary
    return Headline(
        [verdict(summary), *lines] if leads else [*lines, verdict(summary)], "good" if met else "warning"
    )


def _share(share: float) -> str:
    """Rounded down, so that a miss never reads as its target."""
    return f"{int(share * 1000 + _ROUNDING) / 10:.1f}%"


def _slo(slo: dict[str, Any], attainment: float | None) -> str:
    """A sweep's summary leaves out the targets that it varies."""
    limits = [
        f"{name} within {slo[key]:,g} ms" if key in slo else f"{name} as swept"
        for key, name in (("ttft_ms", "TTFT"), ("tpot_ms", "TPOT"))
        if slo.get(key, True)
    ]
    share = f"{attainment * 100:g}% of the requests" if attainment else "every request"
    return f"SLO: {' and '.join(limits)}, for {share if 'attainment' in slo else 'the share that is swept'}"


def _points(points: list[dict[str, Any]]) -> tuple[bool, list[str]]:
    def at(point: dict[str, Any]) -> str:
        return f", at {setting(point['values'])}" if point["values"] else ""

    if searched := [point for point in points if "max_rate_per_gpu" in point["metrics"]]:
        if unbounded := [point for point in searched if point["metrics"]["max_rate_per_gpu"]["mean"] is None]:
            return True, [f"SLO MET at every rate that was tried{at(unbounded[0])}"]
        best = max(searched, key=lambda point: mean(point, "max_rate_per_gpu"))
        if rate := mean(best, "max_rate_per_gpu"):
            return True, [f"HIGHEST RATE within the SLO: {number(rate)} requests/s per GPU{at(best)}"]
        return False, ["SLO MISSED at every rate that was tried"]
    shares = [mean(point, "slo_attainment") for point in points if "slo_attainment" in point["metrics"]]
    if held := sum(share >= 1 - _ROUNDING for share in shares):
        return True, [f"SLO MET at {held:,} of {len(shares):,} points"]
    return False, [f"SLO MISSED at every point: at best {_share(max(shares))} of the requests met it"]


def _fewest_gpus(answers: list[dict[str, Any]]) -> tuple[bool, list[str]]:
    lines = []
    for answer in answers:
        at = f" at {setting(answer['values'])}" if answer["values"] else ""
        if answer["gpus"] is None:
            lines.append(f"SLO MISSED{at} by all that was tried; loosen it, or raise fewest_gpus.max_gpus")
        else:
            lines += [f"FEWEST GPUS{at}: {answer['gpus']}{_range(answer)}", *_details(answer)]
    return all(answer["gpus"] for answer in answers), lines


def _range(answer: dict[str, Any]) -> str:
    if not answer.get("gpus_range"):
        return ""
    low, high = answer["gpus_range"]
    error = f"steps that are {answer['step_error']:.0%}"
    if high is None:
        return f", but nothing that was tried is enough for {error} slower than predicted"
    if low == high:
        return f", even for {error} quicker or slower than predicted"
    return f", or from {low} to {high} for {error} quicker or slower than predicted"


def _details(answer: dict[str, Any]) -> list[str]:
    windows = [
        f"{_share(each['attainment'])} in the {each['duration_s']:,g} s with {each['why']}, "
        f"from {each['start_s']:,.0f} s"
        for each in answer.get("windows", ())
    ]
    shares = "; ".join(windows) or _share(answer["attainment"])
    unknown = "gpus_range" in answer and not answer["gpus_range"]
    return [
        f"With {answer['deployment']}, the share that meets the SLO is {shares}",
        *["The error of these costs is not known; set fewest_gpus.step_error to get a range"] * unknown,
    ]
