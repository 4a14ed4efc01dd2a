"""The causes, other than an injected fault, for which a symptom is no violation. Each use is counted."""

from typing import Literal

from cluster.protocol.messages import ExcuseReason

Symptom = Literal["stray", "expiry", "failure", "abort", "recompute", "wait"]

# A load that fails makes its request compute the prompt, or fail if the engine is told not to.
_FAILS_A_LOAD: frozenset[ExcuseReason] = frozenset(
    [
        "batch-failed",
        "copy-timed-out",
        "store-lost-object",
        "hand-off-timed-out",
        "session-down",
        "library-fault",
        "peer-restarted",
    ]
)


def symptom_of(reason: ExcuseReason, recomputes_failed_loads: bool) -> Symptom:
    """The one thing that it can do to its request."""
    return "recompute" if recomputes_failed_loads and reason in _FAILS_A_LOAD else "failure"
