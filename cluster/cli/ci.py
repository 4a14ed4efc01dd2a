"""Tells CI how `run` or `hunt` ended: in the `--junit` file, and on GitHub Actions."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from cluster.protocol.errors import InputError, RunError, cause_in_words
from cluster.report.ci import github
from cluster.report.ci.cases import Case, cases_of, stopped_by
from cluster.report.ci.junit import junit_xml
from cluster.report.folder import STILL_RUNNING
from cluster.report.summary import Summary, exit_status
from cluster.report.terminal import say


class CiReports:
    """Entered around the command's work, so that whatever ends it without a summary is reported too."""

    def __init__(self, title: str, junit: Path | None, out: Path | None) -> None:
        self._title, self._junit, self._out = title, junit, out
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        """A command that is killed must not leave an earlier one's pass. Its own folder must start empty."""
        if self._junit and not (self._out and self._junit.resolve().is_relative_to(self._out.resolve())):
            try:
                self._write_junit(stopped_by(STILL_RUNNING))
            except OSError as error:
                raise InputError(f"--junit: cannot write {self._junit}: {error.strerror}") from None
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            cause = cause_in_words(error) if isinstance(error, Exception) else "interrupted"
            self._report(stopped_by(cause), {}, passed=False)

    def write(self, summary: Summary) -> None:
        self._report(cases_of(summary), summary, passed=not exit_status(summary))

    def _report(self, cases: Sequence[Case], summary: Summary, passed: bool) -> None:
        """A report that cannot be written spoils a pass, and changes no other status."""
        for write in self._write_junit, lambda cases: self._tell_github(cases, summary):
            try:
                write(cases)
            except OSError as error:
                if passed:
                    raise RunError(f"cannot write the report for CI: {error}") from None
                say(f"warning: cannot write the report for CI: {error}", "yellow", stderr=True)

    def _write_junit(self, cases: Sequence[Case]) -> None:
        if self._junit:
            self._junit.parent.mkdir(parents=True, exist_ok=True)
            self._junit.write_bytes(junit_xml(self._title, cases, time.monotonic() - self._started))

    def _tell_github(self, cases: Sequence[Case], summary: Summary) -> None:
        if os.environ.get("GITHUB_ACTIONS") != "true":
            return
        checkout = github.Checkout(Path(os.environ.get("GITHUB_WORKSPACE", ".")))
        for line in github.annotations(self._title, cases, summary, checkout):
            say(line)
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            with open(path, "a", encoding="utf-8") as file:
                file.write(github.step_summary(self._title, cases, summary))
