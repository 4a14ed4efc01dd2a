"""Judges the outputs of a live run against the reference."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cluster.check.oracle import check_record
from cluster.check.output import check_experts, check_output
from cluster.driver.experiment import Experiment
from cluster.driver.replies import as_sent
from cluster.protocol.results import RequestRecord, Violation
from cluster.protocol.workload import WorkItem
from cluster.subjects.registry import contract_for

if TYPE_CHECKING:
    from cluster.model.reference import Reference


def check_against_reference(experiment: Experiment, records: Sequence[RequestRecord]) -> Iterator[Violation]:
    contract = contract_for(experiment.config)
    if not contract.runs_the_model:
        for record in records:
            item = as_sent(experiment.items[record.index], record)
            if violation := check_record(record, item, experiment.layout, contract.draws_tokens):
                yield violation
        return
    from cluster.model.reference import Reference  # a run without checks should not wait for torch

    dtype = experiment.info.dtype
    reference = Reference(experiment.config, experiment.info)
    # The passes of one request come together, so that the reference remembers an output that it has scored.
    for record in sorted(records, key=lambda record: record.index):
        if violation := judge(reference, record, as_sent(experiment.items[record.index], record), dtype):
            yield violation


def judge(reference: "Reference", record: RequestRecord, item: WorkItem, dtype: str) -> Violation | None:
    scores = reference.score(item.prompt, record.tokens, record.experts, item.sampling)
    violation = None
    if item.experts_from is not None:  # first, since wrong rows spoil the scores too
        violation = check_experts(record, scores, item.experts_from, dtype)
    return violation or check_output(record, scores, item.sampling, dtype)
