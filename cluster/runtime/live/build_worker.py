"""Builds what one rank's process holds: its memories, its model, its transports and, on rank 0, the node."""

from typing import NamedTuple

import torch

from cluster.model.collectives import Collectives, DistributedCollectives
from cluster.model.gpu import why_no_gpu
from cluster.model.runner import ModelRunner
from cluster.protocol.errors import RunError
from cluster.protocol.ranks import slices_held
from cluster.runtime.live.host import Hosted
from cluster.runtime.live.ranks import HostedFirstRank, HostedRank, rank_address
from cluster.runtime.live.spec import WorkerSpec
from cluster.runtime.sim.device import TagDevice
from cluster.subjects.registry import contract_for
from cluster.transport.base import Identity
from cluster.transport.endpoint import Endpoint
from cluster.transport.pool import PageBuffer
from cluster.worker.rank_executor import RankExecutor
from cluster.worker.ranked import RankedWorker
from cluster.worker.worker import Worker


class BuiltWorker(NamedTuple):
    worker: Hosted
    endpoint: Endpoint
    on_gpu: bool
    notices: list[str]


def build_worker(spec: WorkerSpec, meeting: str = "") -> BuiltWorker:
    """`meeting` is a file name that only the ranks of this incarnation share."""
    config, layout = spec.config, spec.info.layout
    # A built-in model's operations are over before a second thread has woken.
    torch.set_num_threads(1 if spec.info.builtin else spec.assignment.threads)
    if not contract_for(config).uses_kvrigs_transports:
        me = Identity(spec.address, spec.signature, spec.assignment.node.ip, spec.secret)
        unused = Endpoint(me, None, PageBuffer.allocate(1, layout.page_bytes, "cpu"))
        return BuiltWorker(
            Worker(config, layout, spec.address, spec.role, TagDevice(layout)), unused, False, []
        )
    on_gpu, notices = spec.assignment.gpus > 0, []
    if on_gpu and (cause := why_no_gpu()):
        trouble = f"Ray gave {spec.address} a GPU on {spec.assignment.node.ip}, but {cause}"
        if config.device == "cuda":
            raise RunError(f"device: cuda: {trouble}")
        on_gpu = False
        notices.append(f"device: auto chose the CPU: {trouble}")
    place = Collectives()
    if spec.ranks > 1:
        place = DistributedCollectives(
            spec.rank, spec.ranks, meeting, nccl=on_gpu and spec.assignment.gpus >= 1
        )
    slices, page_bytes = (
        len(slices_held(spec.rank, spec.ranks, layout.slices)),
        layout.page_bytes // layout.slices,
    )
    pages = config.engine.blocks * slices
    try:
        pool = PageBuffer.allocate(pages, page_bytes, "cuda" if on_gpu else "cpu")
        runner = ModelRunner(config, spec.info, pool.pages, place)
    except torch.OutOfMemoryError as error:
        advice = "lower engine.blocks"
        if spec.info.dtype == "float32" and spec.info.stored_dtype in ("bfloat16", "float16"):
            advice = f"set dtype: auto, the checkpoint's {spec.info.stored_dtype}, to halve both, or {advice}"
        raise RunError(
            f"the model and a pool of {pages * page_bytes / 2**30:.1f} GiB do not fit "
            f"the GPU of {spec.address}; {advice}"
        ) from error
    offload = None
    if config.offload.blocks:
        offload = PageBuffer.allocate(config.offload.blocks * slices, page_bytes, pinned=on_gpu)
    me = Identity(rank_address(spec.address, spec.rank), spec.signature, spec.assignment.node.ip, spec.secret)
    endpoint = Endpoint(me, None if spec.role == "colocated" else config.transfer.transport, pool, offload)
    return BuiltWorker(_hosted(spec, runner), endpoint, on_gpu, notices + runner.notices)


def _hosted(spec: WorkerSpec, runner: ModelRunner) -> Hosted:
    config, layout = spec.config, spec.info.layout
    if not config.has_ranks:
        return Worker(config, layout, spec.address, spec.role, runner)
    if not spec.rank:
        return HostedFirstRank(spec.address, RankedWorker(config, layout, spec.address, spec.role, runner))
    executor = RankExecutor(layout, runner, config.checks, spec.rank, spec.ranks)
    return HostedRank(spec.address, spec.rank, executor.compute)
