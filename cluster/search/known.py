"""Reads `--known`: the ids of findings that a hunt should count and go past."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from cluster.config.file import load_config
from cluster.config.text import read_text
from cluster.config.yaml_text import Document
from cluster.protocol.config import BUILTIN_MODELS, Config
from cluster.protocol.errors import InputError
from cluster.report.page import read_summary
from cluster.search.isolated import try_isolated
from cluster.subjects.registry import SUBJECTS

_MAX_BYTES = 1 << 20


class _Entry(msgspec.Struct):
    repro: str
    id: str | None = None
    below_severity: bool = False
    documented_limit: bool = False


def read_known(path: Path, hunted: Config) -> tuple[frozenset[str], list[str]]:
    """The ids, from an earlier hunt's folder or a YAML list, and warnings."""
    if path.is_dir():
        return _from_folder(path, hunted)
    document = Document(read_text(path, _MAX_BYTES), str(path))
    ids = [] if document.data is None else document.data
    if not isinstance(ids, list):
        raise InputError(f"--known: {path} must be a hunt's folder, or a YAML list of finding ids")
    for index, each in enumerate(ids):
        if not isinstance(each, str):
            line = document.lines[(index,)]
            raise InputError(f"{path} line {line}: not a finding id, which is text such as `leak/blocks`")
    return frozenset(ids), []


def _from_folder(folder: Path, hunted: Config) -> tuple[frozenset[str], list[str]]:
    try:
        entries = msgspec.convert(read_summary(folder).get("findings"), list[_Entry])
    except msgspec.ValidationError:
        raise InputError(f"--known: {folder} is not a hunt's folder: its summary lists no findings") from None
    # Nobody accepted these, and a worse finding can have the same id.
    entries = [entry for entry in entries if not (entry.below_severity or entry.documented_limit)]
    ids = [entry.id or _id_from_repro(load_config(folder / entry.repro), hunted) for entry in entries]
    return frozenset(filter(None, ids)), [
        f"--known: {folder / entry.repro} has no id, and does not fail on the code that this hunt tests"
        for entry, found in zip(entries, ids, strict=True)
        if not found
    ]


def _id_from_repro(repro: Config, hunted: Config) -> str | None:
    """For a folder from before findings had ids. Its scenario is data, but the folder may be a stranger's:
    every key that can name code to run comes from the hunt's own config."""
    if repro.subject != hunted.subject:
        return None
    return try_isolated(
        replace(
            repro,
            model=repro.model if repro.model in BUILTIN_MODELS else hunted.model,
            parts=hunted.parts,
            bugs=tuple(bug for bug in repro.bugs if ":" not in bug or bug in hunted.bugs),
            **{name: getattr(hunted, name) for name in SUBJECTS if hasattr(hunted, name)},
        )
    ).finding
