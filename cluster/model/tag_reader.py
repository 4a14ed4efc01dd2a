"""Reads pages' tags for the checkers. Only the pages whose tags have changed leave the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cluster.model.pages import indices
from cluster.protocol.tags import POISON


class TagReader:
    """Each read compares the pool's own tags, on their device, with those that the host was last given."""

    def __init__(self, tags: Tensor) -> None:
        self._tags = tags
        self._given = torch.full(tags.shape, POISON, dtype=tags.dtype, device=tags.device)
        self._on_host = [[POISON] * tags.shape[1]] * len(tags)  # a page's list is replaced, never changed

    def read(self, blocks: Sequence[int]) -> Callable[[], list[list[int]]]:
        """See `Device.read_tags`."""
        distinct = indices(list(dict.fromkeys(blocks)), self._tags.device)
        snapshot = self._tags[distinct]

        @torch.inference_mode()
        def finish() -> list[list[int]]:
            differs = (snapshot != self._given[distinct]).any(1)
            changed, pages = distinct[differs], snapshot[differs]
            self._given[changed] = pages
            for block, page in zip(changed.tolist(), pages.tolist(), strict=True):
                self._on_host[block] = page
            return [self._on_host[block] for block in blocks]

        return finish
