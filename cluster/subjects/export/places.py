"""Tells, in the engine's source lines, what happened to the blocks that a violation is about."""

import re
from itertools import groupby

from cluster.protocol.results import Violation
from cluster.subjects.export.recorder import BlockEvent, Recorder

_EVENTS = 8  # of each block
_CALLERS = 4
_BOOKKEEPING = re.compile(r"v1/core/\w+\.py")  # vLLM's KV cache managers, which only pass a call on


def places(recorder: Recorder, violation: Violation, block_size: int) -> list[tuple[int, str]]:
    """What is done again at once, as a copy is for each layer, is told once."""
    events = []
    for worker, block in _blocks(recorder, violation, block_size):
        told = [
            (event.at_ns, event.line, f"On {worker}, block {block} is {event.what} at {_calls(event)}")
            for event in recorder.blocks[worker, block]
        ]
        events += [next(alike) for _, alike in groupby(told, key=lambda event: event[2])][-_EVENTS:]
    return [(at_ns, text) for at_ns, _, text in sorted(events, key=lambda event: event[:2])]


def _blocks(recorder: Recorder, violation: Violation, block_size: int) -> list[tuple[str, int]]:
    """The one at fault and its source. If there is none: on each worker, the last that the request got for
    the position at fault, or for any."""
    if violation.worker and violation.block:
        block = violation.worker, violation.block
        return [*filter(None, [recorder.sources.get(block)]), block]
    entry = None if violation.position is None else violation.position // block_size
    owned = [
        (event.line, worker, block)
        for (worker, block), events in recorder.blocks.items()
        for event in events
        if event.owner and event.owner.request.id == violation.request and entry in (None, event.entry)
    ]
    return list({worker: block for _, worker, block in sorted(owned)}.items())


def _calls(event: BlockEvent) -> str:
    callers = [call for call in event.calls[1:] if not _BOOKKEEPING.search(call)]
    return ", under ".join(event.calls[:1] + callers[:_CALLERS])
