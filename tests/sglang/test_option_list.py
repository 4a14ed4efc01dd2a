"""The list has every option of SGLang's disaggregation and hierarchical cache, and a hunt draws from it."""

import re

import msgspec

from cluster.subjects.sglang.installed import home
from cluster.subjects.sglang.option_list import NOT_DRAWN, OPTIONS
from cluster.subjects.sglang.options import options_of
from tests.support.sglang import needs_sglang, scenarios, sglang_class

pytestmark = needs_sglang

DRAWN = {option.name for option in OPTIONS}
LEFT_OUT = " ".join(NOT_DRAWN.values()).split()
SOURCES = (
    *[f"disaggregation/{folder}*.py" for folder in ("", "base/", "common/", "transport/")],
    *[f"disaggregation/{backend}/**/*.py" for backend in ("mooncake", "nixl")],
    *[f"mem_cache/{name}.py" for name in ("*hicache*", "l2_transfer", "pool_host/*", "hybrid_cache/*")],
)


def arguments(group):
    return {each.name for each in msgspec.structs.fields(sglang_class(group)) if each.name[0] != "_"}


def variables():
    return {name for name in vars(sglang_class("environ:Envs")) if name.isupper()}


def test_the_list_has_the_options_in_sglangs_source():
    texts = [file.read_text() for pattern in SOURCES for file in (home() / "srt").glob(pattern)]
    read = {name for text in texts for name in re.findall(r"\benvs\.([A-Z]\w+)", text)}
    named = {name for name in variables() if re.search("DISAGG|HICACHE|_PD_|SGLANG_MOONCAKE(?!_EP)", name)}
    fields = arguments("arg_groups.fields.disagg:Disagg") | arguments("arg_groups.fields.memory:Memory")
    wanted = read | named | fields
    assert wanted - DRAWN == set(LEFT_OUT)
    assert len(LEFT_OUT) == len(set(LEFT_OUT))
    assert variables() | arguments("server_args:ServerArgs") >= DRAWN


def test_a_hunt_draws_each_option():
    sections = [section for each in map(options_of, scenarios(600)) for section in (each.args, each.env)]
    assert {
        name for section in sections for scope in msgspec.structs.astuple(section) for name in scope
    } == DRAWN
