"""Finds the router's program, and fills in the placeholders of its command line and its registration."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.protocol.router import RealRouter
from cluster.routers.ports import unused_port
from cluster.routers.words import MODEL_NAME
from cluster.standins.net.tcp import HOST

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PER_WORKER = re.compile(r"\{(prefill|decode)_(url|host|port)(s?)\}")


def search_path() -> str:
    """As if kvrig's own environment were active, so that `python` is the one that runs kvrig."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def check_command(router: RealRouter) -> None:
    program, *_ = command_line(router, 0, {"prefill": [0], "decode": [0]}, Path())
    if not shutil.which(program, path=search_path()):
        cause = "is not executable" if os.path.isfile(program) else "is not installed, or not on PATH"
        raise InputError(f"router.command: `{program}` {cause}; see docs/routers.md")
    if not any("{port}" in str(word) for word in router.command):
        raise InputError('router.command: nothing tells the router where to listen; put "{port}" into it')
    if router.register:
        registration(router.register.body, "prefill", 0)
    environment(router, 0, Path())
    if (module := worker_line(router, "prefill")[:1]) and not find_spec(module[0].partition(".")[0]):
        raise InputError(f"router.worker: the module `{module[0]}` is not installed; see docs/routers.md")


def command_line(
    router: RealRouter, port: int, workers: Mapping[Role, Sequence[int]], folder: Path
) -> list[str]:
    """A word with `{prefill_url}` comes once for each worker, with the option before it. With
    `{prefill_urls}`, only the word is repeated."""
    line: list[str] = []
    for word in map(str, router.command):
        values = {"host": HOST, "port": port, "model": MODEL_NAME, "model_folder": folder / MODEL_NAME}
        values |= {"free_port": unused_port()} if "{free_port}" in word else {}
        if not (found := _PER_WORKER.search(word)):
            line.append(_filled(word, values, "router.command"))
            continue
        role: Any = found[1]
        repeats_option = not found[3] and not word.startswith("-") and line and line[-1].startswith("-")
        option = [line.pop()] if repeats_option else []
        for worker_port in workers[role]:
            own = {f"{role}_{key}{found[3]}": value for key, value in _address(worker_port).items()}
            line += [*option, _filled(word, values | own, "router.command")]
    return line


def worker_line(router: RealRouter, role: Role) -> tuple[str, ...]:
    return tuple(_filled(word, {"role": role}, "router.worker") for word in router.worker or ())


def environment(router: RealRouter, port: int, folder: Path) -> dict[str, str]:
    values = {"host": HOST, "health_port": port, "scratch": folder / "scratch"}
    return {name: _filled(value, values, "router.env") for name, value in router.env.items()}


def registration(body: Any, role: Role, port: int) -> Any:
    if isinstance(body, dict):
        return {key: registration(value, role, port) for key, value in body.items()}
    if isinstance(body, list | tuple):
        return [registration(value, role, port) for value in body]
    values = {"role": role, "model": MODEL_NAME, **_address(port)}
    return _filled(body, values, "router.register.body") if isinstance(body, str) else body


def _address(port: int) -> dict[str, object]:
    return {"url": f"http://{HOST}:{port}", "host": HOST, "port": port}


def _filled(text: str, values: Mapping[str, object], key: str) -> str:
    for name in _PLACEHOLDER.findall(text):
        if name not in values:
            raise InputError(f"{key}: {text!r} has the unknown placeholder {{{name}}}; see docs/routers.md")
    return _PLACEHOLDER.sub(lambda found: str(values[found[1]]), text)
