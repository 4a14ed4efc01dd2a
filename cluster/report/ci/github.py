"""Writes test cases as GitHub Actions' annotations and step summary."""

import html
import subprocess
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from cluster.protocol.errors import whole_words
from cluster.report.ci.cases import Case
from cluster.report.facts import facts
from cluster.report.summary import Summary
from cluster.report.terminal import printable

_MOST_ANNOTATIONS = 10  # of each level, which is all that GitHub shows for a step
# GitHub drops a step summary of over 1 MiB. These keep it below that, even if each character is escaped.
_MOST_SECTIONS = 25
_LONGEST_TEXT = 3000

_IN_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


class Checkout:
    """Finds the repository's name for a file, which a summary gives whole or by the end of its path."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def place(self, file: str) -> str | None:
        if Path(file).is_absolute():
            path = Path(file).resolve()
            name = str(path.relative_to(self._root)) if path.is_relative_to(self._root) else None
            return name if name in self._files else None
        found = [name for name in self._files if f"/{name}".endswith(f"/{file}")]
        return found[0] if len(found) == 1 else None

    @cached_property
    def _files(self) -> list[str]:
        try:
            listed = subprocess.run(["git", "ls-files", "-z"], cwd=self._root, capture_output=True)
        except OSError:  # a container without git
            return []
        return listed.stdout.decode(errors="surrogateescape").split("\0")


def annotations(title: str, cases: Sequence[Case], summary: Summary, checkout: Checkout) -> Iterator[str]:
    """An error for each case that fails, and a warning for the changed lines that did not run."""
    bad = [case for case in cases if case.result in ("failure", "error")]
    for case in (bad[1:] or bad)[:_MOST_ANNOTATIONS]:  # the findings say more than their verdict
        places = [{"file": name, "line": line} for file, line in case.stack if (name := checkout.place(file))]
        text = f"{case.message}\n\n{case.details}".strip()
        yield _command("error", text, title=f"{title}: {case.name}", **(places[0] if places else {}))
    for file, first, last in _missed(summary)[:_MOST_ANNOTATIONS]:
        place = {"file": name, "line": first, "endLine": last} if (name := checkout.place(file)) else {}
        lines = f"{first}-{last}" if last > first else first
        text = f"No scenario ran {file}:{lines}, so that change is untested."
        yield _command("warning", text, title=title, **place)


def step_summary(title: str, cases: Sequence[Case], summary: Summary) -> str:
    """One block of HTML with no empty line in it, so that nothing in it is read as Markdown."""
    whole, *findings = cases
    parts = [f"<h3>{_text(title)}</h3>", f"<p><b>{_text(whole.message)}</b></p>"]
    if whole.details:
        parts.append(f"<pre>{_text(whole.details)}</pre>")
    for case in findings[:_MOST_SECTIONS]:
        parts.append(
            f"<details{' open' * (case.result == 'failure')}><summary><code>{_text(case.name)}</code> "
            f"{_text(case.message, 300)}</summary><pre>{_text(case.details)}</pre></details>"
        )
    if more := findings[_MOST_SECTIONS:]:
        parts.append(f"<p>{len(more):,} more findings are in summary.json.</p>")
    if rows := facts(summary) if summary else {}:
        cells = [
            f"<tr><td>{_text(label)}</td><td><pre>{_text(text)}</pre></td></tr>"
            for label, text in rows.items()
        ]
        parts.append(f"<table>{''.join(cells)}</table>")
    return "\n".join(["", *parts, "", ""])


def _missed(summary: Summary) -> list[tuple[str, int, int]]:
    """The changed lines that did not run, as the first and last of each stretch."""
    stretches: list[tuple[str, int, int]] = []
    missed = (summary.get("changed_lines") or {}).get("missed", ())
    for file, line in sorted((each["file"], each["line"]) for each in missed):
        goes_on = stretches and stretches[-1][::2] == (file, line - 1)
        stretches.append((file, stretches.pop()[1] if goes_on else line, line))
    return stretches


def _command(level: str, message: str, **properties: object) -> str:
    listed = ",".join(
        f"{key}={printable(value).translate(_IN_PROPERTY)}" for key, value in properties.items()
    )
    return f"::{level} {listed}::{_cut(message, _LONGEST_TEXT).translate(_IN_MESSAGE)}"


def _text(text: str, longest: int = _LONGEST_TEXT) -> str:
    return html.escape(_cut(text, longest)).replace("\n", "&#10;")


def _cut(text: str, longest: int) -> str:
    text = printable(text)
    return text if len(text) <= longest else f"{whole_words(text, longest)} (the rest is in summary.json)"
