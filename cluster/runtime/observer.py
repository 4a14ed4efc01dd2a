"""What a run tells of itself while it is under way."""

from collections.abc import Callable, Sequence

from cluster.protocol.results import Progress, Violation

_MOST_TOLD = 100  # each telling saves them all


class Observer:
    """A run calls `pulse` between its calls of the code under test, and `rest` before a wait of its own."""

    def __init__(
        self,
        on_progress: Progress | None = None,
        on_violations: Callable[[Sequence[Violation]], None] | None = None,
        pulse: Callable[[], None] = lambda: None,
        rest: Callable[[], None] = lambda: None,
    ) -> None:
        self.pulse, self.rest = pulse, rest
        self._on_progress, self._on_violations = on_progress, on_violations
        self._told = 0

    def progress(self, done: int, total: int) -> None:
        if self._on_progress:
            self._on_progress(done, total)

    def violations(self, so_far: Sequence[Violation]) -> None:
        if self._on_violations and self._told < min(len(so_far), _MOST_TOLD):
            self._told = len(so_far)
            self._on_violations(list(so_far))
