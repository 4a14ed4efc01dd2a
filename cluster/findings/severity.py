"""How bad a violation is, going by what the run showed."""

from typing import get_args

from cluster.protocol.config import Config
from cluster.protocol.known_failure import Severity
from cluster.protocol.results import Check, Violation
from cluster.subjects.registry import subject_for

SEVERITIES: tuple[Severity, ...] = get_args(Severity)

_BY_CHECK: dict[Check, Severity] = {
    "crash": "crash",
    "progress": "hang",
    "ranks": "hang",  # their next collective would never end
    "leak": "leak",
    "outcome": "failed-request",
    "reuse": "slow",
}
_BY_RULE: dict[str, Severity] = {"never-reported": "hang", "unexplained-wait": "slow"}


def severity_of(violation: Violation) -> Severity:
    """The checks that are not listed all guard what a request reads."""
    if violation.kv_of is not None:
        return "other-request-kv"
    return _BY_RULE.get(violation.rule) or _BY_CHECK.get(violation.check, "wrong-kv")


def is_milder(severity: Severity, than: Severity) -> bool:
    return SEVERITIES.index(severity) > SEVERITIES.index(than)


def security_advice(config: Config, violation: Violation) -> str:
    """Empty unless one request got another's KV, or could, in another project's engine."""
    contact = subject_for(config).security_contact
    if not contact or severity_of(violation) != "other-request-kv":
        return ""
    return (
        "This can show one user's data to another. If the fault is in the engine's own code, "
        f"report it in private at {contact}, and not in a public issue."
    )
