"""Finds the router's program, and fills in the placeholders of its command line and its registration."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cluster.protocol.errors import InputError
from cluster.protocol.ids import Role
from cluster.protocol.router import RealRouter
from cluster.routers.words import MODEL_NAME
from cluster.standins.net.tcp import HOST
from cluster.subjects.vllm.connectors.servers import free_port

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


def command_line(
    router: RealRouter, port: int, workers: Mapping[Role, Sequence[int]], model: Path
) -> list[str]:
    """A word with `{prefill_url}` comes once for each worker, with the option before it. With
    `{prefill_urls}`, only the word is repeated."""
    line: list[str] = []
    for word in map(str, router.command):
        values = {
            "host": HOST,
            "port": port,
            "free_port": free_port(),
            "model": MODEL_NAME,
            "tokenizer": model,
        }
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
