"""The command with only what `pip install kvrig` brings, and none of the test tools."""

import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.command import KVRIG

CHECKOUT = Path(__file__).parents[2]


def installed_for(requirements, extras=("",)):
    for each in map(Requirement, requirements):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            yield metadata.distribution(each.name)
            yield from installed_for(metadata.requires(each.name) or (), each.extras or ("",))


@pytest.fixture(scope="module")
def plain_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for each in {each.name: each for each in installed_for(["kvrig"])}.values():
        for name in {file.parts[0] for file in each.files} - {".."}:
            if not (packages / name).is_symlink():
                (packages / name).symlink_to(each.locate_file(name))
    return folder / "bin/python"


@pytest.mark.parametrize(
    "arguments", [["run", "demo"], ["hunt", "everything", "--scenarios", "5"]], ids=" ".join
)
def test_it_runs(plain_python, arguments, tmp_path):
    command = [plain_python, *KVRIG[1:], *arguments, "--out", tmp_path]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stderr
