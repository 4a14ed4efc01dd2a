"""What a run found, before it is written down."""

from collections import Counter
from collections.abc import Callable
from typing import Literal, Self

from msgspec import Struct, field

from cluster.protocol.config import Config
from cluster.protocol.cost import Work
from cluster.protocol.errors import RunError
from cluster.protocol.ids import Role
from cluster.protocol.known_failure import Severity

Check = Literal[
    "content", "zeroing", "race", "publish", "completion", "outcome",
    "progress", "leak", "reuse", "output", "experts", "crash", "ranks",
]  # fmt: skip
Status = Literal["finished", "aborted", "failed"]
Progress = Callable[[int, int], None]
"""Called with how many are done, and how many there are."""

MAX_SPANS = 20_000  # in a run, shared among its workers
NEVER_RETURNS = "never-returns"  # a rule of `progress`
AT_START = "at start, "  # leads a line of an engine's log
HOST_TABLE = "host-table"  # the start of a rule of `leak`


class Violation(Struct, frozen=True):
    check: Check
    message: str
    request: int | None = None
    worker: str | None = None
    group: str | None = None
    block: int | None = None
    position: int | None = None
    history: tuple[str, ...] = ()  # the operations that last touched the block, or a stack; oldest first
    note: str = ""  # what a subject other than the built-in one makes of it
    rule: str = ""  # which of its check's rules broke, in words that never change: findings are named by it
    tag: int | None = None  # that the slot held, if it is of another prefix
    kv_of: int | None = None  # the request whose KV reached another, or could have in a race


class CaseViolation(Violation, frozen=True, kw_only=True):
    """One in a case that a real router was put through."""

    case: str
    at_fault: Literal["router", "engine"]
    matches: str | None = None  # the shipped repro that shows it with no router

    @property
    def id(self) -> str:
        return f"{self.check}/{self.rule}"


class CaseResult(Struct):
    name: str
    ok: bool | None  # None if it could not run
    findings: list[str] = field(default_factory=list)  # their ids
    known: list[str] = field(default_factory=list)  # those among them that `router.known` names
    at_fault: list[str] = field(default_factory=list)
    not_run: str | None = None  # why
    calls: int = 0
    seconds: float = 0  # without the wait for its leases


class RequestRecord(Struct, kw_only=True):
    """One request in one pass. Times are on the driver's clock, from the start of the run."""

    request: int  # pass_number * workload length + index
    index: int
    pass_number: int
    prompt_tokens: int
    arrival_ns: int  # as planned in an open loop; when it was sent in a closed one
    status: Status | None = None  # None when the run stopped first
    reason: str = ""  # stop, length, abort, or why it failed
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    token_ns: list[int] = field(default_factory=list)  # when each token arrived
    end_ns: int | None = None
    workers: list[str] = field(default_factory=list)  # in the order they served it
    prefix_hit: int = 0  # from the pool, where the prompt was first served
    offload_hit: int = 0  # from that worker's offload tier
    decode_prefix_hit: int = 0  # from the decode worker's pool, after a hand-off
    queue_ns: int = 0  # waiting before its first step or load on the first worker
    decode_queue_ns: int = 0  # waiting on the decode worker until its load could start
    transfer_ns: int = 0  # from then until its KV was there
    handoff_first: bool = False  # those two came before its first token, which the decode worker sampled
    experts: bytearray = field(default_factory=bytearray)  # int16 rows of `Layout.expert_shape`
    replies: tuple[tuple[int, tuple[int, ...]], ...] = ()  # of earlier turns, by where its prompt holds them


class FiredFault(Struct, frozen=True):
    index: int  # in `Config.faults`
    kind: str
    when: str
    request: int
    worker: str
    at_ns: int


class RankInfo(Struct, frozen=True):
    pid: int | None = None
    device: str = "sim"


class WorkerInfo(Struct, frozen=True):
    name: str
    role: Role
    pid: int | None = None
    node: str = "sim"
    device: str = "sim"
    ranks: tuple[RankInfo, ...] = ()  # `pid` and `device` are the first one's


class Span(Struct, frozen=True, array_like=True):
    """One memory operation, for the timeline."""

    worker: str
    lane: Literal["compute", "transfer"]
    name: str  # zero, forward, load, store or push
    start_ns: int
    end_ns: int
    requests: tuple[int, ...]
    size: int  # tokens of a forward pass, blocks otherwise
    blocks_in_use: int  # of the worker's pool, when it ended
    peer: str | None = None  # the other end of a copy between workers
    work: Work | None = None  # of a forward pass


class RunResult(Struct, kw_only=True):
    """Counters, summed over workers: `transfers.{count,bytes,failed,stray_completions}`,
    `zeroing.<group kind>.{zeroed,exempt}`, `steps`, `preemptions`, `{loads,stores,hits}.<connector>`
    (the built-in engine's hits in tokens), `mark.<name>` for each rare branch,
    `excused.<reason>`, and `logged.<line>` for an engine's own warnings."""

    records: list[RequestRecord]
    violations: list[Violation]
    faults: list[FiredFault]
    counters: Counter[str]
    workers: list[WorkerInfo] = field(default_factory=list)
    busy_ns: dict[str, int] = field(default_factory=dict)  # how long each worker's compute lane worked
    spans: list[Span] = field(default_factory=list)  # bounded: a long run keeps its start
    transports: dict[str, str] = field(default_factory=dict)  # "decode-0 <- prefill-0": "shm"
    notices: list[str] = field(default_factory=list)  # for the printed summary
    warnings: list[str] = field(default_factory=list)
    stopped: str | None = None  # why it is incomplete: "interrupted", "violation", or an error
    digest: str | None = None
    wrong: set[int] | None = None  # the requests whose output is wrong; None if outputs were not compared
    findings: int | None = None  # of a hunt, the known ones included
    cases: list[CaseResult] = field(default_factory=list)  # with a `router`

    @classmethod
    def empty(cls, stopped: str | None) -> Self:
        """Of a run that left no results."""
        return cls(records=[], violations=[], faults=[], counters=Counter(), stopped=stopped)


class Finding(Struct):
    """One way in which a hunt's scenarios failed."""

    id: str  # as a trial has it; `findings.ids` adds the connectors of its repro
    number: int  # of the first scenario that failed in this way
    repro: Config
    violation: Violation
    story: list[str]
    count: int = 1  # scenarios that failed in this way
    known: bool = False  # named by `--known`
    is_mild: bool = False  # below `--severity`
    is_limit: bool = False  # one that the engine documents
    on_base: bool | None = None  # whether the base has it too, if the hunt has one
    shipped_repro: str | None = None  # the one that was its first scenario
    saved: tuple[str, Config] | None = None  # the repro on disk, by name; a large one takes seconds to write
    shrunk: bool = False  # as far as the shrinker could take it
    needs: tuple[str, ...] | None = None  # settings beyond the engine's defaults, and faults; None if unknown
    replayed: bool | None = None  # whether its repro failed in a fresh process too, if that was tried
    log: str | None = None  # what the code under test logged and printed in its repro

    @property
    def is_passed_over(self) -> bool:
        """It is counted and named, but not shrunk."""
        return self.known or self.is_mild or self.is_limit

    @property
    def is_new(self) -> bool:
        return not (self.is_passed_over or self.on_base)

    @property
    def fails_hunt(self) -> bool:
        return self.is_new and self.replayed is not False


class ChangedLines(Struct, frozen=True):
    """Each is the first line of a statement."""

    total: int
    missed: list[tuple[str, int]]  # those that no scenario ran, by file and line
    tested: bool  # one ran that is in a function, or none is in one


class Hunt(Struct, kw_only=True):
    """What a hunt found, before it is written down."""

    scenarios: int = 0  # that ended
    cut: int = 0  # scenarios that were still running when the time was up
    findings: dict[str, Finding] = field(default_factory=dict)
    expected: frozenset[str] = frozenset()  # the ids that `--known` gave
    severity: Severity = "slow"  # the mildest that fails it
    coverage: Counter[str]  # the runs' counters, `fault.<kind>.<when>` and `requests.<status>`
    good_loads: Counter[str] = field(default_factory=Counter)  # `loads.*` of the scenarios with no finding
    refusals: Counter[str]  # the scenarios that the subject would not run, by its reason
    warnings: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    stopped: str | None = None  # why it is incomplete
    # With a base:
    fixed: dict[str, Finding] = field(default_factory=dict)  # the base's, which the change no longer has
    changed_lines: ChangedLines | None = None
    ended_early: int = 0  # drawn scenarios that a crash or a hang cut short


class CutShort(RunError):
    """An error in mid-run. It carries the results so far, whose `stopped` says what it was."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(result.stopped)
        self.result = result

    def __reduce__(self) -> tuple[type[RunError], tuple[str]]:
        return RunError, (str(self),)  # another process needs only the cause
