"""Follows the blocks of a failed load, which a step may read until the scheduler has heard of the failure.

A synchronous load fails inside its step. The step still runs, and vLLM then drops what it sampled.
"""

from collections.abc import Iterable
from math import inf
from typing import Any

from cluster.standins.patching import after
from cluster.subjects.hosted.lanes import Lanes
from cluster.subjects.vllm.model.engine import runners_of


class FailedLoads:
    def __init__(self, core: Any, lanes: Lanes) -> None:
        self._lanes = lanes
        self._last_op: dict[int | None, float] = {}  # by block: the last operation that may read it
        for runner in runners_of(core):
            if connector := getattr(runner.kv_connector, "kv_connector", None):
                after(connector, "get_block_ids_with_load_errors", self._reported)
        after(core.scheduler, "update_from_output", self._heard)

    def may_read(self, op: int, block: int | None) -> bool:
        return op <= self._last_op.get(block, 0)

    def _reported(self, blocks: Iterable[int]) -> None:
        self._last_op.update(dict.fromkeys(blocks, inf))

    def _heard(self, _: object, plan: object, result: Any) -> None:
        if reports := result.kv_connector_output:
            self._last_op.update(dict.fromkeys(reports.invalid_block_ids, self._lanes.issued))
