"""The commands and events of one worker's history, spelled out for a checker."""

from cluster.protocol.commands import Chunk, Command, Forward, Send
from cluster.protocol.events import ComputeDone, Received, Sampled
from cluster.protocol.ids import DRIVER, Address, TransferId
from cluster.protocol.messages import Handoff, Output, Outputs, Release, Released
from tests.support.stations import request, text

ME, PEER = Address("me"), Address("peer")
LEASE = TransferId(ME, 50)
REQUEST = request(7, text(16), 6, stop_tokens=(0,))


def findings(check, history):
    found = [check.command(entry) if isinstance(entry, Command) else check.event(entry) for entry in history]
    return [finding for finding in found if finding]


def forward(op, start, count, tables=((0, 1, 2, 3, 4, 5),), **fields):
    return Forward(op, (Chunk(1, REQUEST, start, (1,) * count, tables, sample=True, **fields),))


def stepped(op, *tokens):
    return ComputeDone(op, (Sampled(tokens),))


def granted(*tables):
    handoff = Handoff(lease=LEASE, request=7, tokens=8, tables=tables, granted_ns=0)
    return Send(DRIVER, Outputs((Output(6, 0), Output(7, 1, finish="handoff", handoff=handoff))))


def confirmation(number, held):
    """A peer's load asks if the lease held, and is answered."""
    load = TransferId(PEER, number)
    return Received(PEER, Release(LEASE, load)), Send(PEER, Released(load, held))
