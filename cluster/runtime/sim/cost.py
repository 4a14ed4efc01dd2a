"""How long each operation takes in virtual time."""

import heapq
from collections.abc import Sequence

from cluster.protocol.commands import Chunk, work_of
from cluster.protocol.config import Config
from cluster.protocol.cost import Work, step_ms
from cluster.protocol.ids import Role
from cluster.protocol.layout import Layout
from cluster.protocol.shape import ModelShape
from cluster.runtime.sim.roofline import FITTED, Efficiencies, Step, roofline_of

_ZERO_BYTES_PER_NS = 1000  # a memset at device-memory speed


class CostModel:
    def __init__(self, config: Config, layout: Layout, reached: Efficiencies = FITTED) -> None:
        self._cost = cost = config.cost
        self._page_bytes = (cost.kv_bytes_per_token or 0) * layout.block_size or layout.page_bytes
        self.latency_ns = round(cost.latency_ms * 1e6)
        self._on_gpus: dict[Role, _GpuSteps] = {}
        if cost.gpu and layout.shape:
            self._on_gpus = {
                role: _GpuSteps(config, layout.shape, role, reached) for role in config.rank_counts
            }

    def forward_ns(self, chunks: Sequence[Chunk], role: Role) -> int:
        """For the whole worker, and so for each of its ranks."""
        on_gpus = self._on_gpus.get(role)
        ms = on_gpus.step_ms(chunks) if on_gpus else step_ms(self._cost, work_of(chunks))
        return round(ms * self._cost.step_scale * 1e6)

    def copy_ns(self, pages: int) -> int:
        return round(pages * self._page_bytes * 8 / self._cost.link_gbps)

    def zero_ns(self, pages: int) -> int:
        return pages * self._page_bytes // _ZERO_BYTES_PER_NS


class _GpuSteps:
    """Puts a step's chunks in the terms of one worker's roofline."""

    def __init__(self, config: Config, shape: ModelShape, role: Role, reached: Efficiencies) -> None:
        gpu, split = config.cost.data_sheet, config.parallelism(role)
        assert gpu
        self._roofline, self._reached = roofline_of(shape, gpu, split), reached
        self._replicas = split.replicas
        self._has_drafter = config.engine.draft_acceptance is not None
        self._head_share = shape.head.bytes / (shape.dense.bytes + shape.head.bytes)
        kv_bytes = [layers.token_bytes_on_a_rank(split.attention_ranks) for layers in shape.attention]
        flops = [layers.count * layers.pair_flops for layers in shape.attention]
        self._windows = [
            (layers.window, size / sum(kv_bytes), count / sum(flops))
            for layers, size, count in zip(shape.attention, kv_bytes, flops, strict=True)
            if layers.window
        ]

    def step_ms(self, chunks: Sequence[Chunk]) -> float:
        work = work_of(chunks)
        own = _busiest_replica(chunks, self._replicas) if self._replicas > 1 else chunks
        own_work = work if own is chunks else work_of(own)
        context, squares = float(own_work.context), float(own_work.squares)
        for window, kv_share, flops_share in self._windows:
            within = _work_within(window, own)
            context -= kv_share * (own_work.context - within.context)
            squares -= flops_share * (own_work.squares - within.squares)
        roofline = self._roofline
        ms = roofline.step_ms(Step(work.tokens, own_work.tokens, len(own), context, squares), self._reached)
        if self._has_drafter:  # as in MTP or EAGLE, each draft takes one more layer, and the head
            head_ms = roofline.dense_read * self._head_share / self._reached.memory
            ms += max(chunk.drafts for chunk in chunks) * (ms / roofline.layers + head_ms)
        return ms


def _busiest_replica(chunks: Sequence[Chunk], replicas: int) -> list[Chunk]:
    """Under data-parallel attention a chunk runs on one rank, and the requests are spread evenly."""
    decoding: list[Chunk] = []
    prompts: list[Chunk] = []
    for chunk in chunks:
        (decoding if len(chunk.tokens) - chunk.drafts == 1 else prompts).append(chunk)
    loads: list[tuple[int, int, list[Chunk]]] = [(0, replica, []) for replica in range(replicas)]
    for chunk in sorted(prompts, key=lambda chunk: -len(chunk.tokens)):
        tokens, replica, taken = loads[0]
        heapq.heapreplace(loads, (tokens + len(chunk.tokens), replica, [*taken, chunk]))
    return max(loads)[2] + decoding[::replicas]


def _work_within(window: int, chunks: Sequence[Chunk]) -> Work:
    """The attention that is left when no token looks further back than `window`."""

    def square(tokens: int) -> int:
        return tokens**2 - max(0, tokens - window) ** 2

    squares = context = 0
    for chunk in chunks:
        if len(chunk.tokens) - chunk.drafts == 1 and chunk.start >= len(chunk.request.prompt):
            context += min(chunk.start, window)
        else:
            squares += square(chunk.start + len(chunk.tokens)) - square(chunk.start)
    return Work(squares=squares, context=context)
