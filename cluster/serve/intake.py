"""Turns a request's parameters into the driver's work item, or refuses one that could never be served."""

import secrets
from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import replace

from cluster.driver.experiment import Experiment
from cluster.engine.kv.groups import why_it_cannot_fit
from cluster.protocol.errors import InputError
from cluster.protocol.workload import GREEDY, Sampling, Tenant, WorkItem
from cluster.serve.errors import ApiError, invalid
from cluster.serve.params import ChatParams, CompletionParams, Params


def work_item(experiment: Experiment, params: CompletionParams | ChatParams) -> WorkItem:
    config, layout = experiment.config, experiment.layout
    if params.model is not None:
        check_model(experiment, params.model)
    source = "messages" if isinstance(params, ChatParams) else "prompt"
    try:
        prompt = tuple(_prompt(experiment, params))
    except InputError as error:
        raise invalid(source, str(error)) from None
    if not prompt:
        raise invalid(source, "it has no tokens")
    for name, tokens in ((source, prompt), ("stop_token_ids", params.stop_token_ids)):
        if (token := max(tokens, default=0)) >= layout.vocab_size:
            raise invalid(
                name, f"token id {token} is outside the model's vocabulary, 0 to {layout.vocab_size - 1}"
            )
    max_tokens = _asked_length(params) or _longest_output(experiment, len(prompt))
    if cause := why_it_cannot_fit(layout, config.engine, len(prompt), max_tokens):
        raise invalid(source, cause, "context_length_exceeded")
    if params.min_tokens > max_tokens:
        raise invalid("min_tokens", f"is more than the {max_tokens} tokens that the output may have")
    stop_tokens = params.stop_token_ids + (() if params.ignore_eos else layout.eos_tokens)
    sampling = replace(_sampling(params), top_logprobs=params.likeliest or 0)
    if params.min_tokens:
        barred = tuple({token for token in stop_tokens if token < layout.vocab_size})
        sampling = replace(sampling, barred=barred, barred_until=len(prompt) + params.min_tokens)
    return WorkItem(
        prompt=prompt,
        max_tokens=max_tokens,
        stop_tokens=stop_tokens,
        sampling=sampling,
        tenant=Tenant(params.cache_salt),
        experts_from=_experts_from(experiment, params, len(prompt)),
    )


def check_model(experiment: Experiment, name: str) -> None:
    if name != (served := experiment.config.model):
        raise ApiError(404, "model_not_found", f"model: this server has {served}, not {name[:200]}", "model")


def _prompt(experiment: Experiment, params: CompletionParams | ChatParams) -> Sequence[int]:
    tokenizer, special = experiment.tokenizer, params.add_special_tokens
    if isinstance(params, ChatParams):
        messages = [message.for_template() for message in params.messages]
        return tokenizer.encode_chat(messages, None, special, params.chat_template_kwargs)
    return tokenizer.encode(params.prompt, special) if isinstance(params.prompt, str) else params.prompt


def _asked_length(params: Params) -> int | None:
    if not isinstance(params, ChatParams) or not params.max_completion_tokens:
        return params.max_tokens
    if params.max_tokens not in (None, params.max_completion_tokens):
        raise invalid("max_tokens", "differs from max_completion_tokens; send one of them")
    return params.max_completion_tokens


def _longest_output(experiment: Experiment, prompt_tokens: int) -> int:
    """At least 1, so that a prompt that leaves no room is refused for its own length."""
    layout, engine = experiment.layout, experiment.config.engine

    def too_long(output_tokens: int) -> bool:
        return bool(why_it_cannot_fit(layout, engine, prompt_tokens, output_tokens))

    return max(1, bisect_left(range(1, layout.max_context), True, key=too_long))


def _sampling(params: Params) -> Sampling:
    if not params.temperature:
        return GREEDY
    seed = secrets.randbits(63) if params.seed is None else params.seed
    return Sampling(params.temperature, params.top_p, seed)


def _experts_from(experiment: Experiment, params: Params, prompt_tokens: int) -> int | None:
    """vLLM has no switch in the request: a server that captures experts puts them in every whole answer."""
    captures, start = experiment.config.capture_experts, params.routed_experts_prompt_start
    if params.return_routed_experts and not captures:
        raise invalid("return_routed_experts", "the server's config does not have `capture_experts: true`")
    if start and start > prompt_tokens:
        raise invalid("routed_experts_prompt_start", f"lies past the prompt's {prompt_tokens} tokens")
    wanted = params.return_routed_experts
    if wanted is None:
        wanted = captures and (not params.stream or start is not None)
    return (start or 0) if wanted else None
