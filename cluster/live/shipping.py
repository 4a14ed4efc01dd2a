"""Gets the code and the weights to workers that share no disk with the driver."""

import importlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cluster.live.spec import WorkerSpec
from cluster.model.describe import ModelInfo
from cluster.model.files import weight_files
from cluster.protocol.config import Config

_PACKAGES = ("cluster", "prefill", "decode")
_PIECE_BYTES = 32 << 20


def code_paths(config: Config) -> list[str]:
    """kvrig's packages, and the package or file of each of the config's own parts."""
    names = {*_PACKAGES, *(part.partition(":")[0].partition(".")[0] for part in config.parts)}
    modules = [importlib.import_module(name) for name in sorted(names)]
    return [str(next(iter(getattr(module, "__path__", [module.__file__])))) for module in modules]


class Manifest(Struct, frozen=True):
    """The driver's copy of a checkpoint."""

    folder: str
    stamps: dict[str, tuple[int, int]]  # by file name: size and time of change

    @classmethod
    def of(cls, info: ModelInfo) -> "Manifest":
        files = weight_files(info.source)
        folder = files[0].parent
        return cls(str(folder), {file.name: _stamp(file) for file in (*files, *folder.glob("*.index.json"))})

    def pieces(self) -> Iterator[tuple[str, int, bytes]]:
        for name in self.stamps:
            with Path(self.folder, name).open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    yield name, file.tell() - len(piece), piece


class ModelDepot:
    """A worker's end. It reads the driver's own files if it sees them, and else keeps a copy until loaded."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._copied = False

    def lacks(self, manifest: Manifest) -> bool:
        files = {Path(manifest.folder, name): stamp for name, stamp in manifest.stamps.items()}
        self._copied = not all(file.is_file() and _stamp(file) == stamp for file, stamp in files.items())
        self._folder = tempfile.mkdtemp(prefix="kvrig-model-") if self._copied else manifest.folder
        return self._copied

    def store(self, name: str, offset: int, piece: bytes) -> None:
        assert self._folder
        with Path(self._folder, name).open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(piece)

    @contextmanager
    def lend(self, spec: WorkerSpec) -> Iterator[WorkerSpec]:
        """The spec, pointed at this worker's copy of the weights."""
        try:
            yield replace(spec, info=replace(spec.info, source=self._folder or spec.info.source))
        finally:
            if self._copied and self._folder:
                shutil.rmtree(self._folder)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
