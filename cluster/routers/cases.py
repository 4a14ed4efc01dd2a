"""The named cases, in the order in which they run. Each only acts: the same checks judge them all."""

from collections.abc import Awaitable, Callable

from cluster.protocol.ids import Role
from cluster.routers.history import Call
from cluster.routers.stage import LONGEST_PROMPT_BLOCKS, NotReached, Stage, chat, completion
from cluster.routers.tap import Gate, Verdict
from cluster.routers.words import answer_to, text_of

Case = Callable[[Stage], Awaitable[None]]
CASES: dict[str, Case] = {}

_MANY_HANG_UPS = 12  # for each decode worker: more than a circuit breaker usually allows


def case(function: Case) -> Case:
    CASES[function.__name__.replace("_", "-")] = function
    return function


# The shapes of request that clients send


@case
async def plain(stage: Stage) -> None:
    await stage.ask(completion(stage.text()))


@case
async def stream(stage: Stage) -> None:
    await stage.ask(completion(stage.text(), stream=True))


@case
async def plain_chat(stage: Stage) -> None:
    await stage.ask(chat(stage.text()), chat([{"type": "text", "text": stage.text()}]))


@case
async def stream_with_usage(stage: Stage) -> None:
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    await stage.ask(completion(stage.text(), **usage), chat(stage.text(), **usage))


@case
async def token_ids(stage: Stage) -> None:
    await stage.ask(completion(stage.tokens()))


@case
async def prompt_lengths(stage: Stage) -> None:
    size, chunk = stage.block_size, stage.experiment.config.engine.max_batched_tokens
    lengths = 1, size - 1, size, size + 1, 2 * size, min(chunk + 1, LONGEST_PROMPT_BLOCKS * size)
    await stage.ask(*[completion(stage.text(length), max_tokens=2) for length in lengths])


@case
async def same_prompt_again(stage: Stage) -> None:
    """Often enough that some decode worker has it in its prefix cache."""
    prompt = stage.text(2 * stage.block_size + 1)
    for _ in range(len(stage.fleet.of("decode")) + 1):
        await stage.ask(completion(prompt, max_tokens=2))


@case
async def one_token(stage: Stage) -> None:
    await stage.ask(completion(stage.text(), max_tokens=1))


@case
async def no_max_tokens(stage: Stage) -> None:
    prompt = stage.tokens()
    stop = text_of(answer_to(prompt, 6)[-2:])
    await stage.ask(
        completion(stage.text(), max_tokens=None), chat(text_of(prompt), max_tokens=None, stop=stop)
    )


@case
async def max_completion_tokens(stage: Stage) -> None:
    await stage.ask(chat(stage.text(), max_tokens=None, max_completion_tokens=4))


@case
async def min_tokens(stage: Stage) -> None:
    await stage.ask(completion(stage.text(), min_tokens=3), chat(stage.text(), min_tokens=3))


@case
async def stop_at_first_token(stage: Stage) -> None:
    first, second = stage.tokens(), stage.tokens()
    await stage.ask(
        completion(text_of(first), stop=[text_of(answer_to(first, 1))]),
        completion(text_of(second), stop_token_ids=answer_to(second, 1)),
    )


@case
async def prompt_too_long(stage: Stage) -> None:
    await stage.ask(completion(stage.text(stage.experiment.layout.max_context + 1)))


@case
async def output_too_long(stage: Stage) -> None:
    """Only the decode worker refuses it, and by then there is a lease."""
    await stage.ask(completion(stage.text(), max_tokens=stage.experiment.layout.max_context + 1))


@case
async def two_prompts(stage: Stage) -> None:
    await stage.ask(completion([stage.text(), stage.text()]))


@case
async def two_choices(stage: Stage) -> None:
    await stage.ask(completion(stage.text(), n=2, temperature=1, max_tokens=2))


@case
async def six_choices_queued(stage: Stage) -> None:
    """Decode has room for one choice. The rest get theirs after other users have come to prefill."""
    await stage.leave_room("decode", 1)
    call = stage.send(completion(stage.text(), n=6, temperature=1, max_tokens=2))
    decoders = {server.name for server in stage.fleet.of("decode")}
    await stage.reach(
        call,
        "no choice ran on a decode worker",
        lambda: any(each.ended and each.worker in decoders for each in call.requests),
    )
    await stage.reuse_blocks(call)


# Other traffic


@case
async def shared_request_id(stage: Stage) -> None:
    first, second = completion(stage.text()), completion(stage.text())
    first.headers = second.headers = {"X-Request-Id": "chosen-by-two-clients"}
    await stage.stop_at(first, Gate("decode", "request"))
    await stage.ask(second)


@case
async def several_workers(stage: Stage) -> None:
    """Every call is held on its way to decode until all have got there, so each pair has work at once."""
    if len(stage.fleet.servers) == 2:
        raise NotReached("it needs more than one worker in a role")
    calls = [completion(stage.text(), stream=bool(n % 2)) for n in range(2 * len(stage.fleet.servers))]
    for call in calls:
        await stage.stop_at(call, Gate("decode", "request"))


# A hang-up at each leg


async def _hang_up_in_queue(stage: Stage, role: Role) -> None:
    await stage.leave_room(role, 0)
    workers = {server.name for server in stage.fleet.of(role)}
    call = stage.send(completion(stage.text(), stream=True))
    await stage.reach(
        call,
        f"nothing came to a {role} engine",
        lambda: any(each.worker in workers for each in call.requests),
    )
    await stage.hang_up(call, lambda: call.is_quiet)
    if call.legs and not any(leg.is_open for leg in call.legs):
        await stage.until(lambda: call.is_quiet)


@case
async def hang_up_in_prefill(stage: Stage) -> None:
    await _hang_up_in_queue(stage, "prefill")


@case
async def hang_up_between_legs(stage: Stage) -> None:
    leg = await stage.stop_at(call := completion(stage.text(), stream=True), Gate("decode", "request"))
    await stage.hang_up(call, lambda: not leg.is_open)


@case
async def hang_up_in_decode_queue(stage: Stage) -> None:
    await _hang_up_in_queue(stage, "decode")


@case
async def hang_up_in_stream(stage: Stage) -> None:
    call, gate = completion(stage.text(), stream=True), Gate("decode", "reply")
    await stage.stop_at(call, gate)
    await stage.hang_up(call)
    stage.open(gate)


@case
async def many_hang_ups(stage: Stage) -> None:
    """A client that leaves says nothing about a worker's health."""
    for _ in range(_MANY_HANG_UPS * len(stage.fleet.of("decode"))):
        call, gate = completion(stage.text(), stream=True, max_tokens=2), Gate("decode", "reply")
        await stage.stop_at(call, gate)
        await stage.hang_up(call)
        stage.open(gate)
    await stage.ask(completion(stage.text()))


# A leg that is held, refused, reset or repeated


async def _hold(stage: Stage, gate: Gate) -> None:
    """Meanwhile another call passes it, and other users fill the prefill worker's free blocks."""
    await stage.stop_at(call := completion(stage.text()), gate)
    await stage.ask(completion(stage.text()))
    await stage.reuse_blocks(call)


async def _strike(stage: Stage, call: Call, gate: Gate, verdict: Verdict) -> None:
    await stage.stop_at(call, gate)
    if (gate.role, gate.point) == ("decode", "reply"):
        await stage.reuse_blocks(call)  # so that a hand-off that is sent again reads others' KV
    stage.open(gate, verdict)


@case
async def prefill_held(stage: Stage) -> None:
    await _hold(stage, Gate("prefill", "reply"))


@case
async def decode_held(stage: Stage) -> None:
    await _hold(stage, Gate("decode", "request"))


@case
async def prefill_refuses_prompt(stage: Stage) -> None:
    await _strike(stage, completion(stage.text()), Gate("prefill", "request"), 400)


@case
async def prefill_unavailable(stage: Stage) -> None:
    await _strike(stage, completion(stage.text(), stream=True), Gate("prefill", "request"), 503)


@case
async def decode_unavailable(stage: Stage) -> None:
    await _strike(stage, completion(stage.text(), stream=True), Gate("decode", "request"), 503)


@case
async def prefill_reset(stage: Stage) -> None:
    await _strike(stage, completion(stage.text()), Gate("prefill", "reply"), "reset")


@case
async def decode_reset(stage: Stage) -> None:
    await _strike(stage, completion(stage.text()), Gate("decode", "reply"), "reset")


@case
async def stream_reset(stage: Stage) -> None:
    await _strike(
        stage, completion(stage.text(), stream=True, max_tokens=8), Gate("decode", "reply"), "reset"
    )


@case
async def prefill_repeated(stage: Stage) -> None:
    await stage.repeat(await stage.stop_at(completion(stage.text()), Gate("prefill", "request")))


@case
async def decode_repeated(stage: Stage) -> None:
    await stage.repeat(await stage.stop_at(call := completion(stage.text()), Gate("decode", "request")))
    await stage.reuse_blocks(call)


# A worker that is killed. The suite restarts it once the case's calls have ended


@case
async def decode_killed(stage: Stage) -> None:
    call = completion(stage.text(), stream=True, max_tokens=8)
    await stage.kill((await stage.stop_at(call, Gate("decode", "reply"))).worker)


@case
async def prefill_killed(stage: Stage) -> None:
    """Between the legs, so the hand-off names blocks that are gone."""
    await stage.stop_at(call := completion(stage.text()), Gate("decode", "request"))
    if not call.leases:
        raise NotReached("the decode leg came before any hand-off")
    await stage.kill(call.leases[0].holder.worker)
