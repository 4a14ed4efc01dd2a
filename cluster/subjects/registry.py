"""The subjects by name, and the config that has a section for each."""

from typing import Literal, cast

from msgspec import defstruct

from cluster.protocol.config import Config
from cluster.protocol.subject import Contract, Subject
from cluster.subjects.builtin import BuiltinSubject
from cluster.subjects.sglang.subject import SglangSubject
from cluster.subjects.vllm.live.subject import LiveVllmSubject
from cluster.subjects.vllm.subject import VllmSubject

SUBJECTS: dict[str, Subject] = {"builtin": BuiltinSubject(), "vllm": VllmSubject(), "sglang": SglangSubject()}
_LIVE_VLLM = LiveVllmSubject()

FullConfig = cast(
    type[Config],
    defstruct(
        "FullConfig",
        [
            ("subject", Literal[tuple(SUBJECTS)], "builtin"),
            *[(name, each.options, each.options()) for name, each in SUBJECTS.items() if each.options],
        ],
        bases=(Config,),
        module=__name__,
        frozen=True,
        kw_only=True,
    ),
)
"""What a config file is read as."""


def subject_for(config: Config) -> Subject:
    if config.subject == "vllm" and config.runtime == "ray":
        return _LIVE_VLLM
    return SUBJECTS[config.subject]


def contract_for(config: Config) -> Contract:
    return subject_for(config).contract(config)
