"""The patches in `configs/patches`, and engines that have them.

A patch opens with three paragraphs: the cause, what it does and costs, and the lines `Applies-to: PACKAGE
VERSION`, `Fixes: REPRO...` and, where its repros need other patches too, `Requires: PATCH...`.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest

from cluster.config.file import load_config
from cluster.config.profiles import configs_folder
from tests.support.outcomes import Outcome
from tests.support.trees import tree_with

ROOT = Path(__file__).parents[2]
VLLM_FOR_LMCACHE = "0.33.0"  # the newest that it runs on


class Patch(NamedTuple):
    path: Path
    package: str
    version: str
    fixes: list[str]
    requires: list[str]  # the patches without which its repros meet another bug
    files: list[str]  # as they lie in a checkout

    @property
    def engine(self):
        """The package and version that its repros run on."""
        return ("vllm", VLLM_FOR_LMCACHE) if self.package == "lmcache" else (self.package, self.version)


def _read(path):
    text = path.read_text()
    field = {key: value.split() for key, value in re.findall(r"(?m)^([A-Z][a-z-]+): (.*)$", text)}
    files = re.findall(r"(?m)^\+\+\+ b/(.*)$", text)
    return Patch(path, *field["Applies-to"], field["Fixes"], field.get("Requires", []), files)


PATCHES = {path.stem: _read(path) for path in sorted((configs_folder() / "patches").glob("*.patch"))}


def patches_for(engine):
    return [patch for patch in PATCHES.values() if patch.engine == engine]


def repros_of(patches):
    return [repro for patch in patches for repro in patch.fixes]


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


def patched_tree(engine, patches, folder):
    for package, version in {engine, *((patch.package, patch.version) for patch in patches)}:
        home = home_at(package, version)
        tree_with(home, patched_sources(home, [each for each in patches if each.package == package]), folder)
    return folder


def outcomes(engine, patches, configs):
    """Of each config, in a new process whose engine has these patches."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(map(str, [patched_tree(engine, patches, Path(folder, "tree")), ROOT]))
        file = Path(folder, "outcomes.json")
        command = [sys.executable, "-m", "tests.support.outcomes", file, *configs]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
        return msgspec.json.decode(file.read_bytes(), type=dict[str, Outcome])


@cache
def _unpatched(engine):
    return outcomes(engine, [], repros_of(patches_for(engine)))


def before_and_after(patch):
    """Checks that each of its repros fails without it, and returns their outcomes with it."""
    for repro in patch.fixes:
        found = _unpatched(patch.engine)[repro].finding
        assert found == load_config(repro).fails.finding, f"without the patch, {repro} gives {found}"
    return outcomes(patch.engine, [*map(PATCHES.get, patch.requires), patch], patch.fixes)


def assert_pass(by_config, loads_nothing=(), fails_a_request=()):
    """A patch that stopped every load, or dodged the fault, would leave nothing to find either."""
    for name, outcome in by_config.items():
        assert outcome.finding is None, "\n".join([name, *outcome.story])
        seen = outcome.faults_not_fired, outcome.loads == 0, outcome.failed_requests > 0
        assert seen == (0, name in loads_nothing, name in fails_a_request), f"{name}: {outcome}"


def assert_applies(patch):
    home = home_at(patch.package, patch.version)
    sources = patched_sources(home, [patch])
    assert all(ast.parse(source) and source != (home / file).read_bytes() for file, source in sources.items())
    if shutil.which("patch"):
        assert patched_sources(home, [patch], ("patch", "-p1", "--fuzz=0", "--quiet")) == sources
