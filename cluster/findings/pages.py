"""Writes the list of findings into `docs/ENGINE-findings.md`: `python -m cluster.findings.pages docs`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from cluster.findings.severity import SEVERITIES
from cluster.findings.shipped import Shipped, shipped_findings
from cluster.protocol.known_failure import Severity

ENGINES = ("vllm", "sglang")

_LIST = re.compile(r"(?s)(<!-- Written by .*?-->\n).*(<!-- End of the list -->)")
_HEADINGS: dict[Severity, str] = {
    "other-request-kv": "One request gets another's KV",
    "wrong-kv": "Wrong KV",
    "crash": "Crashes",
    "hang": "Hangs",
    "leak": "Leaks",
    "failed-request": "Failed requests",
    "slow": "Slow requests",
}
_LIMITS, _FIXED = "Documented limits", "Fixed upstream"


def page_for(engine: str, docs: Path) -> str:
    """The text around the list stays as it is."""
    sections: dict[str, list[Shipped]] = {name: [] for name in (*_HEADINGS.values(), _LIMITS, _FIXED)}
    for severity in SEVERITIES:
        for each in shipped_findings(engine):
            if each.fails.severity == severity:
                aside = _FIXED if each.fails.fixed_in else _LIMITS if each.fails.documented_limit else None
                sections[aside or _HEADINGS[severity]].append(each)
    sections = {name: findings for name, findings in sections.items() if findings}
    parts = ["\n".join(f"- [{name}](#{_anchor(name)}): {len(found)}" for name, found in sections.items())]
    for name, findings in sections.items():
        parts += [f"## {name}", *(part for each in findings for part in _paragraphs(each))]
    text = "\n\n".join(parts)
    page = (docs / f"{engine}-findings.md").read_text("utf-8")
    return _LIST.sub(lambda found: f"{found[1]}\n{text}\n\n{found[2]}", page)


def _paragraphs(shipped: Shipped) -> Iterator[str]:
    fails = shipped.fails
    yield f"### {fails.title}"
    fixed = f", and is fixed in {fails.fixed_in}" if fails.fixed_in else ""
    facts = [
        f"**Repro:** `{shipped.name}` (`{fails.severity}`). It fails on {', '.join(fails.releases)}{fixed}.",
        f"**Needs:** {fails.needs}",
    ]
    if fails.threads:
        facts.append(f"**Upstream:** {', '.join(map(_link, fails.threads))}")
    if shipped.patch:
        facts.append(f"**Patch:** [{shipped.patch.name}](../configs/patches/{shipped.patch.name})")
    yield "\n".join(f"- {fact}" for fact in facts)
    yield fails.cause + (f" The lines are those of {fails.lines_of}." if fails.lines_of else "")


def _link(thread: str) -> str:
    *_, project, _, number = thread.split("/")
    return f"[{project}#{number}]({thread})"


def _anchor(heading: str) -> str:
    return heading.lower().replace("'", "").replace(" ", "-")


def _main(docs: Path) -> None:
    for engine in ENGINES:
        (docs / f"{engine}-findings.md").write_text(page_for(engine, docs), "utf-8")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
