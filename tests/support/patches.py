"""The patches in `configs/patches`, and engines that have them."""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import pytest

from cluster.config.profiles import configs_folder
from tests.support.trees import tree_with


class Patch(NamedTuple):
    path: Path
    package: str
    version: str
    fixes: list[str]
    requires: list[str]  # the patches without which its repros meet another bug
    files: list[str]  # as they lie in a checkout


def _read(path):
    text = path.read_text()
    field = {key: value.split() for key, value in re.findall(r"(?m)^([A-Z][a-z-]+): (.*)$", text)}
    files = re.findall(r"(?m)^\+\+\+ b/(.*)$", text)
    return Patch(path, *field["Applies-to"], field["Fixes"], field.get("Requires", []), files)


PATCHES = {path.stem: _read(path) for path in sorted((configs_folder() / "patches").glob("*.patch"))}


def home_at(package, version):
    """That release, as installed or where `.ci/vllm-env` keeps the others."""
    for found in distributions(name=package, path=[*sys.path, str(Path(sys.prefix, "releases", version))]):
        if found.version == version:
            return Path(found.locate_file(package))
    pytest.skip(f"{package} {version} is not installed; the scripts in .ci make environments with it")


def patched_sources(home, patches, command=("git", "apply")):
    """By their names in the package, the files that these patches change."""
    names = {file: file.partition(f"{home.name}/")[2] for patch in patches for file in patch.files}
    with tempfile.TemporaryDirectory() as checkout:
        for file, name in names.items():
            Path(checkout, file).parent.mkdir(parents=True, exist_ok=True)
            Path(checkout, file).write_bytes((home / name).read_bytes())
        for patch in patches:
            subprocess.run(command, input=patch.path.read_bytes(), cwd=checkout, check=True)
        return {name: Path(checkout, file).read_bytes() for file, name in names.items()}


def patched_tree(releases, patches, folder):
    """`releases` has the version of each package that the folder is to hold."""
    for package, version in releases.items():
        home = home_at(package, version)
        tree_with(home, patched_sources(home, [each for each in patches if each.package == package]), folder)
    return folder
