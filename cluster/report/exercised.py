"""What a run or a hunt really tested. It must not pass in silence because nothing happened."""

from collections import Counter

from cluster.protocol.config import Config
from cluster.protocol.results import Hunt, RunResult
from cluster.subjects.registry import SUBJECTS, subject_for


def exercised(counters: Counter[str]) -> dict[str, int]:
    moved = {key: counters[key] for key in sorted(counters) if key.startswith(("loads.", "stores.", "hits."))}
    return moved | {"preemptions": counters["preemptions"]}


def kv_loaded(config: Config, counters: Counter[str]) -> dict[str, bool]:
    """For each connector that the user named. What it only stores, no check ever reads."""
    return {name: bool(counters[f"loads.{name}"]) for name in subject_for(config).named_connectors(config)}


def untested(loaded: dict[str, bool]) -> str | None:
    """Why finding no violation is no pass."""
    if idle := [name for name, did in loaded.items() if not did]:
        return f"{' and '.join(idle)} loaded no KV that was then checked"
    return None


def untested_by_hunt(config: Config, hunt: Hunt) -> str | None:
    known = sum(finding.count for finding in hunt.findings.values() if finding.is_passed_over)
    if lines := hunt.changed_lines:
        if not lines.tested:
            return f"none of the change's lines ran in {hunt.scenarios:,} scenarios"
        known = hunt.ended_early  # the others went on past their findings
    refused = hunt.refusals.total()
    if 2 * (known + refused) <= hunt.scenarios:
        return untested(kv_loaded(config, hunt.good_loads))
    causes = [f"{known:,} ended in a known finding"] if known else []
    if refused:
        causes.append(f"{refused:,} were refused, most often so: {hunt.refusals.most_common(1)[0][0]}")
    return f"most of the {hunt.scenarios:,} scenarios tested nothing new: {', and '.join(causes)}"


def warnings(config: Config, result: RunResult) -> list[str]:
    found, counters = list(result.warnings), result.counters
    found += [
        f"the engine or a connector {name.removeprefix('unrepeatable.')}, which the simulator does not "
        "control, so this run may not repeat exactly"
        for name in sorted(counters)
        if name.startswith("unrepeatable.")
    ]
    found += [
        f"the `{name}` section was not used, since the subject is {config.subject}"
        for name, other in SUBJECTS.items()
        if other.options and name != config.subject and getattr(config, name) != other.options()
    ]
    if result.stopped:
        return found
    if not result.violations and not result.findings:
        if any(fault.kind == "corrupt" for fault in result.faults):
            found.append("`corrupt` fired, and no check saw it: was its worker killed before that step ran?")
        found += [f"bugs: {bug} is on, but never fired with this model and set-up" for bug in config.bugs]
        found += [
            f"{name} stored KV and never loaded any, so what it stored was never checked"
            for name in sorted(key.removeprefix("stores.") for key in counters if key.startswith("stores."))
            if counters[f"stores.{name}"] and not counters[f"loads.{name}"]
            if name != "PushWriter"  # its stores are its reader's loads
        ]
    if result.findings is not None:  # a hunt draws its own faults
        return found
    fired = {fault.index for fault in result.faults}
    unfired = [(index, fault) for index, fault in enumerate(config.faults) if index not in fired]
    return found + [f"faults.{index}, {fault}, never fired" for index, fault in unfired]
