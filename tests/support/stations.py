"""Real nodes on tag-only memory, driven event by event, with every checker of a single worker watching."""

from collections import deque

from cluster.config.file import with_values
from cluster.engine.node import Node
from cluster.parts import Parts
from cluster.protocol.commands import Copy, Forward, Send, SetTimer, Zero
from cluster.protocol.config import Config
from cluster.protocol.events import ComputeDone, CopyDone, Received, TimerFired
from cluster.protocol.ids import DRIVER, Address, Memory
from cluster.protocol.layout import NO_BLOCK, Group, Layout
from cluster.protocol.messages import Found, Outputs, Request, Submit
from cluster.protocol.outbox import TICK
from cluster.protocol.subject import Contract
from cluster.protocol.tokens import next_token
from cluster.runtime.sim.device import TagDevice, poisoned
from cluster.subjects.builtin import watch_caches
from cluster.worker.executor import Executor
from cluster.worker.monitor import Monitor
from decode import ROLE as DECODE
from prefill import ROLE as PREFILL

FULL, WINDOW = Group("full"), Group("window", 10)
PRIVATE, RING = Group("private_window", 14), Group("ring", 6)
HYBRID = (FULL, WINDOW, PRIVATE, RING)
PAGE_BYTES = 100
LEASE_TICKS = 12  # of 0.2 s each, so a heartbeat is due every second tick


def small_config(**settings):
    """Blocks of 4 tokens. `engine__blocks=8` sets `engine.blocks`."""
    values = {"runtime": "sim", "engine.block_size": 4, "engine.blocks": 64, "transfer.lease_s": 2.4}
    return with_values(Config(), values | {key.replace("__", "."): value for key, value in settings.items()})


def layout_of(groups, block_size=4, **fields):
    return Layout(
        groups=groups, block_size=block_size, page_bytes=PAGE_BYTES, vocab_size=256, max_context=512, **fields
    )


def text(length, first=10):
    """Texts with different `first` share no prefix."""
    return tuple(range(first, first + length))


def reference(prompt, count):
    """What the simulator's model gives with no cache at all."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens[-1], len(tokens)))
    return tokens[len(prompt) :]


def request(number, prompt, max_tokens=4, **fields):
    return Request(**{"id": number, "attempt": number, "prompt": prompt, "max_tokens": max_tokens} | fields)


def blocks_of(seq):
    return [block for table in seq.tables for block in table if block != NO_BLOCK]


class Station:
    """Nothing happens until the test says so: no step ends, no copy moves and no message arrives."""

    def __init__(self, role="decode", groups=(FULL,), parts=(), **settings):
        config = small_config(**settings)
        layout = layout_of(groups, config.engine.block_size)
        self.me = Address(f"{role}-0")
        self.node = Node(config, layout, self.me, PREFILL if role == "prefill" else DECODE, Parts(parts))
        watch_caches(self.node)
        self.device = TagDevice(layout)
        self.memories = {Memory(self.me): self.device.pages, Memory(self.me, "host"): poisoned(layout)}
        self.now_ns = 0
        self.commands = []  # a test may clear it
        self.lane = deque()  # compute operations that have not ended
        self.copies = deque()  # those on the transfer lane that have not moved
        self._mail = []
        self._timers = []
        self._monitor = Monitor(self.node, config, layout, self.me, Contract())
        self._executor = Executor(layout, self.device, checks=True)

    def give(self, *events):
        for command in self._monitor.handle(self.now_ns, events):
            self.commands.append(command)
            match command:
                case Zero() | Forward() | Copy(op=int()):
                    self.lane.append(command)
                case Copy():
                    self.copies.append(command)
                case SetTimer(delay_ns):
                    self._timers.append(delay_ns)
                case Send(_, message):
                    assert not isinstance(message, Found), message.violation.message
                    self._mail.append(command)

    def tell(self, message, sender=DRIVER):
        self.give(Received(sender, message))

    def submit(self, request, **fields):
        self.tell(Submit(request=request, **fields))
        return self.node.scheduler.live.get(request.attempt)

    def step(self):
        """End the operations on the compute lane, up to the next forward pass and including it."""
        while self.lane:
            op = self.lane.popleft()
            if isinstance(op, Forward):
                done = self._executor.forward(op)
                assert not done.violations, done.violations[0].message
                self.give(done)
                return
            if isinstance(op, Zero):
                self.device.zero(op.blocks)
            else:
                self._move(op, len(op.source_blocks))
            self.give(ComputeDone(op.op))

    def copy(self, pages=None):
        """Move the oldest copy, or fail it after `pages`. Returns its completion, which is not delivered."""
        copy = self.copies.popleft()
        count = len(copy.source_blocks) if pages is None else pages
        self._move(copy, count)
        return CopyDone(copy.transfer, pages is None, count)

    def run(self):
        """Until both lanes are empty."""
        for _ in range(1000):
            if self.copies:
                self.give(self.copy())
            elif self.lane:
                self.step()
            else:
                return
        raise AssertionError("it never comes to rest")

    def serve(self, request):
        self.submit(request)
        self.run()

    def tick(self, count=1):
        """Time passes, but the node hears of it only if it set a timer."""
        for _ in range(count):
            if self._timers:
                self.now_ns += self._timers.pop()
                self.give(TimerFired(TICK))

    def deliver_to(self, peer):
        mail, self._mail = self._mail, [send for send in self._mail if send.to != peer.me]
        for send in mail:
            if send.to == peer.me:
                peer.tell(send.message, self.me)

    def issued(self, kind):
        return [command for command in self.commands if isinstance(command, kind)]

    def sent(self, kind):
        return [send.message for send in self.issued(Send) if isinstance(send.message, kind)]

    def zeroed(self):
        return sorted(block for zero in self.issued(Zero) for block in zero.blocks)

    def chunks(self, attempt):
        steps = self.issued(Forward)
        return [chunk for step in steps for chunk in step.chunks if chunk.request.attempt == attempt]

    def outputs(self, attempt):
        return [output for sent in self.sent(Outputs) for output in sent.outputs if output.attempt == attempt]

    def tokens(self, attempt):
        return [token for output in self.outputs(attempt) for token in output.tokens]

    def finishes(self, attempt):
        return [output.finish for output in self.outputs(attempt) if output.finish]

    def marks(self):
        """The rare branches that it has taken."""
        return {name.removeprefix("mark.") for name in self.node.counters if name.startswith("mark.")}

    def holdings(self):
        return {name: count for name, count in self.node.holdings().items() if count}

    def _move(self, copy, pages):
        for source, target in zip(copy.source_blocks[:pages], copy.target_blocks, strict=False):
            self.memories[copy.target][target] = self.memories[copy.source][source]


class Pair:
    """A prefill and a decode worker that can reach each other's memory."""

    def __init__(self, groups=(FULL,), parts=(), **settings):
        self.prefill = Station("prefill", groups, **settings)
        self.decode = Station("decode", groups, parts, **settings)
        self.decode.memories = self.prefill.memories = self.prefill.memories | self.decode.memories

    def lease(self, number, prompt, max_tokens=4):
        """Prefill a prompt. Returns the request as the decode worker gets it, and its hand-off."""
        self.prefill.submit(request(number, prompt, max_tokens), prefill_only=True)
        self.prefill.run()
        output = tuple(self.prefill.tokens(number))
        return request(number, prompt, max_tokens, output=output), self.prefill.outputs(number)[-1].handoff

    def pull(self, number, prompt, max_tokens=4):
        attempt, handoff = self.lease(number, prompt, max_tokens)
        return self.decode.submit(attempt, handoff=handoff)

    def push(self, number, prompt, max_tokens=4, **fields):
        seq = self.decode.submit(request(number, prompt, max_tokens, **fields), push_from=self.prefill.me)
        self.decode.deliver_to(self.prefill)
        return seq

    def talk(self):
        """One round trip from the decode worker."""
        self.decode.deliver_to(self.prefill)
        self.prefill.deliver_to(self.decode)

    def run(self):
        for _ in range(4):  # more round trips than any test's hand-offs take
            self.prefill.run()
            self.decode.run()
            self.talk()

    def tokens(self, number):
        return self.prefill.tokens(number) + self.decode.tokens(number)

    def holdings(self):
        return {side.me.name: side.holdings() for side in (self.prefill, self.decode) if side.holdings()}
