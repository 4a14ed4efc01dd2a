"""`publish`, from what a subject says that it has cached, stored, announced and served. `caches` judges a
subject whose caches can be watched. What a block holds is left to `content`."""

from dataclasses import dataclass

from cluster.protocol.commands import Admitted, Chunk, Command, Forward, Published, Served
from cluster.protocol.events import ComputeDone, Event, Received, Sampled
from cluster.protocol.layout import Layout
from cluster.protocol.messages import Reset
from cluster.protocol.recent import Recent
from cluster.protocol.results import Violation

_VERBS = {"pool": "cached", "host": "stored", "experts": "announced"}


@dataclass(slots=True)
class TokenCount:
    """The checker's own count of a request's tokens, from the steps that it saw begin and end."""

    resets: int
    computed: int
    in_flight: int = 0
    ended: bool = False

    def advance(self, chunk: Chunk, sampled: Sampled) -> None:
        """Drafts count only up to the token that ends the request."""
        if self.ended:  # a step planned past the end stays scheduled, and never counts as computed
            return
        self.in_flight -= len(chunk.tokens)
        self.computed += len(chunk.tokens) - chunk.drafts
        request = chunk.request
        if request.pieces and self.computed < len(request.prompt):  # what it sampled is dropped
            return
        for number, token in enumerate(sampled.tokens, 1):
            if token in request.stop_tokens or self.computed + 1 >= len(request.prompt) + request.max_tokens:
                self.ended = True
                return
            if number < len(sampled.tokens):
                self.computed += 1


class PublishCheck:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._progress: Recent[int, TokenCount] = Recent()  # by attempt
        self._steps: dict[int, list[tuple[TokenCount, Chunk]]] = {}
        self._resets = 0
        # By tier and block: the resets before the request that cached it began.
        self._born: dict[str, dict[int, int]] = {where: {} for where in _VERBS}

    def event(self, event: Event) -> None:
        if isinstance(event, ComputeDone):
            for (progress, chunk), sampled in zip(self._steps.pop(event.op, ()), event.results, strict=True):
                progress.advance(chunk, sampled)
        elif isinstance(event, Received) and isinstance(event.message, Reset):
            self._resets += 1

    def command(self, command: Command) -> Violation | None:
        match command:
            case Forward(op, chunks):
                self._steps[op] = [(self._schedule(chunk), chunk) for chunk in chunks]
            case Admitted(attempt, tokens):
                self._progress.put(attempt, TokenCount(self._resets, tokens))
            case Published():
                return self._published(command)
            case Served(where, request, blocks) if self._resets:
                for block in blocks:
                    if self._born[where].get(block, self._resets) < self._resets:
                        message = f"request {request.id} is served {where} block {block}, from before a reset"
                        return Violation(
                            "publish",
                            message,
                            request.id,
                            block=block if where == "pool" else None,
                            rule="hit-after-reset",
                        )
        return None

    def _schedule(self, chunk: Chunk) -> TokenCount:
        attempt = chunk.request.attempt
        progress = self._progress.get(attempt) or TokenCount(self._resets, chunk.start)
        self._progress.put(attempt, progress)
        progress.in_flight += len(chunk.tokens)
        return progress

    def _published(self, published: Published) -> Violation | None:
        where, request = published.where, published.request
        progress = self._progress.get(request.attempt) or TokenCount(self._resets, 0)
        self._born[where][published.block] = progress.resets
        if self._progress.may_have_dropped(request.attempt):
            return None
        # A store reads off the compute lane, so for it scheduled is not enough.
        allowed = progress.computed + (0 if where == "host" else progress.in_flight)
        if published.end <= allowed:
            return None
        kind = self._layout.groups[published.group].kind
        message = (
            f"the {kind} block of request {request.id} that ends at token {published.end} is "
            f"{_VERBS[where]}, but only {allowed} tokens are computed"
            f"{'' if where == 'host' else ' or scheduled'}"
        )
        block = published.block if where == "pool" else None
        return Violation(
            "publish",
            message,
            request.id,
            group=kind,
            block=block,
            position=allowed,
            rule=f"{_VERBS[where]}-too-soon",
        )
