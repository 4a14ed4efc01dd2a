"""A folder that the workers of one scenario share, and that ends with it."""

import os
import re
import shutil
import tempfile
import weakref
from typing import Any

from cluster.standins.world import World

FOLDER_MARK = "<folder>"  # stands for its path, which differs from run to run
_FOLDER_PREFIX = "kvrig-scenario-"
_FOLDER_PATH = re.compile(rf"[^\s'\"=:(]*/{_FOLDER_PREFIX}\w+")


class ScenarioFolder:
    """Only its world holds it, so it is deleted as that closes."""

    def __init__(self) -> None:
        self.path = os.path.realpath(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def is_in_a_scenarios_folder(path: object) -> bool:
    return f"/{_FOLDER_PREFIX}" in str(path)


def without_folder(value: Any) -> Any:
    """With the mark in place of its path, in every string."""
    return _in_strings(value, lambda text: _FOLDER_PATH.sub(FOLDER_MARK, text))


def with_folder(value: Any, world: World) -> Any:
    if FOLDER_MARK not in repr(value):
        return value
    return _in_strings(value, lambda text: text.replace(FOLDER_MARK, world.shared(ScenarioFolder).path))


def _in_strings(value: Any, edit: Any) -> Any:
    if isinstance(value, dict):
        return {key: _in_strings(each, edit) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_in_strings(each, edit) for each in value)
    return edit(value) if isinstance(value, str) else value
