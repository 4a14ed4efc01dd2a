"""Names for workers, memories and transfers."""

from typing import Literal, NamedTuple

Role = Literal["prefill", "decode", "colocated"]


class Address(NamedTuple):
    """One life of a worker. A restart raises the incarnation, so nothing old can reach the new one."""

    name: str
    incarnation: int = 0

    def __str__(self) -> str:
        return f"{self.name}#{self.incarnation}" if self.incarnation else self.name


DRIVER = Address("driver")


class Memory(NamedTuple):
    """An array of pages: a worker's KV pool, or host memory: its offload tier, or a connector's buffer."""

    owner: Address
    tier: Literal["pool", "host"] = "pool"
    rank: int = 0  # set only in one rank's part of a copy

    def __str__(self) -> str:
        return str(self.owner) if self.tier == "pool" else f"{self.owner}'s host memory"


class TransferId(NamedTuple):
    """Names a load, a store or a lease. Never reused: a request id cannot tell a duplicate from a retry."""

    issuer: Address
    number: int

    def __str__(self) -> str:
        return f"{self.issuer}/{self.number}"
