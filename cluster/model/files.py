"""Finds a checkpoint's files, in a folder or on the hub, with no network where the cache has them."""

import glob
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cluster.protocol.errors import InputError

_DESCRIPTION = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
    "special_tokens_map.json", "hf_quant_config.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def description_folder(source: str) -> Path:
    """The folder with the checkpoint's config and tokenizer."""
    return _folder(source, _DESCRIPTION, _is_described)


def weight_files(source: str) -> list[Path]:
    """The one safetensors file, or every shard."""
    folder = _folder(source, (_SINGLE, _INDEX), _names_its_weights)
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (names := _shard_names(folder)):
        raise InputError(
            f"model {source}: it has neither {_SINGLE} nor a weight_map in {_INDEX}; "
            "only safetensors weights are supported"
        )
    folder = _folder(source, (_INDEX, *map(glob.escape, names)), _has_its_shards)
    shards = [folder / name for name in _shard_names(folder)]
    for shard in shards:
        if not shard.is_file():
            raise InputError(f"{folder / _INDEX}: it names {shard.name}, which is missing")
    return shards


def read_json(path: Path) -> dict[str, Any]:
    """A file that is absent reads as empty."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    return content


def _folder(source: str, patterns: tuple[str, ...], is_whole: Callable[[Path], bool]) -> Path:
    return Path(source) if Path(source).is_dir() else _on_the_hub(source, patterns, is_whole)


@cache
def _on_the_hub(source: str, patterns: tuple[str, ...], is_whole: Callable[[Path], bool]) -> Path:
    """The hub's client cannot always tell that its cache is incomplete, so `is_whole` is asked too."""
    # The client takes longer to import than a simulated run takes.
    from huggingface_hub import snapshot_download

    cached = None
    with suppress(OSError, ValueError):
        cached = Path(snapshot_download(source, allow_patterns=list(patterns), local_files_only=True))
        if is_whole(cached):
            return cached
    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns)))
    except Exception as error:  # the client lets the errors of its HTTP library through
        if cached:
            return cached
        cause = " ".join(str(error).split())
        raise InputError(f"model {source}: not a folder, and not to be had from the hub: {cause}") from None


def _is_described(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("config.json", "tokenizer.json"))


def _names_its_weights(folder: Path) -> bool:
    return (folder / _SINGLE).is_file() or (folder / _INDEX).is_file()


def _has_its_shards(folder: Path) -> bool:
    return all((folder / name).is_file() for name in _shard_names(folder))


def _shard_names(folder: Path) -> list[str]:
    weight_map = read_json(folder / _INDEX).get("weight_map")
    return sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
