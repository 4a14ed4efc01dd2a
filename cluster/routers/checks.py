"""Judges one call, once it is quiet and its leases have ended, and says who is at fault."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from cluster.protocol.results import Check
from cluster.protocol.tags import digest_of, position_of
from cluster.routers.client import Answer
from cluster.routers.history import Call, EngineRequest, History, Lease, Leg
from cluster.routers.words import stamps_of

Party = Literal["router", "engine"]

# A router may add fields to a leg, but with one of these it asks for another answer.
_DECISIVE = {"max_tokens", "max_completion_tokens", "min_tokens", "n", "stop", "stop_token_ids", "stream"}
_ADDRESS = ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")


class Problem(NamedTuple):
    check: Check
    rule: str
    at_fault: Party
    message: str
    request: EngineRequest | None = None


class Judge:
    def __init__(self, history: History, counters: Counter[str]) -> None:
        self._history, self._counters = history, counters

    def problems(self, call: Call) -> list[Problem]:
        """One for each rule that it broke."""
        found = [*self._slots(call), *self._hand_offs(call), *self._leases(call), *self._outcome(call)]
        self._counters["loads.NixlConnector"] += sum(map(_loaded, call.requests))
        return list({problem.rule: problem for problem in reversed(found)}.values())[::-1]

    def _excuse(self, reason: str) -> None:
        self._counters[f"excused.{reason}"] += 1

    def _slots(self, call: Call) -> Iterator[Problem]:
        for request in call.requests:
            if misread := request.misread:
                rule, party, cause = self._cause_of_misread(call, request)
                answer = call.reply.answer
                seen = f" The client got HTTP 200 and {_texts(answer)}." if answer.texts else ""
                message = (
                    f"{misread.wrong_slots} of the {misread.slots} slots that a request read were wrong. "
                    f"The first holds {self._whose(call, misread.tag)}. {cause}{seen}"
                )
                yield Problem("content", rule, party, message, request)

    def _cause_of_misread(self, call: Call, request: EngineRequest) -> tuple[str, Party, str]:
        lease = self._history.leases.get(request.arrival.lease or "")
        if lease and lease.holder.call is not call:
            return "handoff-of-another-request", "router", "Its decode leg had another request's hand-off."
        if lease and lease.holder.arrival.prompt != request.arrival.prompt:
            cause = "Prefill returns one hand-off for all the prompts of a call."
            return "handoff-of-another-prompt", "engine", cause
        if _altered(call):
            return "handoff-altered", "router", "Its decode leg did not have the hand-off as prefill gave it."
        if lease and _read_late(request, lease):
            sharing, party, cause = _why_shared(call, lease)
            return f"handoff-{sharing}", party, f"It read its hand-off after the release. {cause}"
        return "wrong-kv", "engine", "The router passed on what it was given."

    def _whose(self, call: Call, tag: int) -> str:
        position = position_of(tag)
        for other in self._history.requests.values():
            prompt = other.arrival.prompt[: position + 1]
            if len(prompt) > position and digest_of(stamps_of(prompt)[-1]) == digest_of(tag):
                return f"KV of another {'prompt of the call' if other.call is call else 'user'}"
        return "no prompt's KV"

    def _hand_offs(self, call: Call) -> Iterator[Problem]:
        for request in call.requests:
            arrival = request.arrival
            if arrival.prefill_only:
                if request.tokens > 1:
                    message = f"The prefill leg made {request.tokens} tokens, where one is enough."
                    yield Problem("reuse", "prefill-decodes", "router", message, request)
            elif request.first_position is None or _loaded(request):
                continue
            elif call.may_fail:
                self._excuse("computed-after-a-fault")
            elif call.fans_out and not call.leases:  # the one safe way to serve it, with today's vLLM
                self._excuse("choices-not-handed-off")
            elif not arrival.lease:
                message = f"{request.worker} was sent no hand-off, so it computed the prompt itself."
                yield Problem("reuse", "not-handed-off", "router", message, request)
            elif request.first_position < len(arrival.prompt) - 1:
                message = f"{request.worker} computed the prompt itself, though it was sent a hand-off"
                if _altered(call):
                    message += ", which was not as prefill gave it."
                    yield Problem("reuse", "altered-handoff-unused", "router", message, request)
                else:
                    yield Problem("reuse", "handoff-unused", "engine", f"{message}.", request)

    def _leases(self, call: Call) -> Iterator[Problem]:
        for lease in call.leases:
            readers = [each for each in call.requests if each.arrival.lease == lease.name]
            sent = [leg for leg in call.legs_with(lease.name) if leg.forwarded]
            if len(sent) > 1 or sum(bool(each.arrival.prompt) for each in readers) > 1:
                if any(leg.trouble == "killed" for leg in sent) and not any(map(_read, readers[:-1])):
                    self._excuse("handoff-sent-again-after-a-kill")
                else:
                    sharing, party, cause = _why_shared(call, lease)
                    message = (
                        f"One lease was given to several requests, and the first release frees it. {cause}"
                    )
                    yield Problem("completion", f"lease-{sharing}", party, message, lease.holder)
            if lease.state == "expired":
                yield from self._expiry(call, lease, bool(readers))

    def _expiry(self, call: Call, lease: Lease, reached_decode: bool) -> Iterator[Problem]:
        """Where a fault or a hang-up hides a hand-off from the router or from decode, the timer is the
        designed way out."""
        replies = [leg for leg in call.legs if leg.role == "prefill" and leg.delivered]
        returned: set[object] = {leg.returned_hand_off.get("remote_request_id") for leg in replies} - {None}
        if not call.legs:  # the router has workers of its own, which get every hand-off from their engines
            returned = {each.arrival.lease for each in call.requests if each.arrival.lease} or {lease.name}
        was_returned = lease.name in returned
        legs, held = call.legs_with(lease.name), "Prefill held blocks until their lease expired."
        if not was_returned and call.fans_out and returned:
            message = f"{held} It leases blocks for each prompt and choice, and returns only one hand-off."
            yield Problem("leak", "unexplained-expiry-of-a-choice", "engine", message, lease.holder)
        elif any(leg.reply.streamed for leg in replies) and not was_returned:
            message = f"{held} The router asked prefill for a stream, which carries no hand-off."
            yield Problem("leak", "prefill-streamed", "router", message, lease.holder)
        elif not was_returned:
            self._excuse("handoff-never-reached-the-router")
        elif call.may_fail:
            self._excuse("lease-expired-after-a-fault")
        elif _altered(call):
            message = f"{held} The decode leg did not have the hand-off as prefill gave it."
            yield Problem("leak", "altered-handoff-expired", "router", message, lease.holder)
        elif reached_decode:
            message = f"{held} A decode engine had the hand-off, and did not release it."
            yield Problem("leak", "decode-kept-lease", "engine", message, lease.holder)
        else:
            how = "passed it to no decode engine"
            if any(not leg.reply.complete for leg in legs):
                how = "hung up on the decode leg before an engine had it"
            message = f"{held} The router had the hand-off, and {how}."
            yield Problem("leak", "handoff-dropped", "router", message, lease.holder)

    def _outcome(self, call: Call) -> Iterator[Problem]:
        stuck = [each for each in call.requests if not each.ended]
        if call.end == "no-progress" or not call.is_quiet:
            if call.waited_for_a_server or not call.is_quiet:
                message = "A server never answered its leg."
                yield Problem("progress", "leg-never-ends", "engine", message, next(iter(stuck), None))
            else:
                message = "The client's reply never came to an end, though the router waited for no server."
                yield Problem("progress", "no-answer", "router", message)
        elif call.end == "replied":
            if call.reply.answer.error and call.may_fail:
                self._excuse("failed-after-a-fault")
            elif not any(each.misread for each in call.requests) and (difference := _difference(call)):
                rule, message = difference
                if _only_relayed(call):
                    yield Problem("outcome", f"decode-gave-{rule}", "engine", message)
                else:
                    yield Problem("outcome", rule, "router", message)


def _read(request: EngineRequest) -> bool:
    return request.read_ns is not None


def _loaded(request: EngineRequest) -> bool:
    """The last token of a prompt is always computed again."""
    start = request.first_position
    return _read(request) and start is not None and start >= len(request.arrival.prompt) - 1


def _read_late(request: EngineRequest, lease: Lease) -> bool:
    return bool(request.read_ns and lease.released_ns and request.read_ns > lease.released_ns)


def _why_shared(call: Call, lease: Lease) -> tuple[str, Party, str]:
    legs = [leg for leg in call.legs_with(lease.name) if leg.forwarded]
    if len(legs) == 1 and legs[0].repeated:
        return "of-a-repeated-leg", "engine", "The leg was repeated on the way, and decode cannot tell."
    if len(legs) > 1 or not call.fans_out:
        return "sent-again", "router", "The router sent it again, after a decode worker had had it."
    return "of-another-choice", "engine", "Decode gives one hand-off to every prompt and choice of a call."


def _altered(call: Call) -> bool:
    given = [[leg.returned_hand_off.get(key) for key in _ADDRESS] for leg in call.legs]
    return any([leg.hand_off.get(key) for key in _ADDRESS] not in given for leg in call.legs if leg.hand_off)


def _difference(call: Call) -> tuple[str, str] | None:
    """The first way in which the reply is not what one server gives."""
    assert call.reference
    reply, reference = call.reply, call.reference
    got, expected = reply.answer, reference.answer
    if reply.status != reference.status or bool(got.error) != bool(expected.error):
        both = got.error or "HTTP 200", expected.error or "HTTP 200"
        return "other-status", "The client got {}. One server gives {}.".format(*both)
    if got.error:
        return None
    if reply.streamed != reference.streamed:
        return "other-form", f"The reply was {'' if reply.streamed else 'not '}a stream, unlike one server's."
    if reply.streamed and (expected.finishes.keys() - got.finishes.keys() or not reply.has_done_mark):
        return "cut-short", f"The stream stopped after {_texts(got)}, before its end and with no error."
    for rule, what, mine, theirs in (
        ("other-text", "the text", got.texts, expected.texts),
        ("other-finish", "the finish reasons", got.finishes, expected.finishes),
        ("other-usage", "the prompt and completion tokens", expected.usage and got.usage, expected.usage),
    ):
        if mine != theirs:
            return rule, f"The client got {what} {str(mine)[:200]}. One server gives {str(theirs)[:200]}."
    return None


def _only_relayed(call: Call) -> bool:
    """Whether decode was asked what the client asked, and the client was told what decode said."""
    leg = next((leg for leg in reversed(call.legs) if leg.role == "decode"), None)
    if not leg or _altered(call) or not _asks_the_same(call, leg):
        return False
    said, got = leg.reply, call.reply
    alike = (said.status, said.has_done_mark) == (got.status, got.has_done_mark)
    return leg.delivered and alike and said.answer == got.answer


def _asks_the_same(call: Call, leg: Leg) -> bool:
    defaults = {"n": 1, "stream": False}
    return all(
        call.body.get(key, defaults.get(key)) == leg.body.get(key, defaults.get(key))
        for key in {*call.body, *_DECISIVE}
    )


def _texts(answer: Answer) -> str:
    return ", ".join(repr(text.strip()[:40]) for text in answer.texts.values()) or "no text"
