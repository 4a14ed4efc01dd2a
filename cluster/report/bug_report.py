"""The `report.md` of an exported finding, for the maintainers of the engine."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cluster.findings.ids import full_id
from cluster.findings.severity import security_advice, severity_of
from cluster.findings.shipped import looks_like
from cluster.findings.title import title_of
from cluster.protocol.results import HOST_TABLE, Finding, Violation
from cluster.protocol.subject import ExportedTest

_WRONG_KV = (
    "Attention reads KV that is not the request's own. Nothing is raised, and the client gets tokens that "
    "were computed from it."
)
_HARM = {
    "content": _WRONG_KV,
    "zeroing": "Stale bytes lie under the attention mask. Read in another precision they can be NaN.",
    "race": "Nothing orders two operations on one block, and nothing is raised. In the unlucky order, one of "
    "them reads or leaves other bytes than it should. That harms a request if they differ and it uses them.",
    "publish": "A block is cached or stored before it is whole. Every later hit on it reads wrong KV.",
    "progress": "Requests hang for good, and keep their blocks.",
    "leak": "Blocks or jobs are never given back, so the engine loses capacity until it restarts.",
    "crash": "The engine dies, or a thread that it needs does. The requests that depend on it fail or hang.",
    "reuse": "KV is computed again where it could have been loaded. That is slow, but no output is wrong.",
    "outcome": "A request ends with an error that nothing done to it explains.",
}
_LATE_RELEASE = (
    "Blocks stay held until their lease runs out, so the pool is smaller meanwhile. No output is wrong."
)
_TABLE_GROWS = "A table in host memory keeps an entry for each such request. It never shrinks."
_LONG_WAIT = "A request waits far longer than it needs to. No output is wrong."
_SHORT_TEST = (
    "`{}` shows it with only the scheduler and the connector's scheduler half. It is a short unit test that "
    "patches nothing, and can go with a fix."
)
_NEVER_IDLE = "An engine with no request left keeps working, and holds blocks for it. No output is wrong."


@dataclass
class BugReport:
    finding: Finding  # its repro is the test's scenario
    engine: str  # its name and version
    test: ExportedTest
    file: str
    failure: str  # as pytest gave it
    sizes: str
    story: list[str]
    strikes: tuple[int, int, int]  # neighbours with this finding, with another, and in all
    cures: list[str]  # single changes with which its scenario passes
    places: list[str]  # where the engine took, freed and copied the blocks at fault
    lines: list[str]  # that only failing runs reach
    calls: list[str]  # of the code under test, for the requests concerned
    logged: list[str]  # the engine's own warnings
    short_file: str = ""  # the test of the scheduler alone, if there is one

    def markdown(self) -> str:
        violation = self.finding.violation
        sections = [
            *self._opening(),
            _block("\n".join([violation.message, *[f"    {line}" for line in violation.history]])),
            "## What it needs",
            self._needs(),
            "## Harm",
            _harm(violation),
            "## To reproduce",
            f"`{self.file}` needs {self.engine} and pytest, and no GPU or weights. {self.sizes}",
            _block(f"$ pytest {self.file}\n{self.failure}"),
            *[_SHORT_TEST.format(self.short_file)] * bool(self.short_file),
            "## What happens",
            "This is the test's scenario in kvrig's simulator. Both number the requests alike.",
            _block("\n".join(self.story)),
            "## Source lines",
            *_listed("What happens to the blocks at fault, in order:", self.places),
            *_listed("Lines that the failing runs reach and similar passing runs do not:", self.lines),
            *_listed("What the engine logs:", [_code(line) for line in self.logged]),
            *_listed(
                "The calls that handle these requests, in order, with the lines that each one runs. Short "
                "and routine calls are left out.",
                self.calls,
            ),
            "## How often it strikes",
            *self._how_often(),
            "## The test's set-up",
            _list(self.test.needs),
        ]
        return "\n\n".join(sections) + "\n"

    def _opening(self) -> Iterator[str]:
        config, violation = self.finding.repro, self.finding.violation
        yield f"# {title_of(config, violation)}"
        name = full_id(self.finding.id, config)
        yield f"Severity: **{severity_of(violation)}**. Found in {self.engine}, as `{name}`."
        if advice := security_advice(config, violation):
            yield f"**{advice}**"
        if shipped := looks_like(self.finding):
            fixed = f" It is fixed in {shipped.fails.fixed_in}." * bool(shipped.fails.fixed_in)
            threads = "".join(f" See {thread}." for thread in shipped.fails.threads)
            yield f"It looks like kvrig's finding `{shipped.name}`.{fixed}{threads}"
        else:
            yield "It is new: it matches no finding that kvrig ships."

    def _needs(self) -> str:
        if (needs := self.finding.needs) is None:
            return "This was not worked out, since it would take too many runs, or too long ones."
        if not needs:
            return (
                "Beyond its connectors, it needs no setting other than the engine's defaults, and no fault."
            )
        return (
            "Beyond its connectors and the engine's defaults, it needs these. Without any one of them it did "
            f"not show, even with more traffic and other timing.\n\n{_list(map(_code, needs))}"
        )

    def _how_often(self) -> Iterator[str]:
        failed, others, tried = self.strikes
        yield (
            "With the same set-up, faults and arrival times, and each prompt a little longer or shorter, it "
            f"strikes in **{failed} of {tried}** simulated runs."
            + f" Another {others} broke a check in another way, perhaps by the same cause." * bool(others)
            + " How often that comes about in a deployment was not measured."
        )
        yield from _listed("This very scenario passes, though another might not:", self.cures)


def _harm(violation: Violation) -> str:
    if violation.rule == "unexplained-expiry":
        return _LATE_RELEASE
    if violation.rule == "unexplained-wait":
        return _LONG_WAIT
    if violation.rule.startswith(HOST_TABLE):
        return _TABLE_GROWS
    if violation.rule == "livelock" and violation.request is None:
        return _NEVER_IDLE
    return _HARM.get(violation.check, "A request ends wrongly.")


def _listed(lead: str, items: Sequence[str]) -> list[str]:
    return [lead, _list(items)] if items else []


def _code(text: str) -> str:
    """For a line that may be a user's."""
    return f"`{' '.join(text.replace('`', '').split())}`"


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _block(text: str) -> str:
    """Its fence is longer than any in the text, which may be a user's."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
