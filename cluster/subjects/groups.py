"""A config's KV cache groups, which come from its model unless it names them."""

from cluster.model.describe import describe
from cluster.protocol.config import BUILTIN_MODELS, Config
from cluster.protocol.layout import Group, GroupKind


def groups_of(config: Config) -> tuple[Group, ...]:
    if config.groups is not None:
        return config.groups
    return BUILTIN_MODELS.get(config.model) or describe(config).layout.groups


def has_kind(config: Config, kind: GroupKind) -> bool:
    return any(group.kind == kind for group in groups_of(config))
