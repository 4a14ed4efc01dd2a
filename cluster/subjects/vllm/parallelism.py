"""How each role's arguments split a server into engines, and an engine into ranks."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.subjects.vllm.serve_args import args_of

DATA, PIPELINE = "data_parallel_size", "pipeline_parallel_size"
DCP, PCP = "decode_context_parallel_size", "prefill_context_parallel_size"
SIZES = (DATA, PIPELINE, DCP, PCP)
_Size = Annotated[int, msgspec.Meta(ge=1, le=64)]


class Split(NamedTuple):
    tensor: int = 1
    data: int = 1
    pipeline: int = 1
    decode_context: int = 1  # among the tensor-parallel ranks
    prefill_context: int = 1

    @property
    def ranks(self) -> int:
        """Of one engine."""
        return self.tensor * self.pipeline * self.prefill_context


class Place(NamedTuple):
    """A worker is one engine. Under data parallelism, several in a row make one `vllm serve`."""

    server: str  # the name of its first worker
    data_rank: int
    split: Split
    splits: Mapping[Role, Split]  # which its proxy knows


def split_of(config: Config, role: Role) -> Split:
    args, sizes = args_of(config, role), []
    for name in SIZES:
        try:
            sizes.append(msgspec.convert(args.get(name, 1), _Size))
        except msgspec.ValidationError as error:
            raise InputError(f"vllm.args, for {role}: `{name}`: {error}") from None
    return Split(config.ranks.of(role), *sizes)


def splits_of(config: Config) -> dict[Role, Split]:
    return {role: split_of(config, role) for role in config.rank_counts}


def most(config: Config, kind: str) -> int:
    """Of a field of `Split`, over the roles."""
    return max(int(getattr(split, kind)) for split in splits_of(config).values())


def has_experts(config: Config) -> bool:
    """Whether the tag model must say so. Only then does vLLM make one group of its data-parallel ranks."""
    spread = any(args_of(config, role).get("enable_expert_parallel") for role in config.rank_counts)
    return spread or bool(most(config, "data") > 1 and describe(config).layout.num_experts)


def place_of(config: Config, worker: str) -> Place:
    role, splits = config.workers.roles()[worker], splits_of(config)
    number = int(worker.rpartition("-")[2])
    data_rank = number % splits[role].data
    return Place(f"{role}-{number - data_rank}", data_rank, splits[role], splits)


def with_whole_servers(config: Config) -> Config:
    """Each role's workers are rounded up to a multiple of its `data_parallel_size`."""
    counts = {
        role: -(-getattr(config.workers, role) // split.data) * split.data
        for role, split in splits_of(config).items()
    }
    return replace(config, workers=replace(config.workers, **counts))
