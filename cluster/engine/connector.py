"""A connector decides what to load and what to send. Transports, which move the bytes, know none of this."""

from typing import NamedTuple, Protocol

from cluster.engine.kv.cache import KvCache
from cluster.engine.loads import Lifecycle, Load, Loads
from cluster.engine.sequence import Sequence
from cluster.parts import Stackable
from cluster.protocol.commands import Chunk
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, Event
from cluster.protocol.layout import Layout
from cluster.protocol.outbox import Outbox

Batch = list[tuple[Sequence, Chunk]]


class NodeView(Protocol):
    """What a connector sees of its `Node`."""

    config: Config
    layout: Layout
    out: Outbox
    kv: KvCache
    loads: Loads

    @property
    def scheduler(self) -> Lifecycle: ...
    def add(self, seq: Sequence, refuse: bool) -> None: ...


class Offer(NamedTuple):
    """The connector can bring a request's KV up to this many tokens."""

    tokens: int
    synchronous: bool = False  # its copy runs on the compute lane, and cannot fail


class Connector(Stackable):
    """Every method has a default, so a connector overrides only what it needs."""

    def __init__(self, node: NodeView) -> None:
        self.node = node
        self.out = node.out
        self.kv = node.kv

    def arrived(self, seq: Sequence) -> None:
        """The request has joined the queue."""

    def offer(self, seq: Sequence, hit: int) -> Offer | None:
        """What it could load beyond the local hit. It is asked again each time the request is considered."""
        return None

    def loaded_groups(self, seq: Sequence) -> frozenset[int]:
        """The groups that its load writes. Both zeroing and replay follow this."""
        return self.kv.cacheable

    def admitted(self, seq: Sequence, load: Load | None) -> None:
        """The request has blocks. Start the load or, given none, give up whatever was kept for one."""

    def computed(self, seq: Sequence) -> None:
        """Another block of its KV is complete."""

    def left(self, seq: Sequence) -> None:
        """It ended (`seq.finish` says how) or is going back to the queue. Pin any block still needed."""

    def on_event(self, event: Event) -> bool:
        """Return whether the event was this connector's. A completion that is nobody's is a stray."""
        return False

    def tick(self) -> None:
        """Time has passed. Call `out.want_tick()` for as long as something is awaited."""

    def holdings(self) -> dict[str, int]:
        """What it has not given back. At rest, anything here is a leak."""
        return {}


class Observer:
    """Mixed into a connector that also follows every look-up, step and token, as the routed experts do."""

    def look_up(self, seq: Sequence) -> None:
        """The caches are about to be asked for a hit. Lower `seq.hit_limit` to shorten it."""

    def started(self, seq: Sequence, tokens: int) -> None:
        """It was admitted, and a hit or a load gives it this many tokens."""

    def step_issued(self, op: int, batch: Batch) -> None:
        """The step's `Forward` is out."""

    def step_done(self, batch: Batch, done: ComputeDone) -> None:
        """An operation on the compute lane has ended. Its results are not yet applied."""

    def accepted(self, seq: Sequence, count: int) -> None:
        """This many sampled tokens were appended, and are about to be reported."""

    def turn_ended(self) -> None:
        """The node has handled its events and planned."""
