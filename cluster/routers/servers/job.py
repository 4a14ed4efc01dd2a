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
    tokenizer: str  # its folder
    notes_socket: str
    log: str
