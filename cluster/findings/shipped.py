"""The findings that kvrig ships as repros, and which of them a hunt's finding looks like."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cluster.config.file import load_config
from cluster.config.profiles import configs_folder
from cluster.findings.traits import all_hold, traits_of
from cluster.protocol.config import Config
from cluster.protocol.known_failure import KnownFailure
from cluster.protocol.results import HOST_TABLE, Finding
from cluster.subjects.registry import subject_for

_ONLY_SHIFT_TIMING = {
    f"fault:{kind}" for kind in ("stall", "pause", "evict", "library_delay", "socket_delay")
}
_NAME_THE_CODE = ("crash/", f"leak/{HOST_TABLE}")


class Shipped(NamedTuple):
    name: str
    repro: Config
    fails: KnownFailure

    @property
    def patch(self) -> Path | None:
        return _patches().get(self.name)


@cache
def _patches() -> dict[str, Path]:
    """By repro. A patch names those that it cures in its `Fixes:` line."""
    return {
        name: path
        for path in sorted((configs_folder() / "patches").glob("*.patch"))
        for names in re.findall(r"(?m)^Fixes: (.*)$", path.read_text("utf-8"))
        for name in names.split()
    }


@cache
def shipped_findings(subject: str) -> list[Shipped]:
    repros = {path.stem: load_config(path) for path in sorted((configs_folder() / subject).glob("*.yaml"))}
    return [Shipped(name, repro, repro.fails) for name, repro in repros.items() if repro.fails]


def looks_like(finding: Finding, release: str | None = None) -> Shipped | None:
    """Of those that fit, the one with the most conditions. `release` is by default the installed one."""
    config = finding.repro
    alike = [
        each
        for each in shipped_findings(config.subject)
        if finding.id in (each.fails.finding, *each.fails.other_ids)
        and each.fails.message_has in finding.violation.message
    ]
    if not alike:
        return None
    release, traits = release or subject_for(config).version(config), traits_of(config)
    fitting = [
        each
        for each in alike
        if _is_open_in(each, release)
        and all_hold(each.fails.conditions, traits)
        and not (finding.shrunk and _needs_more(finding, traits, each))
    ]

    def fit(each: Shipped) -> tuple[bool, bool, int]:
        was_run = each.name == finding.shipped_repro
        return was_run, each.fails.finding == finding.id, len(each.fails.conditions)

    return max(fitting, key=fit, default=None)


def _is_open_in(shipped: Shipped, version: str) -> bool:
    """A release that is newer than any that was tried is taken to have the bugs of the newest."""
    tried = {release for each in shipped_findings(shipped.repro.subject) for release in each.fails.releases}
    release = min(_numbers(version), max(map(_numbers, tried)))
    return release in map(_numbers, shipped.fails.releases)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def _needs_more(finding: Finding, traits: set[str], shipped: Shipped) -> bool:
    """A fault or a connector that survived shrinking, and has no part in that bug, points to another."""
    if finding.id.startswith(_NAME_THE_CODE):
        return False
    named = {trait for condition in shipped.fails.conditions for trait in condition.split("|")}
    more = traits - named - traits_of(shipped.repro) - _ONLY_SHIFT_TIMING
    if "fault" not in named and any(trait.startswith("fault:") for trait in more):
        return True
    connectors = subject_for(finding.repro).connectors(finding.repro)
    return not named.isdisjoint(connectors) and not more.isdisjoint(connectors)
