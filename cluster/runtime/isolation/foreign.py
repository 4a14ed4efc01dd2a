"""Says which runs need a process of their own."""

from cluster.driver.dispatch import Dispatcher
from cluster.driver.router import Router
from cluster.parts import own_parts
from cluster.protocol.config import Config


def runs_foreign_code(config: Config) -> bool:
    """Whether code that is not kvrig's would run in this process. A live run's workers have their own."""
    if config.runtime == "sim":
        return config.subject != "builtin" or bool(own_parts(config))
    return any(issubclass(part, Router | Dispatcher) for part in own_parts(config))
