"""A request's whole state on one worker."""

from enum import IntEnum, auto

from cluster.protocol.layout import Table
from cluster.protocol.messages import Admission, Finish, Handoff, Request, Submit
from cluster.protocol.workload import Likeliest


class State(IntEnum):  # hashed in C, unlike a plain Enum
    NEW = auto()
    WAITING = auto()  # holds no blocks
    LOADING = auto()  # a load may be writing its blocks
    RUNNING = auto()
    ENDED = auto()


class Sequence:
    """`computed` tokens have their KV in memory; `scheduled` also counts those in steps still running."""

    def __init__(self, submit: Submit, now_ns: int) -> None:
        request = submit.request
        self.submit = submit
        self.request: Request = request
        self.tokens = [*request.prompt, *request.output]
        self.max_length = len(request.prompt) + request.max_tokens
        # The last sampled token is never run, and a prefill worker samples just one.
        self.last_position = len(self.tokens) if submit.prefill_only else self.max_length - 1
        self.state = State.NEW  # changed only by `Queues.move`
        self.finish: Finish | None = None
        self.error = ""
        self.arrived_ns = now_ns
        self.copied_ns = 0  # when its hand-off's copy stopped
        self.admission: Admission | None = None  # goes out with the first output
        self.reported = False
        self.silent = False  # its output goes to a peer, not to the driver
        self.logprob = 0.0  # of its newest token
        self.top: tuple[Likeliest, ...] = ()  # likewise
        self.granted: Handoff | None = None  # the lease on its blocks, once it is handed off
        self.handed_rows = submit.handoff.experts if submit.handoff else b""  # that travel with its KV
        self.output_rows = b""  # routed experts that go out with its newest tokens
        self.hit_limit = self.max_length  # the most tokens that a cache may serve it
        self.may_load = True
        self.hashes: list[int] = []
        self.generation = 0  # of the caches, when the hashes were made
        self.last_op = 0  # the latest operation on the compute lane that touches its blocks
        self.restart()

    def restart(self) -> None:
        """Forget all progress, as it holds no blocks."""
        self.tables: tuple[Table, ...] = ()
        self.computed = 0
        self.scheduled = 0
        self.capacity = 0  # positions that its tables cover
        self.settled_blocks = 0  # full blocks already offered to the prefix cache
        self.trim_at = 0  # the position at which a window next gives up a block
        self.run = 0  # set by its first chunk
        self.replay = False  # its private groups must be rebuilt before its first chunk
        self.just_loaded = False  # it has not yet finished a step on its loaded KV

    def extend_hashes(self, block_size: int) -> None:
        """Hash its full blocks of known tokens. A hash stands for every token up to its block's end, for
        its cache salt, and for the cache generation, so none made after a reset matches one from before."""
        hashes, tokens = self.hashes, self.tokens
        parent = hashes[-1] if hashes else self.generation + self.request.tenant.namespace
        for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
            parent = hash((parent, *tokens[start : start + block_size]))  # for ints, equal in every process
            hashes.append(parent)

    def accept(self, tokens: tuple[int, ...]) -> tuple[int, Finish | None]:
        """Append sampled tokens up to the one that ends it. Returns how many were kept, and that end."""
        kept = 0
        for token in tokens:
            self.tokens.append(token)
            kept += 1
            if token in self.request.stop_tokens:
                return kept, "stop"
            if len(self.tokens) == self.max_length:
                return kept, "length"
        return kept, "handoff" if self.submit.prefill_only else None
