"""A worker's own KV cache groups and block size, as vLLM will make them for a real model."""

import json
from collections import Counter
from functools import cache
from typing import Any

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.protocol.layout import Group, Layout
from cluster.standins.errors import SimulatorError
from cluster.subjects.vllm.arguments import engine_arguments, model_installers
from cluster.subjects.vllm.honoured_args import sorted_args
from cluster.subjects.vllm.model.edges import install_tag_model
from cluster.subjects.vllm.model.engine import engine_config
from cluster.subjects.vllm.parallelism import SIZES

_NOT_OF_THE_LAYERS = (
    "num_gpu_blocks_override",
    "max_num_batched_tokens",
    "max_num_seqs",
    "async_scheduling",
    "speculative_config",
    *SIZES,
)


def with_real_groups(config: Config, layout: Layout, role: Role) -> tuple[Config, Layout]:
    """vLLM may cut the layers of one kind into several groups. The pool grows to hold the same requests."""
    install_tag_model()
    arguments = engine_arguments(config, layout, sorted_args(config, role).passed)
    try:
        for install in model_installers(config, layout):
            install()
        groups, size = _planned(
            json.dumps({k: v for k, v in arguments.items() if k not in _NOT_OF_THE_LAYERS})
        )
    except SimulatorError:
        raise
    except Exception as error:  # whatever a model's class raises where it finds no GPU
        raise InputError(
            f"model: kvrig cannot give vLLM the KV cache specs of {config.model}: {type(error).__name__}: "
            f"{error}. To test it with plain layers in their place, name its `groups`"
        ) from error
    most = max(Counter(group["kind"] for group in groups).values())
    engine = replace(config.engine, block_size=size, blocks=config.engine.blocks * most)
    layout = replace(layout, groups=tuple(Group(**group) for group in groups), block_size=size)
    return replace(config, engine=engine), layout


@cache
def _planned(arguments: str) -> tuple[list[dict[str, Any]], int]:
    from cluster.subjects.vllm.model.real_layers import planned_groups

    with engine_config(json.loads(arguments)) as vllm_config:
        return planned_groups(vllm_config)
