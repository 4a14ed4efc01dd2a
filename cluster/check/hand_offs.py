"""`reuse`, for hand-offs: a decode worker takes a prompt's KV from prefill, and does not compute it."""

from cluster.protocol.commands import Command, Forward, Preempted
from cluster.protocol.events import Event, Received
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Anomaly, Submit
from cluster.protocol.recent import Recent


def tokens_due(prompt_tokens: int, block_size: int) -> int:
    """A load may leave out the prompt's last token, and the rest of the block that holds it."""
    return (prompt_tokens - 1) // block_size * block_size


class HandOffCheck:
    """A load that is no longer than a private window would be replayed whole, so an engine may skip it."""

    def __init__(self, layout: Layout) -> None:
        self._block_size = layout.block_size
        windows = [
            group.window + layout.block_size for group in layout.groups if group.kind == "private_window"
        ]
        self._replayed = max(windows, default=0)
        self._awaited: Recent[int, int] = Recent()  # by attempt: the tokens that it is handed

    def event(self, event: Event) -> None:
        if isinstance(event, Received) and isinstance(submit := event.message, Submit):
            request = submit.request
            tokens = len(request.prompt) + len(request.output)
            # A retry with more output has outgrown its hand-off.
            if submit.push_from or (submit.handoff and submit.handoff.tokens >= tokens):
                self._awaited.put(request.attempt, tokens)

    def command(self, command: Command) -> list[Anomaly]:
        if isinstance(command, Preempted):
            self._awaited.pop(command.attempt, None)
        if not (self._awaited and isinstance(command, Forward)):
            return []
        found = []
        for chunk in command.chunks:
            tokens = self._awaited.pop(chunk.request.attempt, 0)
            due = tokens_due(tokens, self._block_size)
            if chunk.start < due and due > self._replayed:
                message = (
                    f"request {chunk.request.id} computes {tokens - chunk.start} of the {tokens} tokens that "
                    "its prefill worker had computed"
                )
                found.append(Anomaly("recompute", chunk.request.id, message))
        return found
