"""Finds and reads a cost profile: a file of values for a config's `cost` section."""

import os
from pathlib import Path
from typing import Any

from cluster.config.migrations import migrated
from cluster.config.rules import check_cost
from cluster.config.schema import BadKey, to_config
from cluster.config.text import read_text, shown
from cluster.config.yaml_text import Document
from cluster.protocol.errors import InputError

PROFILE_FILE = "profile.yaml"  # in the run folder of a calibration
_MAX_BYTES = 1 << 20
# What a profile leaves out of a step costs nothing. Where it leaves out the link, the config's stands.
_NO_STEP_COST = {
    "prefill_ms": [0, 0, 0], "decode_ms": [0, 0, 0], "curve": [],
    "kv_bytes_per_token": None, "gpus_per_worker": 1, "gpu": None,
}  # fmt: skip


def with_profile_values(cost: dict[str, Any]) -> dict[str, Any]:
    """A `cost` section that needs no file. What stands beside the profile's name wins."""
    for key in ("prefill_ms", "decode_ms", "curve", "gpu"):
        if key in cost:
            raise BadKey(("cost", key), "a profile says what steps cost; set either this or `cost.profile`")
    return read_profile(cost["profile"]) | cost | {"profile": None}


def read_profile(name_or_path: object) -> dict[str, Any]:
    path = _find(name_or_path)
    document = Document(read_text(path, _MAX_BYTES), str(path))
    data = document.data
    if not (isinstance(data, dict) and data.keys() == {"version", "cost"} and isinstance(data["cost"], dict)):
        raise InputError(f"{path}: a profile has just two keys, `version: 1` and a `cost` mapping")
    try:
        cost = to_config(migrated(data)).cost
        check_cost(cost)
        if cost.profile is not None:
            raise BadKey(("cost", "profile"), "one profile cannot name another")
    except BadKey as error:
        line = document.lines.get(error.path) or document.lines["cost",]
        raise InputError(f"{path} line {line}: {error}") from None
    values: dict[str, Any] = data["cost"]
    return _NO_STEP_COST | values


def _find(name_or_path: object) -> Path:
    shipped = shipped_profiles()
    if isinstance(name_or_path, str):
        if name_or_path in shipped:
            return shipped[name_or_path]
        if os.path.isdir(name_or_path):
            return Path(name_or_path, PROFILE_FILE)
        if os.path.exists(name_or_path):
            return Path(name_or_path)
    raise BadKey(("cost", "profile"), f"{shown(name_or_path)} is not a file or one of {', '.join(shipped)}")


def configs_folder() -> Path:
    """A wheel carries it inside the package; a checkout has it at the top."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted((configs_folder() / "profiles").glob("*.yaml"))}
