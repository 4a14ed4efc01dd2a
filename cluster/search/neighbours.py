"""The scenarios around a finding, by which a report measures it."""

from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.search.edits import (
    fits,
    least_blocks,
    requests_of,
    with_engine,
    with_fault,
    with_requests,
    with_same_outputs,
)
from cluster.search.wording import fault_in_words

_FEWEST_LENGTHS = 32


def other_lengths(config: Config) -> Iterator[Config]:
    """The lengths around each prompt's, each once and in an order of its own. They cover a whole block."""
    count, rng = max(config.engine.block_size, _FEWEST_LENGTHS), Random(0)
    columns = []
    for request in requests_of(config):
        prompt = request.prompt_token_ids
        least = max(1, len(prompt) - count // 2)
        padded = prompt + prompt[-1:] * count
        lengths = rng.sample(range(least, least + count), count)
        columns.append([replace(request, prompt_token_ids=padded[:n], experts_from=0) for n in lengths])
    for requests in zip(*columns, strict=True):
        changed = with_same_outputs(config, requests)
        changed = with_engine(changed, blocks=max(config.engine.blocks, least_blocks(changed)))
        if fits(changed):  # a server refuses a prompt that is longer than the context
            yield changed


def with_one_change(config: Config) -> Iterator[tuple[str, Config]]:
    """Each with words that complete "it passes"."""
    requests = requests_of(config)
    for index, fault in enumerate(config.faults):
        yield f"without {fault_in_words(config, fault)}", with_fault(config, index)
    if any(request.stop_token_ids for request in requests):
        endless = [replace(request, stop_token_ids=()) for request in requests]
        yield "if no request ends on a stop token", with_requests(config, endless)
    if any(request.n > 1 or request.prompts for request in requests):
        single = [replace(request, n=1, prompts=()) for request in requests]
        yield "with one prompt and one choice in each call", with_requests(config, single)
    if any(request.pieces for request in requests):
        yield "without streaming input", with_requests(config, [replace(r, pieces=()) for r in requests])
    if config.engine.draft_tokens:
        yield "without speculative decoding", with_engine(config, draft_tokens=0)
    if config.transfer.on_failure == "recompute" and config.faults:
        failing = replace(config, transfer=replace(config.transfer, on_failure="fail"))
        yield "if a failed load fails its request", failing
    if config.engine.steps_in_flight > 1:
        yield "if scheduling does not overlap the running step", with_engine(config, steps_in_flight=1)
    if config.thread_order:
        yield "if the engine's threads run in the order of their starts", replace(config, thread_order=0)
    yield "with a pool eight times as large", with_engine(config, blocks=8 * config.engine.blocks)
    if len(requests) > 1 and config.workload.concurrency != 1:
        yield (
            "if its requests come one at a time",
            replace(config, workload=replace(config.workload, concurrency=1)),
        )
