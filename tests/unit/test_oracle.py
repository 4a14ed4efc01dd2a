"""The simulator's `output` and `experts` checks, on spelled-out records."""

import pytest

from cluster.check.oracle import check_record
from cluster.protocol.results import RequestRecord
from cluster.protocol.tags import extend_stamps
from cluster.protocol.tokens import expert_rows
from cluster.protocol.workload import WorkItem
from tests.support.stations import FULL, layout_of, reference, text

LAYOUT = layout_of((FULL,), expert_shape=(2, 2), num_experts=8)
PROMPT = text(6)
OUTPUT = reference(PROMPT, 4)


def rows(tokens):
    stamps = []
    extend_stamps(stamps, tokens)
    return [expert_rows([stamp], LAYOUT) for stamp in stamps]


ROWS = rows([*PROMPT, *OUTPUT])


def judged(tokens, experts=(), experts_from=None):
    record = RequestRecord(request=7, index=7, pass_number=0, prompt_tokens=6, arrival_ns=0, tokens=tokens)
    record.experts += b"".join(experts)
    violation = check_record(record, WorkItem(prompt=PROMPT, max_tokens=4, experts_from=experts_from), LAYOUT)
    return violation and (violation.check, violation.request, violation.position)


@pytest.mark.parametrize("count", range(5))
def test_the_reference_output_passes_and_so_does_any_prefix_of_it(count):
    assert judged(OUTPUT[:count]) is None


@pytest.mark.parametrize("place", range(4))
def test_the_first_wrong_token_is_named(place):
    assert judged([*OUTPUT[:place], *[99] * (4 - place)]) == ("output", 7, 6 + place)


@pytest.mark.parametrize("first", [0, 4, 6])
def test_rows_run_from_the_position_asked_for_to_the_last_token_that_was_run(first):
    assert judged(OUTPUT, ROWS[first:9], first) is None
    assert judged(OUTPUT[:1], ROWS[first:6], first) is None
    assert judged([], [], first) is None


@pytest.mark.parametrize(
    ("experts", "position"),
    [
        pytest.param([], 2, id="none"),
        pytest.param(ROWS[2:8], 8, id="the last is missing"),
        pytest.param(ROWS[2:10], 9, id="one for the last sampled token"),
        pytest.param(ROWS[0:9], 2, id="from too early"),
        pytest.param([*ROWS[2:4], bytes(8), *ROWS[5:9]], 4, id="zeros for a cached token"),
        pytest.param(rows([1, *PROMPT[1:], *OUTPUT])[2:9], 2, id="another prefix's"),
    ],
)
def test_the_first_wrong_missing_or_surplus_row_is_named(experts, position):
    assert judged(OUTPUT, experts, 2) == ("experts", 7, position)
