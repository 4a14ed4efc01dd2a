"""The experiment file, as typed data. `docs/config.md` describes each key."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from cluster.protocol.cost import Cost, Parallelism
from cluster.protocol.faults import CALL_KINDS, KINDS, Fault, FaultKind
from cluster.protocol.ids import Role
from cluster.protocol.known_failure import KnownFailure
from cluster.protocol.layout import Group
from cluster.protocol.proxy import Proxy
from cluster.protocol.router import RealRouter
from cluster.protocol.workload import Count, Section, Workload

WorkerCount = Annotated[int, Meta(ge=0, le=1024)]
RankCount = Annotated[int, Meta(ge=1, le=64)]
Positive = Annotated[float, Meta(gt=0)]

MAX_BLOCKS = 1 << 22
FROM_GPU = 0
"""`engine.blocks` where it is left unset under `cost.gpu`: each role's pool takes what its GPUs hold."""

BUILTIN_MODELS = {
    "tiny-dense": (Group("full"),),
    "tiny-hybrid": (Group("full"), Group("window", 48), Group("private_window", 24), Group("ring", 6)),
    "tiny-mamba": (Group("full"), Group("recurrent")),
    "tiny-moe": (Group("full"), Group("window", 48)),
    "tiny-mla": (Group("full"),),
    "tiny-sparse-mla": (Group("full"),),
    "tiny-linear": (Group("full"), Group("recurrent")),
}
"""With the groups that each has unless `groups` says otherwise."""

ENGINES_OWN_MODELS = ("tiny-mla", "tiny-sparse-mla", "tiny-linear")
"""Another engine builds these with its own classes, and kvrig's engine cannot."""


class Workers(Section, frozen=True, kw_only=True, omit_defaults=True):
    """Either `colocated`, or both of the others."""

    prefill: WorkerCount = 0
    decode: WorkerCount = 0
    colocated: WorkerCount = 0

    def roles(self) -> dict[str, Role]:
        """Each worker's role, by its name."""
        counts: dict[Role, int] = {
            "prefill": self.prefill,
            "decode": self.decode,
            "colocated": self.colocated,
        }
        return {f"{role}-{index}": role for role, count in counts.items() for index in range(count)}


class Ranks(Section, frozen=True, kw_only=True, omit_defaults=True):
    """The tensor-parallel ranks of each worker of a role. Each has a device of its own."""

    prefill: RankCount = 1
    decode: RankCount = 1
    colocated: RankCount = 1

    def of(self, role: Role) -> int:
        count: int = getattr(self, role)
        return count


class Engine(Section, frozen=True, kw_only=True):
    block_size: Annotated[int, Meta(ge=1, le=4096)] = 16
    blocks: Annotated[int, Meta(ge=1, le=MAX_BLOCKS)] = 2048
    max_batched_tokens: Count = 512
    max_seqs: Count = 64
    steps_in_flight: Annotated[int, Meta(ge=1, le=2)] = 2
    prefix_cache: bool = True
    draft_tokens: Annotated[int, Meta(ge=0, le=16)] = 0
    draft_acceptance: Annotated[float, Meta(ge=0, le=1)] | None = None  # unset: the drafts are n-grams
    max_chunk_tokens: Count | None = None  # of one prompt in one step
    max_context: Annotated[int, Meta(ge=2)] | None = None  # in tokens, if less than the model's


class Transfer(Section, frozen=True, kw_only=True):
    mode: Literal["pull", "push"] = "pull"
    transport: Literal["auto", "shm", "tcp", "cuda", "nixl"] = "auto"
    on_failure: Literal["recompute", "fail"] = "recompute"
    lease_s: Annotated[float, Meta(ge=0.001, le=86_400)] = 30

    @property
    def lease_ns(self) -> int:
        return round(self.lease_s * 1e9)


class Offload(Section, frozen=True, kw_only=True):
    blocks: Annotated[int, Meta(ge=0, le=1 << 24)] = 0
    synchronous: bool = False  # load on the compute lane, ahead of the step that needs it
    first: bool = False  # ask the tier before the prefill worker


class Placement(Section, frozen=True, kw_only=True):
    roles: Literal["any", "same_node", "different_nodes"] = "any"
    share_gpu: bool = False


class Slo(Section, frozen=True, kw_only=True):
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    attainment: Annotated[float, Meta(gt=0, le=1)] | None = None  # a sweep finds the highest rate that has it


class FewestGpus(Section, frozen=True, kw_only=True):
    """What a sweep may choose from, as it searches `workers` and `ranks` for the cheapest within the SLO."""

    layouts: Annotated[tuple[Literal["colocated", "split"], ...], Meta(min_length=1)] = ("colocated", "split")
    ranks: Annotated[tuple[RankCount, ...], Meta(min_length=1, max_length=16)] = (1, 2, 4, 8)
    max_gpus: Annotated[int, Meta(ge=1, le=1024)] = 256
    step_error: Annotated[float, Meta(ge=0, le=10)] | None = (
        None  # unset: what `cost.gpu` is expected to have
    )


Dimension = Literal[
    "layout", "groups", "pool", "policies", "workload", "faults", "timing", "proxy", "options"
]


class Search(Section, frozen=True, kw_only=True):
    """What `kvrig hunt` may change. The rest of the config stays as written."""

    vary: tuple[Dimension, ...] = ("workload", "faults", "timing")
    faults: tuple[FaultKind, ...] | None = None  # unset: see `kinds`

    @property
    def kinds(self) -> tuple[FaultKind, ...]:
        """An engine that runs on the stand-ins adds `CALL_KINDS` to the default."""
        usual = tuple(kind for kind in KINDS if kind not in ("corrupt", *CALL_KINDS))
        return usual if self.faults is None else self.faults


class Config(Section, frozen=True, kw_only=True):
    version: Literal[2] = 2  # `config.migrations` brings older files up to it
    seed: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] = 0
    runtime: Literal["ray", "sim"] = "ray"
    subject: str = "builtin"  # `subjects.registry` has the names, and adds each one's own section
    model: str = "tiny-hybrid"
    groups: tuple[Group, ...] | None = None  # other groups for the model's layers
    dtype: Literal["float32", "bfloat16", "float16", "auto"] = "float32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: Workers = Workers(prefill=1, decode=1)
    ranks: Ranks = Ranks()
    placement: Placement = Placement()
    engine: Engine = Engine()
    transfer: Transfer = Transfer()
    proxy: Proxy = Proxy()
    router: RealRouter | None = None
    offload: Offload = Offload()
    capture_experts: bool = False
    checks: bool = True
    on_violation: Literal["stop", "continue"] = "stop"
    workload: Workload = Workload()
    faults: tuple[Fault, ...] = ()
    thread_order: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] = 0  # a seed; 0 is the order of their starts
    bugs: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()  # `module:Class` of a connector, policy or router
    cost: Cost = Cost()
    slo: Slo | None = None
    fewest_gpus: FewestGpus | None = None
    search: Search = Search()
    sweep: dict[str, list[Any]] | None = None
    repeats: Annotated[int, Meta(ge=1, le=1000)] = 1  # seeds at each point of a sweep
    fails: KnownFailure | None = None

    @property
    def rank_counts(self) -> dict[Role, int]:
        """Of the roles that have workers."""
        roles: tuple[Role, ...] = ("colocated",) if self.workers.colocated else ("prefill", "decode")
        return {role: self.ranks.of(role) for role in roles}

    @property
    def has_ranks(self) -> bool:
        return max(self.rank_counts.values()) > 1

    def ranks_in_reach(self, fault: Fault) -> int:
        """The most ranks of a worker that the fault can strike."""
        counts = self.rank_counts
        return counts[fault.worker] if fault.worker in counts else max(counts.values())

    def parallelism(self, role: Role) -> Parallelism:
        chosen = self.cost.expert_parallel, self.cost.data_parallel_attention
        return Parallelism(self.ranks.of(role), *(roles is True or role in (roles or ()) for roles in chosen))

    def gpus_of(self, role: Role) -> int:
        """Those of one worker. A profile may have been measured on a worker of several."""
        return max(self.ranks.of(role), self.cost.gpus_per_worker if self.runtime == "sim" else 1)

    @property
    def gpus(self) -> int:
        return sum(map(self.gpus_of, self.workers.roles().values()))
