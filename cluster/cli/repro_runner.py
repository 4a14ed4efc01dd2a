"""Runs repros for the pytest plug-in, so that an engine is imported once for many.

Each line of input is a path, as JSON. Its answer is why the repro fails, or "" if it passes, or null if it
needs a new process.
"""

import json
import os
import shlex
import signal
import sys
import tempfile
from contextlib import suppress

from cluster import api
from cluster.config.file import load_config
from cluster.protocol.errors import cause_in_words
from cluster.report.ci.cases import cases_of


def _failure(repro: str, engines: list[tuple[str, str]]) -> str | None:
    try:
        config = load_config(repro)
        if config.subject != "builtin":
            engines.append((config.subject, config.runtime))
            if engines[-1] != engines[0]:
                return None
        with tempfile.TemporaryDirectory(prefix="kvrig-") as folder:
            outcome = api.run(repro, out=folder)
    except Exception as error:
        return f"kvrig could not run it: {cause_in_words(error)}"
    if outcome.ok:
        return ""
    case = cases_of(outcome.summary)[0]
    return f"{case.message}\n\n{case.details}\n\nTo see more: kvrig run {shlex.quote(repro)}"


def _main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The code under test gets neither end of the conversation.
    with open(os.dup(0)) as requests, open(os.dup(1), "w") as answers, suppress(KeyboardInterrupt):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        engines: list[tuple[str, str]] = []
        for line in requests:
            failure = _failure(json.loads(line), engines)
            sys.stdout.flush()
            print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    _main()
