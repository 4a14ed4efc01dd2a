"""Takes out of a repro the settings that its exported test must not show, or does not need."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.protocol.errors import InputError
from cluster.protocol.subject import Exporter

_SECRET_KEY = re.compile(
    "pass|pwd|secret|token(?!s)|credential|auth|cookie|(?<![a-z])key|apikey|signature", re.I
)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])[^\s#]+=[^\s#]*")
_BLANK = "REDACTED"


def without_private_settings(
    config: Config, exporter: Exporter, still_fails: Callable[[Config], bool]
) -> Config:
    """Each setting goes if the finding survives without it. One that stays has its secrets blanked out."""
    options = getattr(config, config.subject)
    section = msgspec.json.decode(msgspec.json.encode(options))

    def changed() -> Config:
        return replace(
            config, **{config.subject: msgspec.json.decode(msgspec.json.encode(section), type=type(options))}
        )

    for settings in exporter.passed_on(section):
        for key in list(settings):
            value = settings.pop(key)
            if still_fails(changed()):
                continue
            settings[key] = blanked(key, value)
            if settings[key] != value and not still_fails(changed()):
                raise InputError(
                    f"{config.subject}: `{key}` looks like a secret, and the finding needs its very value. "
                    "An export is meant to be posted, so give it a value you can share, under another name"
                )
    return changed()


def blanked(key: str, value: Any, is_secret: bool = False) -> Any:
    is_secret = is_secret or bool(_SECRET_KEY.search(key))
    if isinstance(value, dict):
        return {name: blanked(name, inner, is_secret) for name, inner in value.items()}
    if isinstance(value, list):
        return [blanked(key, inner, is_secret) for inner in value]
    if isinstance(value, str):
        return _BLANK if is_secret else _SECRET_IN_URL.sub(_BLANK, value)
    return value
