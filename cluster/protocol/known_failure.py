"""The `fails` section of a repro. Those of the shipped repros are the catalogue of findings."""

from typing import Literal

from cluster.protocol.workload import Section

Severity = Literal["other-request-kv", "wrong-kv", "crash", "hang", "leak", "failed-request", "slow"]
"""The worst comes first."""


class KnownFailure(Section, frozen=True, kw_only=True, omit_defaults=True):
    title: str = ""
    severity: Severity | None = None  # as its repro shows it on the newest of `releases`
    finding: str  # its id without connectors, or only its check where the id differs among releases
    other_ids: tuple[str, ...] = ()  # under which the same bug shows
    releases: tuple[str, ...]  # of the engine, among those that it was tried on
    fixed_in: str | None = None
    needs: str = ""  # in words
    conditions: tuple[str, ...] = ()  # that a hunt's finding must meet: a trait, `one|another`, or `!absent`
    message_has: str = ""  # a text that such a finding's message must hold
    cause: str = ""
    lines_of: str | None = None  # the release whose lines `cause` cites
    documented_limit: bool = False  # the engine's docs or its own error say that it is meant
    threads: tuple[str, ...] = ()  # the addresses of upstream issues and pull requests on this very bug
