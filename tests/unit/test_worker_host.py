"""The threads around a worker, and the order of what passes between them. No Ray is involved."""

import sys
import threading
import time
from queue import SimpleQueue

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.protocol.commands import Copy, Send, SetTimer, Zero
from cluster.protocol.events import ComputeDone, CopyDone, Drain, Event, Start, TimerFired
from cluster.protocol.ids import DRIVER, Address, Memory, TransferId
from cluster.protocol.messages import Probe
from cluster.runtime.live.host import WorkerHost
from cluster.runtime.live.mailbox import Mailbox, WallClock
from cluster.runtime.live.ordering import Inbox, Unacknowledged

ME, PEER = Address("decode-0"), Address("prefill-0")
PATIENCE_S = 30


class Issue(Event, frozen=True):
    commands: tuple


class Puppet:
    """A node that issues what it is told to, over memories whose work waits at a gate."""

    def __init__(self):
        self.heard = SimpleQueue()
        self.gates = {"compute": threading.Event(), "transfer": threading.Event()}
        self.host = WorkerHost(self, self, lambda *batch: self.heard.put(batch), self.heard.put)
        self.host.start(WallClock(time.time_ns()))

    def issue(self, *commands):
        self.host.post(Issue(commands))

    def next(self):
        return self.heard.get(timeout=PATIENCE_S)

    def handle(self, now_ns, *events):
        commands = []
        for event in events:
            if isinstance(event, Issue):
                commands += event.commands
            else:
                self.heard.put(event)
        return commands

    def compute(self, op):
        self.gates["compute"].wait()
        if not op.blocks:
            raise ValueError("nothing to zero")
        return ComputeDone(op.op)

    def copy(self, copy):
        self.gates[threading.current_thread().name].wait()
        return min(2, len(copy.source_blocks))

    def link_is_down(self, copy):
        return False

    def last_report(self):
        return "counters"

    def settle(self):
        pass


@pytest.fixture
def puppet():
    puppet = Puppet()
    yield puppet
    puppet.host.stop()


def zero(op, blocks=(0,)):
    return Zero(op, blocks, ())


def load(number, pages=1, op=None):
    blocks = tuple(range(pages))
    return Copy(
        transfer=TransferId(ME, number), request=0, source=Memory(PEER), target=Memory(ME),
        source_blocks=blocks, target_blocks=blocks, op=op,
    )  # fmt: skip


def test_a_load_overtakes_a_busy_compute_lane_but_an_ordered_copy_waits_its_turn(puppet):
    puppet.gates["transfer"].set()
    puppet.issue(zero(1), load(0, op=2), load(1))
    assert puppet.next().transfer.number == 1
    puppet.gates["compute"].set()
    first, second = puppet.next(), puppet.next()
    assert (first.op, second.op) == (1, 2)
    assert 0 < first.started_ns <= first.ended_ns <= second.started_ns


def test_the_node_answers_while_both_lanes_are_busy(puppet):
    puppet.issue(zero(1), load(0))
    puppet.issue(Send(DRIVER, Probe(1)), Send(PEER, Probe(2)), Send(DRIVER, Probe(3)), SetTimer(1, "ring"))
    heard = [puppet.next() for _ in range(3)]
    assert heard == [(DRIVER, [Probe(1), Probe(3)]), (PEER, [Probe(2)]), TimerFired("ring")]


def test_a_copy_that_falls_short_fails_and_says_how_far_it_got(puppet):
    puppet.gates["transfer"].set()
    puppet.issue(load(0, pages=5), load(1, pages=2))
    ends = [puppet.next(), puppet.next()]
    assert all(isinstance(end, CopyDone) for end in ends)
    assert [(end.ok, end.copied) for end in ends] == [(False, 2), (True, 2)]


def test_an_exception_on_a_lane_is_the_workers_death(puppet):
    puppet.gates["compute"].set()
    puppet.issue(zero(1, blocks=()))
    assert puppet.next() == (DRIVER, ["counters"])
    assert str(puppet.next()) == "nothing to zero"


def test_a_mailbox_gives_all_that_is_queued_at_once_and_then_its_due_timers():
    mailbox = Mailbox()
    mailbox.set_timer(SetTimer(3600 * 10**9, "later"))
    mailbox.set_timer(SetTimer(0, "due"))
    for item in (Start(), Drain(), ValueError("the end")):
        mailbox.post(item)
    assert mailbox.take() == [Start(), Drain(), TimerFired("due")]
    with pytest.raises(ValueError, match="the end"):
        mailbox.take()


@settings(derandomize=True, database=None)
@given(st.permutations([(sender, number) for sender in (DRIVER, PEER) for number in range(4)] * 2))
def test_batches_that_come_twice_and_in_any_order_are_posted_once_and_in_order(arrivals):
    posted = []
    inbox = Inbox(posted.append)
    for sender, number in arrivals:
        inbox.accept(sender, number, [Probe(number)])
    for sender in (DRIVER, PEER):
        assert [event.message.number for event in posted if event.sender == sender] == [0, 1, 2, 3]


def test_an_outbox_gives_again_what_its_reader_did_not_get():
    outbox = Unacknowledged()
    outbox.extend("ab")
    assert outbox.after(0, 0) == outbox.after(0, 0) == ["a", "b"]
    outbox.extend("c")
    assert outbox.after(2, 0) == ["c"]
    assert outbox.after(3, 0) == []


def test_an_exit_in_the_node_is_a_crash():
    puppet = Puppet()
    puppet.handle = lambda *_: sys.exit(0)
    puppet.issue()
    puppet.next()  # its last report
    assert isinstance(puppet.next(), SystemExit)


def test_a_node_that_stays_in_one_turn_is_seen_to_be_stuck():
    def handle(*_):
        entered.set()
        puppet.gates["compute"].wait()
        return []

    puppet, entered = Puppet(), threading.Event()
    assert [puppet.host.stuck_at(2) for _ in range(4)] == [None] * 4
    puppet.handle = handle
    puppet.issue()
    entered.wait()
    *before, stack = [puppet.host.stuck_at(2) for _ in range(3)]
    puppet.gates["compute"].set()
    assert before == [None, None] and "handle" in [frame.name for frame in stack]
