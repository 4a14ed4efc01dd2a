"""`speculative_config`: which of vLLM's drafters kvrig runs, and with what."""

from typing import Any

from msgspec.structs import replace

from cluster.model.describe import describe
from cluster.protocol.config import Config
from cluster.subjects.groups import groups_of
from cluster.subjects.limits import Limit
from cluster.subjects.vllm.options import with_options
from cluster.subjects.vllm.serve_args import args_of, drafter_in, without_args

WITH_KV = ("eagle", "eagle3", "mtp")
_NGRAM = ("ngram", "ngram_gpu")
_IDLE = {"model", "revision", "quantization", "enforce_eager", "attention_backend", "moe_backend"}
_IDLE |= {"prompt_lookup_min", "prompt_lookup_max"}
_KEYS = {"method", "num_speculative_tokens", *_IDLE}


def _method(drafter: dict[str, Any]) -> str:
    """vLLM takes a family's own name for MTP too, such as `deepseek_mtp`."""
    method = str(drafter.get("method", "")) if drafter else "ngram"
    return "mtp" if method.endswith("_mtp") else method


def _drafters(config: Config) -> list[dict[str, Any]]:
    return [drafter_in(args_of(config, role)) for role in config.rank_counts]


def has_draft_kv(config: Config) -> bool:
    return any(_method(each) in WITH_KV for each in _drafters(config))


def speculative_config(given: dict[str, Any], tokens: int) -> dict[str, Any]:
    """For the engine. With KV, its `model` is to be the tag model's folder."""
    method = _method(given)
    return {"method": method if method in WITH_KV else "ngram_gpu", "num_speculative_tokens": tokens}


def without_drafter(config: Config) -> Config:
    return without_args(config, "speculative_config")


def with_one_group(config: Config, latent: bool = False) -> Config:
    model = "tiny-mla" if latent or describe(config).layout.latent else "tiny-dense"
    config = replace(config, model=model, groups=None, capture_experts=False)
    return with_options(config, mixed_precision=False)


def _limit(message: str, broken: Any) -> Limit:
    return Limit(f"vllm.args: {message}", broken, {"policies": without_drafter})


DRAFTER_LIMITS = (
    _limit(
        f"the `method` of `speculative_config` must be one of {', '.join((*WITH_KV, *_NGRAM))}",
        lambda c: any(_method(each) not in (*WITH_KV, *_NGRAM) for each in _drafters(c)),
    ),
    _limit(
        f"`speculative_config` takes only {', '.join(sorted(_KEYS))}",
        lambda c: any(each.keys() - _KEYS for each in _drafters(c)),
    ),
    _limit(
        "give `speculative_config` its `num_speculative_tokens`, or set `engine.draft_tokens`",
        lambda c: any(
            each and not each.get("num_speculative_tokens", c.engine.draft_tokens) for each in _drafters(c)
        ),
    ),
    _limit(
        "a drafter with KV must be the same for prefill and decode, or its KV of the prompt would be missing",
        lambda c: has_draft_kv(c) and len(set(map(_method, _drafters(c)))) > 1,
    ),
    Limit(
        "vllm.args: kvrig runs a drafter with KV only for a model with one `full` group",
        lambda c: has_draft_kv(c) and [group.kind for group in groups_of(c)] != ["full"],
        {"groups": with_one_group, "policies": without_drafter},
    ),
    Limit(
        "workload.requests: a drafter's KV does not follow `images` or `pieces`, so kvrig cannot check it",
        lambda c: has_draft_kv(c) and any(each.images or each.pieces for each in c.workload.requests or ()),
        {"policies": without_drafter},
    ),
)
