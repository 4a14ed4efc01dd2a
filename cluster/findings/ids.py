"""An id as users see it: `check/rule`, then `@` and its repro's connectors, joined by `+`.

Shrinking only ever drops connectors, so an id covers each scenario that has at least those that it names.
"""

from cluster.protocol.config import Config
from cluster.subjects.registry import subject_for


def full_id(plain_id: str, config: Config) -> str:
    connectors = "+".join(subject_for(config).connectors(config))
    return f"{plain_id}@{connectors}" if connectors else plain_id


def covers(named: str, plain_id: str, config: Config) -> bool:
    """One that names no connector covers them all."""
    start, _, connectors = named.partition("@")
    wanted = set(filter(None, connectors.split("+")))
    return start == plain_id and wanted <= set(subject_for(config).connectors(config))
