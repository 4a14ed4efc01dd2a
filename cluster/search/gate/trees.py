"""Reads `--base`: where the code is before the change, and which packages are compared."""

import os
import pkgutil
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cluster.parts import OWN_PACKAGES
from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.search.sources import home_of, own_modules
from cluster.subjects.registry import subject_for

_NOT_UNDER_TEST = ("setup", "conftest", "test", "tests", "benchmarks", "examples", "docs", "tools")


class Trees(NamedTuple):
    folder: Path  # first on the import path, it gives the base
    homes: list[Path]  # of the packages and modules that it has too, as they are after the change


@contextmanager
def trees_for(base: str | Path, config: Config) -> Iterator[Trees]:
    names = [name.partition(".")[0] for name in (*own_modules(config), subject_for(config).package)]
    homes = [home for name in dict.fromkeys(names) if name not in OWN_PACKAGES and (home := home_of(name))]
    if not homes:
        raise InputError(
            "--base: the config names no code to compare that is installed or on PYTHONPATH: "
            "vLLM, SGLang, or a connector or part of yours"
        )
    folder = Path(os.path.abspath(os.path.expanduser(base)))
    if str(base) and any((folder / home.name).exists() for home in homes):
        with _without_other_libraries(folder, homes) as packages:
            yield _compared(packages, homes)
        return
    for home in homes:
        if (files := _at_revision(home, str(base))) is not None:
            with tempfile.TemporaryDirectory(prefix="kvrig-base-") as scratch:
                overlay(home.parent, Path(scratch), files)
                if not (Path(scratch) / home.name).exists():
                    raise InputError(f"--base: {home.name} is not in {base}; hunt new code without --base")
                yield _compared(Path(scratch), homes)
            return
    raise InputError(
        f"--base: {str(base)!r} is neither a folder that holds {' or '.join(home.name for home in homes)}, "
        f"nor a revision of a git checkout that tracks {' or '.join(map(str, homes))}"
    )


@contextmanager
def _without_other_libraries(folder: Path, homes: list[Path]) -> Iterator[Path]:
    """Another environment has its own torch and setuptools, which cannot stand beside those of this one."""
    if folder.name not in ("site-packages", "dist-packages"):
        yield folder
        return
    names = {home.name for home in homes}
    with tempfile.TemporaryDirectory(prefix="kvrig-base-") as scratch:
        for entry in folder.iterdir():
            if entry.name.partition("-")[0] in names:  # with its dist-info, which has the release
                (Path(scratch) / entry.name).symlink_to(entry)
        yield Path(scratch)


def _compared(folder: Path, named: list[Path]) -> Trees:
    """Besides what the config names, whatever else the folder puts in the place of another module."""
    names = {each.name for each in pkgutil.iter_modules([str(folder)])} - {*OWN_PACKAGES, *_NOT_UNDER_TEST}
    others = [home for name in sorted(names) if not name.startswith("test_") and (home := home_of(name))]
    return Trees(folder, [home for home in dict.fromkeys(named + others) if (folder / home.name).exists()])


def _at_revision(home: Path, revision: str) -> dict[str, bytes | None] | None:
    """What differs beside and under `home`, as it was. None if its checkout has no such revision."""

    def git(*arguments: str) -> bytes | None:
        done = subprocess.run(["git", "-C", home.parent, *arguments], capture_output=True)
        return None if done.returncode else done.stdout

    if not shutil.which("git") or not git("ls-files", "--", home.name):
        return None
    found = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if not found:
        return None
    commit = found.decode().strip()
    changed = git(
        "diff", "--name-only", "--no-renames", "--ignore-submodules", "--relative", "-z", commit, "--"
    )
    added = git("ls-files", "--others", "--exclude-standard", "-z", "--", "*.py")
    if changed is None or added is None:
        raise InputError(f"--base: git cannot compare {home.parent} with {revision}")
    names = map(os.fsdecode, filter(None, (changed + added).split(b"\0")))
    return {name: git("cat-file", "blob", f"{commit}:./{name}") for name in names}


def overlay(source: Path, target: Path, files: Mapping[str, bytes | None]) -> None:
    """Fills `target` with links into `source`, except for these files; None leaves one out. So it shares
    what git does not track, such as compiled extensions, and Python need not compile the rest again."""
    inner: dict[str, dict[str, bytes | None]] = {}
    for name, content in files.items():
        first, _, rest = name.partition("/")
        if rest:
            inner.setdefault(first, {})[rest] = content
        elif content is not None:
            (target / name).write_bytes(content)
    for name, its_files in inner.items():
        if not (target / name).exists():
            (target / name).mkdir()
            overlay(source / name, target / name, its_files)
    stems = {Path(name).stem for name in files if "/" not in name}
    for entry in source.iterdir() if source.is_dir() else ():
        if entry.name == "__pycache__":  # a copy, since Python writes there
            shutil.copytree(
                entry,
                target / entry.name,
                ignore=lambda _, names: [name for name in names if name.partition(".")[0] in stems],
            )
        elif entry.name not in files and entry.name not in inner:
            (target / entry.name).symlink_to(entry)
