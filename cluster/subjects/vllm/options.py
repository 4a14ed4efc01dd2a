"""The `vllm` section of a config."""

from typing import Any, Literal

from msgspec import field
from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.ids import Role
from cluster.protocol.workload import Count, Section

Scope = Literal["all", "prefill", "decode", "colocated"]


class VllmOptions(Section, frozen=True, kw_only=True):
    args: dict[Scope, str | list[Any] | dict[str, Any]] = field(default_factory=dict)  # see `serve_args`
    kv_transfer_config: dict[Role, dict[str, Any]] = field(default_factory=dict)  # vLLM's own
    harness: str | None = None  # `module:Class` of what a user's connector needs around it
    kernel_block_size: Count | None = None  # as an attention backend that takes only small blocks would ask
    mixed_precision: bool = False
    keeps_engine_id: bool = False  # across a restart, as where an operator names each engine
    connector: str | None = None  # `module:Class` of a user's, in the offload tier's place
    copies: str | None = None  # `module:function` that turns its metadata into copies
    extra_config: dict[str, Any] = field(default_factory=dict)  # for that connector, or the offload tier's
    allow_untested: bool = False


def options_of(config: Config) -> VllmOptions:
    return getattr(config, "vllm", None) or VllmOptions()


def with_options(config: Config, **changes: object) -> Config:
    return replace(config, vllm=replace(options_of(config), **changes))
