"""Runs each new repro once more, to keep all that the code under test logs and prints."""

import logging
import os
import sys
import tempfile
from functools import partial

from cluster.protocol.config import Config
from cluster.protocol.errors import RunError
from cluster.protocol.results import Hunt, Violation
from cluster.runtime.fatal import patience_s
from cluster.runtime.isolation.child import Watcher
from cluster.runtime.isolation.once import in_child
from cluster.search.isolated import is_isolated
from cluster.search.trial import try_watched
from cluster.standins.world import current
from cluster.subjects.registry import subject_for
from cluster.workload.items import inline_items

_MOST_BYTES = 8 << 20  # from its end
_FORMAT = "%(worker)s%(levelname)s %(filename)s:%(lineno)d] %(message)s"


def record_logs(hunt: Hunt) -> None:
    """Sets the `log` of each finding that fails the hunt. kvrig's own engine has only its story."""
    try:
        for finding in hunt.findings.values():
            if finding.fails_hunt and is_isolated(finding.repro) and hunt.stopped != "interrupted":
                finding.log = _log_of(finding.repro)
    except KeyboardInterrupt:  # the findings stand
        hunt.stopped = "interrupted"
    except (RunError, OSError) as error:
        hunt.warnings.append(f"the engine's log could not be kept: {error}")


def _log_of(repro: Config) -> str:
    with tempfile.TemporaryFile() as file:
        violation = in_child(partial(_logged, repro, file.fileno()), patience_s(repro, inline_items(repro)))
        skipped = file.seek(max(0, os.fstat(file.fileno()).st_size - _MOST_BYTES))
        text = file.read().decode(errors="backslashreplace")
    start = f"kvrig: the first {skipped:,} bytes are left out\n" if skipped else ""
    end = f"{violation.check}: {violation.message}" if violation else "with its log on, the repro passed"
    return f"{start}{text}kvrig: {end}\n"


def _logged(repro: Config, file: int, watcher: Watcher) -> Violation | None:
    """Each line goes straight to the file, since the process may die."""
    for descriptor in 1, 2:
        os.dup2(file, descriptor)
    sys.stdout = sys.stderr = open(file, "w", 1, "utf-8", "backslashreplace")  # noqa: SIM115
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter(_FORMAT))
    handler.addFilter(_name_worker)
    for logger in logging.root, logging.getLogger(subject_for(repro).package):
        logger.setLevel(logging.DEBUG)
        logger.handlers, logger.filters, logger.propagate = [handler], [], False
    return try_watched(repro, watcher.pulse).violation


def _name_worker(record: logging.LogRecord) -> bool:
    """All workers share the process, and its real clock says nothing."""
    thread = current()
    record.worker = f"{thread.process.world.now_ns / 1e9:.6f} {thread.process.name} " if thread else ""
    return True
