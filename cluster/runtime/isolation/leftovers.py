"""Notes the files and folders that a child creates, so that they do not outlive it."""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# Audit events that create a path: which argument it is, and which is the folder that it is relative to.
_CREATORS = {"os.mkdir": (0, 2), "os.link": (1, 3), "os.symlink": (1, 2)}
# These write tensors in native code, and raise no such event: module, function, and which argument.
_NATIVE_WRITERS = (("torch._C", "PyTorchFileWriter", 0), ("safetensors.torch", "serialize_file", 1))
_NOT_ALONE = b"null\n"


class Leftovers:
    """Made in the parent. A child that is not `alone` shares the disk with others, so it is stopped before it
    creates anything outside its own temporary folder, other than shared memory with its id in the name."""

    def __init__(self, alone: bool = True) -> None:
        self._alone = alone
        self._temp = Path(tempfile.mkdtemp(prefix="kvrig-")).resolve()
        self._journal = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def track(self) -> None:
        """In the child."""
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._temp)
        sys.addaudithook(self._audit)
        for name, function, place in _NATIVE_WRITERS:
            if module := sys.modules.get(name):
                setattr(module, function, self._noting(getattr(module, function), place))

    def must_run_alone(self) -> bool:
        """Whether the child was stopped for that."""
        return _NOT_ALONE in self._lines()

    def clear(self, keep_in: Path | None = None) -> list[Path]:
        """Once the child has ended: deletes what it created, or moves that under `keep_in`, and names it."""
        if self._journal.closed:
            return []
        created, older = self._history()
        self._journal.close()
        gone = [
            path
            for path in [*sorted(created - {self._temp}), *self._temp.glob("*")]
            if os.path.lexists(path) and not any(each.is_relative_to(path) for each in older)
            if (created - {self._temp}).isdisjoint(path.parents)
        ]
        for path in gone:
            with suppress(OSError):
                if keep_in:
                    target = keep_in / path.relative_to(path.anchor)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(path, target)
                elif path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        with suppress(OSError):
            self._temp.rmdir()
        return gone

    def _history(self) -> tuple[set[Path], set[Path]]:
        """What the child created, and where it moved what was there before. That must not be deleted."""
        created, older = {self._temp}, set[Path]()
        for name, is_new, old_name in filter(None, map(json.loads, self._lines())):
            path, source = Path(name), old_name and Path(old_name)
            if source and (
                created.isdisjoint([source, *source.parents])
                or any(each.is_relative_to(source) or source.is_relative_to(each) for each in older)
            ):
                older.add(path)
            elif is_new and not path.is_relative_to(self._temp):
                created.add(path)
        return created, older

    def _lines(self) -> list[bytes]:
        self._journal.seek(0)
        return self._journal.read().splitlines(keepends=True)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" and arguments[2] & os.O_CREAT) or event == "sqlite3.connect":
            self._note(arguments[0])
        elif event == "os.rename" and arguments[2:] == (-1, -1):
            self._note(arguments[1], source=arguments[0])
        elif event in _CREATORS and arguments[_CREATORS[event][1]] == -1:
            self._note(arguments[_CREATORS[event][0]])

    def _noting(self, write: Callable[..., Any], place: int) -> Callable[..., Any]:
        def noting(*arguments: Any, **options: Any) -> Any:
            self._note(arguments[place])
            return write(*arguments, **options)

        return noting

    def _note(self, target: object, source: str | None = None) -> None:
        if not isinstance(target, str | bytes | os.PathLike) or target == ":memory:":
            return
        path = _absolute(target)
        is_new = not os.path.lexists(path)
        if "__pycache__" in path.parts or not (is_new or source):
            return
        is_private = path.is_relative_to(self._temp) or path.match(f"/dev/shm/*_{os.getpid()}_*")
        if not (self._alone or is_private):
            self._journal.write(_NOT_ALONE)
            os.killpg(0, signal.SIGKILL)
        self._journal.write(
            f"{json.dumps([str(path), is_new, source and str(_absolute(source))])}\n".encode()
        )


def _absolute(name: str | bytes | os.PathLike[Any]) -> Path:
    """A link at its end is not followed, since it is the link that would be deleted."""
    folder, last = os.path.split(os.fsdecode(name).rstrip(os.sep))
    return Path(os.path.normpath(os.path.join(os.path.realpath(folder), last)))
