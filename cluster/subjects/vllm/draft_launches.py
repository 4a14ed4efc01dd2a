"""Puts the drafter's passes on the compute lane, and reports what they misread."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from cluster.protocol.commands import Zero
from cluster.protocol.ids import DRIVER
from cluster.protocol.messages import Found
from cluster.protocol.outbox import Outbox
from cluster.protocol.results import Violation
from cluster.subjects.vllm.frontend import LiveRequest
from cluster.subjects.vllm.launches import Launches
from cluster.subjects.vllm.model.draft_pass import Misread


class DraftLaunches:
    def __init__(
        self,
        launches: Launches,
        attempts: Mapping[str, LiveRequest],
        out: Outbox,
        discards: Callable[[int, int], bool],
    ) -> None:
        self._launches, self._attempts, self._out, self._discards = launches, attempts, out, discards
        self._found: deque[tuple[int, Misread]] = deque()  # each with its operation
        self._reported: set[int] = set()  # a request that has read wrong KV reads it in every step

    def drafting_for(self) -> list[tuple[str, Sequence[int]]]:
        return self._launches.stamps_of_batch()

    def launch_draft(self, layer: int, written: dict[int, str], kernel: Callable[[], list[Misread]]) -> None:
        owners = tuple((self._attempts[name].request.id, 0) for name in written.values())
        self._out.counters["draft_passes"] += 1
        self._launches.run(
            lambda op: Zero(op, tuple(written), owners, layers=1 << layer, drafting=True),
            lambda op: self._found.extend((op, each) for each in kernel()),
        )

    def report(self) -> None:
        """In the node's own turn, since on Ray the compute lane is another thread."""
        while self._found:
            op, (name, block, position, text) = self._found.popleft()
            request = self._attempts[name].request.id
            if request not in self._reported and not self._discards(op, block):
                self._reported.add(request)
                message = f"the drafter of request {request} read {text}"
                self._out.send(
                    DRIVER,
                    Found(
                        Violation(
                            "content",
                            message,
                            request,
                            self._out.me.name,
                            "full",
                            block,
                            position,
                            rule="drafter",
                        )
                    ),
                )
