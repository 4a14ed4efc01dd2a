"""What an engine tells the suite, and what it is told. Each is one line of JSON on a Unix socket."""

from msgspec import Struct, json


class Line(Struct, frozen=True, tag=True):
    def encoded(self) -> bytes:
        return json.encode(self) + b"\n"


class Arrived(Line, frozen=True):
    request: str
    prompt: tuple[int, ...]  # empty if the API server only has a hand-off to give back
    prefill_only: bool
    lease: str | None  # that its hand-off names


class Started(Line, frozen=True):
    """The request's first forward pass."""

    request: str
    position: int


class Misread(Line, frozen=True):
    """The first pass in which the request read a wrong slot. `position` and `block` are that slot's."""

    request: str
    wrong_slots: int
    slots: int
    position: int
    block: int
    tag: int  # that the slot holds


class Read(Line, frozen=True):
    """The engine is about to read the request's KV from the prefill worker."""

    request: str
    at_ns: int  # on the machine's monotonic clock


class Ended(Line, frozen=True):
    request: str
    tokens: int
    leased: bool  # its blocks are now held, under a lease that has the request's name


class Released(Line, frozen=True):
    lease: str
    at_ns: int


class Holdings(Line, frozen=True):
    blocks: int
    requests: int


class Room(Line, frozen=True):
    """Admit only so many more requests, as an engine does whose pool is nearly full."""

    requests: int | None


class Expire(Line, frozen=True):
    lease: str


class Report(Line, frozen=True):
    """Asks for `Holdings`, which so come after every earlier note and order."""


Note = Arrived | Started | Misread | Read | Ended | Released | Holdings
Order = Room | Expire | Report
