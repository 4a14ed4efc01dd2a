"""The `output` and `experts` checks, against the tokens that a model without weights must give."""

from cluster.protocol.layout import Layout
from cluster.protocol.results import RequestRecord, Violation
from cluster.protocol.tags import as_seen, extend_stamps
from cluster.protocol.tokens import expert_rows, logprob_of, next_token
from cluster.protocol.workload import WorkItem


def check_logprobs(record: RequestRecord) -> Violation | None:
    if record.logprobs == list(map(logprob_of, record.tokens)):
        return None
    message = f"the log-probabilities of request {record.request} are not those of its tokens"
    return Violation("output", message, record.request, rule="wrong-logprobs")


def check_record(
    record: RequestRecord, item: WorkItem, layout: Layout, draws: bool = False
) -> Violation | None:
    """`draws` says whether the subject's tokens depend on a sampling seed."""
    seed = item.sampling.drawn_with if draws else None
    previous = item.prompt[len(item.prompt) - 1]
    for position, token in enumerate(record.tokens, record.prompt_tokens):
        if token != (expected := next_token(previous, position, seed)):
            message = f"request {record.request} gave token {token} at position {position}, not {expected}"
            return Violation("output", message, record.request, position=position, rule="wrong-token")
        previous = token
    if item.experts_from is None:
        return None
    stamps: list[int] = []
    computed = [*as_seen(item.prompt, item.images), *record.tokens[:-1]] if record.tokens else []
    extend_stamps(stamps, computed, namespace=item.tenant.namespace)
    rows = [expert_rows([stamp], layout) for stamp in stamps[item.experts_from :]]
    if record.experts == b"".join(rows):
        return None
    size = len(expert_rows([0], layout))
    wrong = next(
        (n for n, row in enumerate(rows) if record.experts[n * size : (n + 1) * size] != row), len(rows)
    )
    message = (
        f"request {record.request} has wrong or missing experts at position {item.experts_from + wrong} "
        f"({len(record.experts) // size} rows came, {len(rows)} are due)"
    )
    rule = "wrong-rows" if len(record.experts) == size * len(rows) else "wrong-count-of-rows"
    return Violation("experts", message, record.request, position=item.experts_from + wrong, rule=rule)
