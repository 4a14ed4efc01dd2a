"""Gathers the code under test in a folder for machines that do not have it, and puts it to use there."""

import os
import pkgutil
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from hashlib import blake2b
from importlib import import_module
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.model.files import description_folder
from cluster.parts import OWN_PACKAGES, load_object
from cluster.protocol.config import BUILTIN_MODELS, Config
from cluster.protocol.errors import InputError, RunError
from cluster.search.sources import home_of, own_modules, python_files
from cluster.subjects.registry import subject_for

NAME = "kvrig_parcel"  # of the folder, which is on each node's import path
_MOST_BYTES = 400 << 20  # Ray uploads at most 512 MiB


class Parcel(Struct, frozen=True):
    """What a node needs to know, besides the folder."""

    config: Config
    engine_digest: str | None
    variables: dict[str, str]  # vLLM's, from the environment. SGLang's are in the config

    def unpack(self) -> None:
        """On a node. Raises `RunError` if its engine is not the one under test."""
        sys.path.insert(0, str(_folder() / "code"))
        os.environ.update(self.variables)
        subject = subject_for(self.config)
        if _engine_digest(self.config) != self.engine_digest:
            raise RunError(
                f"its {subject.package} is missing, or is not the same code as on this machine; "
                "install the same release on every node"
            )
        subject.version(self.config)  # the stand-ins must be in place before a connector is imported
        for name in own_modules(self.config):
            if home_of(name.partition(".")[0]):
                load_object("the config", f"{name}:")

    def local(self, scenario: Config) -> Config:
        """With the node's copy of the model's description."""
        return (
            scenario
            if scenario.model in BUILTIN_MODELS
            else replace(scenario, model=str(_folder() / "model"))
        )


def pack(config: Config, folder: Path) -> Parcel:
    """Call it once the config is prepared, and so its code imported."""
    package = subject_for(config).package
    files = {Path("code", name): path for name, path in _code(config)}
    if config.model not in BUILTIN_MODELS:
        source = description_folder(describe(config).source)
        files |= {Path("model", path.name): path for path in source.glob("*config.json")}
    if (size := sum(path.stat().st_size for path in files.values())) > _MOST_BYTES:
        largest = max(files.values(), key=lambda path: path.stat().st_size)
        raise InputError(
            f"--address: the code under test is {size >> 20:,} MiB, and at most {_MOST_BYTES >> 20} can be "
            f"sent to the nodes; its largest file is {largest}"
        )
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    if Path("code", package, "__init__.py") in files:  # its release is written outside its package
        version = subject_for(config).version(config)
        (record := folder / f"code/{package}-0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    (folder / "__init__.py").touch()
    variables = {key: value for key, value in os.environ.items() if key.startswith("VLLM_")}
    return Parcel(config, _engine_digest(config), variables)


def _folder() -> Path:
    return Path(import_module(NAME).__path__[0])


def _code(config: Config) -> Iterator[tuple[Path, Path]]:
    """The modules that the config names, and all that are imported but not installed, such as a checkout of
    the engine. Of what lies beside the named ones, the Python files too, since they may be imported later."""
    named = {name.partition(".")[0] for name in own_modules(config)}
    if "__main__" in named:
        raise InputError("--address: a part that a script defines cannot be sent; move it to a module")
    whole = _homes(named) | _not_installed(_homes({name.partition(".")[0] for name in list(sys.modules)}))
    folders = [str(home.parent) for home in _not_installed(_homes(named)).values()]
    beside = _not_installed(_homes({module.name for module in pkgutil.iter_modules(folders)}))
    for name, home in (beside | whole).items():
        for path in _files_in(home) if name in whole else python_files(home).values():
            is_for_gpus = name == subject_for(config).package and ".so" in path.suffixes
            if path.is_file() and not is_for_gpus:
                yield path.relative_to(home.parent), path


def _homes(names: set[str]) -> dict[str, Path]:
    homes = {name: home_of(name) for name in sorted(names - {*OWN_PACKAGES, "__main__", "__mp_main__", ""})}
    return {name: home for name, home in homes.items() if home and home.name.partition(".")[0] == name}


def _not_installed(homes: dict[str, Path]) -> dict[str, Path]:
    return {
        name: home
        for name, home in homes.items()
        if {"site-packages", "dist-packages"}.isdisjoint(home.parts)
        if not home.is_relative_to(sysconfig.get_path("stdlib")) and name not in sys.stdlib_module_names
    }


def _files_in(home: Path) -> Iterator[Path]:
    yield home
    for folder, inner, names in os.walk(home, followlinks=True):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _engine_digest(config: Config) -> str | None:
    """Two copies of one release may differ, since people edit an installed engine."""
    package = subject_for(config).package
    if package in OWN_PACKAGES or not (home := home_of(package)):
        return None
    digest = blake2b()
    for name, path in python_files(home).items():
        if "/." not in name and path.is_file():
            digest.update(os.fsencode(name) + path.read_bytes())
    return digest.hexdigest()
