"""The `output` and `experts` checks of a live run: what a request returned, against the reference's scores.

The reference follows the request's own tokens and experts, so a near-tie that went the other way does not
make what comes after it look wrong. Whether a sampled token is the one its seed gives is not checked.
"""

from cluster.protocol.results import Check, RequestRecord, Violation
from cluster.protocol.scores import TOLERANCES, Scores
from cluster.protocol.workload import Sampling


def check_output(record: RequestRecord, scores: Scores, sampling: Sampling, dtype: str) -> Violation | None:
    """The first token that is wrong. Each comparison is written so that a NaN fails it."""
    if len(record.logprobs) != len(record.tokens):
        message = f"it has {len(record.tokens)} tokens but {len(record.logprobs)} log-probabilities"
        return _violation("output", record, None, message)
    for index, (token, logprob, score) in enumerate(
        zip(record.tokens, record.logprobs, scores.tokens, strict=True)
    ):
        # The slack is that of all near-ties swapped at once; some of them alone can move it further.
        tolerance = TOLERANCES[dtype].logprob + 2 * score.slack
        behind = score.best_logprob - score.logprob
        if not sampling.temperature and not behind <= tolerance:
            found = f"is {token}, but the reference prefers {score.best_token} by {behind:.4g}"
        elif not abs(logprob - score.logprob) <= tolerance:
            found = (
                f"({token}) has log-probability {logprob:.4f}, but the reference gives {score.logprob:.4f}"
            )
        else:
            continue
        message = f"output token {index} {found} (tolerance {tolerance:.3g})"
        return _violation("output", record, record.prompt_tokens + index, message)
    return None


def check_experts(record: RequestRecord, scores: Scores, experts_from: int, dtype: str) -> Violation | None:
    """There is a row for each token run from `experts_from` on, and each names the reference's top-k."""
    if not record.tokens:
        return None
    expected = max(0, record.prompt_tokens + len(record.tokens) - 1 - experts_from)
    if len(scores.rows) != expected:
        message = f"it has {len(scores.rows)} rows of experts from position {experts_from}, not {expected}"
        return _violation("experts", record, None, message)
    tolerance = TOLERANCES[dtype].router_logit
    for position, row in enumerate(scores.rows, experts_from):
        if not row.gap <= tolerance:
            message = (
                f"at position {position}, routed layer {row.layer} names an expert whose router logit is "
                f"{row.gap:.4g} below the reference's top-k (tolerance {tolerance:.3g})"
            )
            return _violation("experts", record, position, message)
    return None


def _violation(check: Check, record: RequestRecord, position: int | None, message: str) -> Violation:
    worker = record.workers[-1] if record.workers else None
    return Violation(check, f"request {record.request}: {message}", record.request, worker, position=position)
