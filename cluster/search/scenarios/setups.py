"""Draws what a scenario runs on: its workers, model, policies, speeds and pool."""

from random import Random
from typing import Literal, get_args

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.model.slicing import fitting_ranks
from cluster.protocol.config import Config, Offload, Ranks, Workers
from cluster.protocol.cost import Cost, Delay, MessageName
from cluster.protocol.layout import Group, GroupKind
from cluster.search.edits import least_blocks, requests_of, with_engine, with_ranks
from cluster.search.moves import LEASE_S
from cluster.subjects.registry import subject_for

Shape = Literal["tiny", "busy", "crowded", "real", "wide", "long", "many"]
"""`busy` has most features and fault kinds on at once, `crowded` long prompts that compete for a prefill
worker's pool, `real` the block sizes of real engines, `wide` a large batch, `long` long outputs, and `many` a
long run of requests."""

_WORKERS = [(1, 1, 0)] * 7 + [(2, 1, 0), (1, 2, 0), (2, 2, 0), (0, 0, 1), (0, 0, 1), (0, 0, 2)]
_GROUP_SETS: tuple[tuple[GroupKind, ...], ...] = (
    ("full",),
    ("full",),
    ("full",),
    ("window",),
    ("full", "window"),
    ("window", "full"),
    ("full", "ring"),
    ("full", "private_window"),
    ("window", "private_window", "ring"),
    ("full", "window", "private_window", "ring"),
    ("ring", "private_window", "window", "full"),
    ("private_window", "ring"),
)
_STATE_SETS: tuple[tuple[GroupKind, ...], ...] = (
    ("full", "recurrent"),
    ("recurrent", "full"),
    ("recurrent",),
    ("full", "window", "recurrent", "private_window", "ring"),
)


def draw_layout(config: Config, rng: Random, shape: Shape = "tiny") -> Config:
    prefill, decode, colocated = rng.choice(_WORKERS)
    offload = Offload(
        blocks=rng.choice([0, 0, 0, 4, 16, 64, 64]), synchronous=rng.random() < 0.25, first=rng.random() < 0.3
    )
    if shape == "busy":
        prefill, decode, colocated = rng.choice([counts for counts in _WORKERS if counts[0]])
        offload = replace(offload, blocks=rng.choice([0, 16, 64, 64, 64]))
    elif shape == "crowded":  # loads let several prompts be half done at once
        offload = Offload(blocks=256)
    elif shape != "tiny":
        offload = replace(offload, blocks=offload.blocks * rng.choice([1, 8]))
    return replace(
        config,
        workers=Workers(prefill=prefill, decode=decode, colocated=colocated),
        transfer=replace(config.transfer, mode=rng.choice(["pull", "pull", "push"])),
        offload=offload,
    )


def draw_ranks(config: Config, rng: Random, shape: Shape = "tiny") -> Config:
    """Most scenarios have none, since each rank costs as much as a worker."""
    if "ranks" in subject_for(config).lacks(config):
        return config
    counts = [1]
    if rng.random() < (0.5 if shape == "busy" else 0.2):
        builtin = "groups" in config.search.vary
        model = describe(replace(config, model="tiny-dense", groups=None) if builtin else config).architecture
        counts = fitting_ranks(model)[:3]
    return with_ranks(config, Ranks(**{role: rng.choice(counts) for role in config.rank_counts}))


def draw_groups(config: Config, rng: Random, shape: Shape = "tiny") -> Config:
    size = rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, 4])
    if shape == "real" or (shape == "long" and rng.random() < 0.5):
        size = rng.choice([16, 16, 16, 32, 64, 128])

    def window() -> int:
        if size <= 4:
            return rng.randint(1, 9)
        return rng.choice([size // 2, size, 2 * size, 4 * size]) + rng.choice([-1, 0, 0, 1])

    experts = rng.random() < (0.5 if shape == "busy" else 0.33)
    kinds = rng.choice(
        _GROUP_SETS + (() if "recurrent" in subject_for(config).lacks(config) else _STATE_SETS)
    )
    return replace(
        with_engine(config, block_size=size),
        model="tiny-moe" if experts else "tiny-hybrid",
        capture_experts=experts,
        groups=tuple(Group(kind, 0 if kind in ("full", "recurrent") else window()) for kind in kinds),
    )


def draw_policies(config: Config, rng: Random, shape: Shape = "tiny") -> Config:
    size = config.engine.block_size
    steps = [size, size + size // 2, 2 * size, 3 * size + 1]
    config = with_engine(
        config,
        max_batched_tokens=rng.choice(steps if shape == "crowded" else [*steps, 16 * size, 16 * size]),
        max_seqs=rng.choice([1, 2, 3, 8, 8, 8] if shape == "tiny" else [4, 8, 64, 256]),
        steps_in_flight=rng.choice([1, 2, 2]),
        prefix_cache=rng.random() < 0.85,
        draft_tokens=rng.choice([0, 0, 0, 0, 1, 2, 3, 5]),
    )
    if shape == "busy":
        config = with_engine(config, steps_in_flight=2, prefix_cache=True)
    elif shape == "wide":
        config = with_engine(config, max_batched_tokens=rng.choice([64, 512, 2048]), max_seqs=256)
    on_failure = rng.choice(["recompute", "recompute", "fail"])
    return replace(config, transfer=replace(config.transfer, on_failure=on_failure))


def draw_timing(config: Config, rng: Random) -> Config:
    layout = describe(config).layout
    token_bytes = rng.choice(
        [None] * 5 + [10**9 // layout.block_size]
    )  # with this, zeroing takes 1 ms a page
    page_bytes = token_bytes * layout.block_size if token_bytes else layout.page_bytes
    cost = Cost(
        prefill_ms=(rng.choice([1, 4, 20]), 0, 0),
        decode_ms=(rng.choice([1, 4, 20]), 0, 0),
        kv_bytes_per_token=token_bytes,
        link_gbps=float(f"{page_bytes * 8 / rng.choice([0.01, 0.01, 1, 8]) / 1e6:.1g}"),
        latency_ms=rng.choice([0.1, 0.1, 1, 5]),
        turn_ms=rng.choice([0, 0, 2, 10]),
    )
    lease_s = rng.choice([LEASE_S] * 9 + [3])
    if subject_for(config).runs_on_standins:
        config = replace(config, thread_order=rng.choice([0, rng.randrange(1, 1000)]))
    return replace(config, cost=cost, transfer=replace(config.transfer, lease_s=lease_s))


def add_delay(config: Config, rng: Random, request: int | None = None) -> Config:
    """Slows one kind of message, or one party's, so that others overtake it."""
    parties = ["driver", *config.workers.roles()]
    ms = rng.choice([1, 5, 5, 30, 30, 100, 1400 * config.transfer.lease_s])
    if rng.random() < 0.3:
        sender, receiver = rng.sample(parties, 2)
        delay = Delay(sender=sender, receiver=receiver, ms=min(ms, 30))
    else:
        if request is None and rng.random() < 0.7:
            request = rng.randrange(len(requests_of(config)))
        delay = Delay(message=rng.choice(_messages(config)), request=request, ms=min(ms, 3_600_000))
    return replace(config, cost=replace(config.cost, delays=(*config.cost.delays, delay)))


def _messages(config: Config) -> list[MessageName]:
    unused = ("heartbeat", "release") if config.transfer.mode == "push" else ("push",)
    names: tuple[MessageName, ...] = get_args(MessageName)
    if config.workers.colocated:
        return ["submit", "abort", "outputs"]
    return [name for name in names if not name.startswith(unused)]


def draw_pool(config: Config, rng: Random, shape: Shape = "tiny") -> Config:
    least = least_blocks(config)
    spare = [0, 0, 1, 2, least // 2, least, 3 * least]
    if shape == "crowded":
        spare = [0, 1, 2, least // 4, least // 2]
    elif shape == "busy":
        spare = [0, 1, least // 2, least]
    elif shape == "wide":
        spare = [least * len(requests_of(config)) // share for share in (1, 1, 2, 4)]
    return with_engine(config, blocks=least + rng.choice(spare))
