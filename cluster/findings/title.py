"""A failure in one line: its connectors, its harm and its trigger."""

from cluster.findings.severity import severity_of
from cluster.findings.traits import FEATURES, all_hold, features_of, traits_of
from cluster.protocol.config import Config
from cluster.protocol.faults import Fault, FaultKind
from cluster.protocol.known_failure import KnownFailure
from cluster.protocol.results import HOST_TABLE, Check, Violation
from cluster.subjects.registry import subject_for

_MOST_TRIGGERS = 3
_ENGINES = {"builtin": "kvrig's engine", "vllm": "vLLM", "sglang": "SGLang"}
_HARMS: dict[Check, str] = {
    "content": "a request reads wrong KV",
    "zeroing": "a request finds stale bytes where there must be zeros",
    "race": "two operations race on a block",
    "publish": "a cache offers KV that is not ready or not valid",
    "completion": "the end of a transfer is misreported",
    "outcome": "a request ends wrongly",
    "progress": "a request waits for ever",
    "leak": "memory is not given back",
    "reuse": "KV is computed again where it could be reused",
    "output": "a request gets a wrong answer",
    "experts": "a request gets wrong routed experts",
    "crash": "the engine crashes",
    "ranks": "a worker's ranks fall out of step",
}
_HARMS_BY_RULE = {
    HOST_TABLE: "a table in host memory grows for ever",
    "livelock": "the engine works for ever and gets nowhere",
    "never-returns": "a call into the engine never returns",
    "unexplained-expiry": "blocks come back only when their lease runs out",
    "unexplained-failure": "a request fails",
    "unexplained-wait": "a request waits out a whole timeout",
    "wrong-draft-kv": "the drafter reads wrong KV",
}
_FAULTS: dict[FaultKind, str] = {
    "abort": "an abort",
    "error": "an error in a request",
    "transfer_fail": "a failed transfer",
    "duplicate": "a repeated {}",
    "delay": "a late {}",
    "drop": "a lost {}",
    "stall": "a stall of the {} lane",
    "retry": "a proxy's retry",
    "reject": "a refused request",
    "kill": "a worker's death",
    "pause": "a worker's pause",
    "clock_skew": "a jump of a clock",
    "evict": "an eviction",
    "reset": "a cache reset",
    "corrupt": "damage to a block",
    "library_error": "a library call that raises",
    "library_refusal": "a library call that fails",
    "library_delay": "a slow library call",
    "socket_delay": "a slow socket",
    "disconnect": "a broken connection",
}


def title_of(config: Config, violation: Violation) -> str:
    """The trigger is whatever stands out in the config, so a shrunk one gives the best title.
    A shipped repro has one of its own."""
    if config.fails and config.fails.title and _describes(config.fails, config, violation):
        return " ".join(config.fails.title.split())
    who = " + ".join(subject_for(config).connectors(config))
    if config.subject != "vllm" or not who:
        who = f"{_ENGINES[config.subject]}{who and f' on {who}'}"
    faults = list(dict.fromkeys(map(_in_words, config.faults)))
    features = [FEATURES[name].words for name in features_of(config)]
    with_features = f", with {_listed(features)}" if features else ""
    return (
        f"{who}: {_harm(violation)}{with_features}{f', after {_listed(faults)}' if faults else ' (no fault)'}"
    )


def _describes(fails: KnownFailure, config: Config, violation: Violation) -> bool:
    """`--set` can turn a repro into another scenario."""
    return (
        fails.finding.partition("/")[0] == violation.check
        and fails.severity in (None, severity_of(violation))
        and fails.message_has in violation.message
        and all_hold(fails.conditions, traits_of(config))
    )


def _harm(violation: Violation) -> str:
    if severity_of(violation) == "other-request-kv":
        if violation.check == "race":
            return "a race can give a request another request's KV"
        return "a request reads another request's KV"
    if violation.check == "content" and violation.block is None and violation.position is not None:
        return "a request attends to a position that has no KV"
    by_rule = (words for rule, words in _HARMS_BY_RULE.items() if violation.rule.startswith(rule))
    return next(by_rule, _HARMS[violation.check])


def _in_words(fault: Fault) -> str:
    return _FAULTS[fault.kind].format(fault.aim)


def _listed(parts: list[str]) -> str:
    if len(parts) > _MOST_TRIGGERS:
        parts = [*parts[:_MOST_TRIGGERS], "more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
