"""What the scheduler's and the worker's halves of the capture tell each other."""

from typing import NamedTuple


class Share(NamedTuple):
    """One run's part in a step."""

    run: int
    start: int  # as planned, before the fate of drafts in flight is known
    tokens: int
    emit_from: int | None  # the scheduler's emit position; None if nobody wants the rows
    sample: bool = True
    drafts: int = 0
    behind: bytes = b""  # in a run's first step: the rows before `start`, where the store may lack them
    resets: int = 0  # since its look-up: a load that a reset overtakes keeps the keys that it pinned


class Update(NamedTuple):
    """What is new since the last update. With no shares, there is no forward pass."""

    generation: int
    shares: list[Share]
    hashes: dict[int, list[int]]  # by run: those that follow the ones already told
    finished: list[int]  # runs, in the order they ended


class Routed(NamedTuple):
    """What the model gave for a share."""

    rows: memoryview  # int16, (tokens, layers, top-k); rows past the share's tokens are padding
    rejected: int = 0


class Rows(NamedTuple):
    """The rows of consecutive positions."""

    start: int
    data: bytes
