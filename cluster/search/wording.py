"""Says what a scenario's faults and delays are, with their lengths on the engine's own clock."""

from collections.abc import Iterator

from cluster.protocol.config import Config
from cluster.protocol.cost import Delay
from cluster.protocol.faults import Fault, FaultKind
from cluster.protocol.results import Violation
from cluster.search.edits import page_copy_ms, requests_of
from cluster.subjects.registry import subject_for

SLOW_S = 1  # on the engine's clock: a step, a copy or a message that takes so long is worth a mention
_LASTING: tuple[FaultKind, ...] = ("delay", "stall", "pause", "clock_skew", "library_delay", "socket_delay")
_AT_ONCE = ("content", "zeroing", "race", "publish", "crash")  # these checks wait for no timeout
_SOON_LEASES = 0.5

_FAULTS: dict[FaultKind, str] = {
    "abort": "a client that hangs up",
    "error": "a request that the API server ends with an error",
    "transfer_fail": "a KV transfer that fails",
    "duplicate": "a {aim} message that arrives twice",
    "delay": "a {aim} message that is late by {length}",
    "drop": "a {aim} message that is lost",
    "stall": "a stall of {lane} for {length}",
    "retry": "a proxy's retry",
    "reject": "a worker that refuses a request",
    "kill": "a worker that dies and restarts",
    "pause": "a worker that freezes for {length}",
    "clock_skew": "a clock that is off by {length}",
    "evict": "eviction from the prefix cache",
    "reset": "a reset of the prefix cache",
    "corrupt": "KV that is damaged in memory",
    "library_error": "a {call} that raises",
    "library_refusal": "a {call} that is refused",
    "library_delay": "a {call} that blocks for {length}",
    "socket_delay": "a socket's message that is late by {length}",
    "disconnect": "a connection that drops, and loses a message",
}
_POINTS = {
    "queued": "as a request arrives",
    "prefill": "during prefill",
    "handoff": "at the hand-off",
    "loading": "during a KV load",
    "loaded": "just after a KV load",
    "decode": "during decoding",
    "preempted": "just after a preemption",
    "recomputing": "during a recompute",
}


def clock_speed(config: Config) -> float:
    defaults = subject_for(config).defaults
    return defaults.clock_speed(config) if defaults else 1


def duration(config: Config, ms: float) -> str:
    ms = abs(ms) * clock_speed(config)
    return f"{round(ms / 1000, 1):,g} s" if ms >= 1000 else f"{round(ms, 1):g} ms"


def story_speed(config: Config, violation: Violation) -> float:
    """A story is told on the engine's clock, unless nothing in it waits long enough for that to matter."""
    last_ms = max([0, *[each.at_ms for each in requests_of(config)]])
    is_quick = violation.check in _AT_ONCE and last_ms < _SOON_LEASES * 1000 * config.transfer.lease_s
    return 1 if is_quick and not (config.faults or any(delays_in_words(config))) else clock_speed(config)


def moment(speed: float, at_ns: int) -> str:
    return f"{at_ns / 1e6:.1f} ms" if speed == 1 else f"{at_ns * speed / 1e9:.2f} s"


def timeouts_ms(config: Config) -> dict[float, str]:
    """The engine's, in the time of the config's keys. The longest comes first."""
    defaults = subject_for(config).defaults
    timeouts = sorted(defaults.timeouts(config).items(), reverse=True) if defaults else []
    return {1000 * seconds / clock_speed(config): words for seconds, words in timeouts}


def takes_time(fault: Fault) -> bool:
    """Whether its `ms` matters. Any fault in mid-load holds the rest of that load up."""
    return fault.kind in _LASTING or fault.point == "loading"


def _holds_up(config: Config, fault: Fault) -> bool:
    is_slow = fault.ms * clock_speed(config) >= 1000 * SLOW_S
    return is_slow and takes_time(fault) and fault.kind not in _LASTING


def fault_length(config: Config, fault: Fault) -> str:
    """For a story, which has the rest of the fault."""
    parts = [f"lasts {_length(config, fault.ms)}"] * (fault.kind in _LASTING)
    parts += [f"holds the load up for {_length(config, fault.ms)}"] * _holds_up(config, fault)
    parts += [f"strikes again for {_length(config, fault.for_ms)}"] * bool(fault.for_ms)
    return " and ".join(parts)


def fault_in_words(config: Config, fault: Fault) -> str:
    what = _FAULTS[fault.kind].format(
        aim=fault.aim,
        length=_length(config, fault.ms),
        lane="the GPU's kernels" if fault.aim == "compute" else "KV copies",
        call="library call" if fault.aim == "any" else f"library's {fault.aim} call",
    )
    parts = [
        what,
        f"on {fault.worker}" if fault.worker else "",
        "" if fault.rank is None else f"on rank {fault.rank} alone",
        _POINTS.get(fault.point, ""),
        f"which it holds up for {_length(config, fault.ms)}" * (_holds_up(config, fault)),
        f"and again for {_length(config, fault.for_ms)}" if fault.for_ms else "",
    ]
    return ", ".join(filter(None, parts))


def delays_in_words(config: Config) -> Iterator[str]:
    """Whatever the config's costs make slow."""
    cost = config.cost
    yield from (_delay_in_words(config, delay) for delay in cost.delays)
    lengths = {
        "prefill steps that take": cost.prefill_ms[0],
        "decode steps that take": cost.decode_ms[0],
        "messages that take": cost.latency_ms + cost.turn_ms,
        "copies in which one block takes": page_copy_ms(config),
    }
    for what, ms in lengths.items():
        if ms * clock_speed(config) >= 1000 * SLOW_S:
            yield f"{what} {duration(config, ms)}"


def _delay_in_words(config: Config, delay: Delay) -> str:
    ends = {"from": delay.sender, "to": delay.receiver}
    route = [f"{way} {'the proxy' if end == 'driver' else end}" for way, end in ends.items() if end]
    what = " ".join(filter(None, [delay.message and delay.message.replace("_", " "), "messages", *route]))
    return f"{what} that are late by {_length(config, delay.ms)}"


def _length(config: Config, ms: float) -> str:
    outlasted = next((words for limit, words in timeouts_ms(config).items() if abs(ms) > limit), None)
    return f"{duration(config, ms)}{f' (longer than {outlasted})' * bool(outlasted)}"
