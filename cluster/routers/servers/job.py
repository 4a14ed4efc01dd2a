"""All that one server is started with."""

from msgspec import Struct

from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.protocol.layout import Layout


class Job(Struct, frozen=True, kw_only=True):
    config: Config
    layout: Layout
    role: Role
    port: int
    side_channel_port: int
    model: str  # its folder
    worker: tuple[str, ...] = ()  # the module to run, with its own arguments; empty for `vllm serve`
    env: dict[str, str]
    notes_socket: str
    log: str
