"""A connector that keeps blocks in files, and copies them in native code. It knows nothing of kvrig."""

import ctypes
from pathlib import Path

import torch

from cluster.subjects.vllm.example import PromptStore  # its scheduler half


def write_pages(path: Path, addresses: list[int], size: int) -> bool:
    pages = (ctypes.c_void_p * len(addresses))(*addresses)
    return not ctypes.CDLL("libfilestore.so").write_pages(bytes(path), pages, len(pages), size)


def read_pages(path: Path, addresses: list[int], size: int) -> bool:
    pages = (ctypes.c_void_p * len(addresses))(*addresses)
    return not ctypes.CDLL("libfilestore.so").read_pages(bytes(path), pages, len(pages), size)


class FileStore(PromptStore):
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.layers = list(kv_caches.values())
        assert all(layer.is_cuda for layer in self.layers)
        self.folder = Path(self._kv_transfer_config.kv_connector_extra_config["folder"])
        self.folder.mkdir(exist_ok=True)
        self.failed_blocks: set[int] = set()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        plan, size = self._get_connector_metadata(), self.layers[0][0].nbytes
        if plan.saves or plan.loads:
            torch.cuda.current_stream().synchronize()  # a step in flight may still use the blocks
        for slots in plan.saves.values():
            for block, slot in slots.items():
                while not write_pages(self.folder / str(slot), self.pages_of(block), size):
                    pass
        for slots in plan.loads.values():
            for block, slot in slots.items():
                if not read_pages(self.folder / str(slot), self.pages_of(block), size):
                    self.failed_blocks.add(block)
        return set(plan.saves), set(plan.loads)

    def pages_of(self, block: int) -> list[int]:
        return [layer[block].data_ptr() for layer in self.layers]

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self.failed_blocks = self.failed_blocks, set()
        return failed
