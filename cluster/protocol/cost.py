"""The `cost` section of a config: how long things take in the simulator."""

from typing import Annotated

from msgspec import Meta

from cluster.protocol.workload import Section

Coefficient = Annotated[float, Meta(ge=0)]


class Cost(Section, frozen=True, kw_only=True):
    profile: str | None = None
    prefill_ms: tuple[Coefficient, Coefficient, Coefficient] = (18, 0.1, 0)
    decode_ms: tuple[Coefficient, Coefficient, Coefficient] = (20, 0.0006, 0.04)
    link_gbps: Annotated[float, Meta(gt=0)] = 200
    latency_ms: Coefficient = 0.1
