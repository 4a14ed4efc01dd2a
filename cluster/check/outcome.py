"""`outcome`: each attempt ends once, with no token twice or missing, and never as a success after an abort
or error reached it. Whether a failure has a cause is for `causes`; whether it ends at all, for `progress`."""

from dataclasses import dataclass

from cluster.check.causes import Causes
from cluster.protocol.messages import Output, Request
from cluster.protocol.results import Violation


@dataclass(slots=True)
class AttemptState:
    request: Request
    tokens: int
    last_token: int | None = None
    doomed: str | None = None  # the fault that must keep it from succeeding


class OutcomeCheck:
    def __init__(self, causes: Causes, max_context: int) -> None:
        self._causes, self._max_context = causes, max_context
        self._open: dict[int, AttemptState] = {}
        self._by_request: dict[int, AttemptState] = {}
        self._sessions: set[int] = set()  # only these can outgrow the context, also in a retry with no pieces

    def submitted(self, request: Request) -> None:
        if request.pieces:
            self._sessions.add(request.id)
        if earlier := self._by_request.get(request.id):  # its worker died
            del self._open[earlier.request.attempt]
        self._open[request.attempt] = self._by_request[request.id] = AttemptState(
            request, len(request.output)
        )

    def doom(self, request: int, fault: str) -> None:
        """The fault was delivered to the worker while the request was live there."""
        if attempt := self._by_request.get(request):
            attempt.doomed = fault

    def output(self, output: Output, worker: str, now_ns: int) -> Violation | None:
        attempt = self._open.get(output.attempt)
        if attempt is None:
            return Violation(
                "outcome",
                f"output for attempt {output.attempt}, which has ended",
                None,
                worker,
                rule="output-after-end",
            )
        request = attempt.request
        if output.tokens and attempt.last_token is None:
            self._causes.has_its_kv(request.id, now_ns)
        most = request.max_tokens
        if request.id in self._sessions:
            most = min(most, max(0, self._max_context - len(request.prompt)))
        problem = _problem(attempt, output, most)
        if output.finish:
            del self._open[output.attempt], self._by_request[request.id]
            if output.finish == "handoff":
                self._causes.handed_off(request.id, now_ns)
            elif output.finish == "error":
                self._causes.saw(
                    "failure", request.id, worker, f"request {request.id} failed ({output.error})", now_ns
                )
            elif output.finish == "abort":
                self._causes.saw(
                    "abort", request.id, worker, f"request {request.id} ended as aborted", now_ns
                )
        if problem is None:
            return None
        return Violation("outcome", f"request {request.id} {problem[1]}", request.id, worker, rule=problem[0])


def _problem(attempt: AttemptState, output: Output, most: int) -> tuple[str, str] | None:
    """The rule that it breaks, and how, if it may have `most` tokens."""
    request = attempt.request
    if output.offset != attempt.tokens:
        return (
            "tokens-out-of-order",
            f"continues at output token {output.offset}, but {attempt.tokens} have come",
        )
    for token in output.tokens:
        if attempt.last_token in request.stop_tokens or attempt.tokens == most:
            return "past-its-end", "goes on past its end"
        attempt.tokens += 1
        attempt.last_token = token
    if attempt.doomed and output.finish in ("stop", "length", "handoff"):
        return (
            "success-after-abort",
            f"ended as a success ({output.finish}) after an injected {attempt.doomed}",
        )
    if output.finish == "length" and attempt.tokens < most:
        return "ended-early", f"ended by length after {attempt.tokens} of {most} tokens"
    if output.finish == "stop" and attempt.last_token not in request.stop_tokens:
        return "ended-early", "stopped without a stop token"
    return None
