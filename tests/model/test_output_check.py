"""The `output` and `experts` checks notice real damage, and raise no alarm at a near-tie."""

import math
from array import array

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from cluster.check.output import check_experts, check_output
from cluster.protocol import tags
from cluster.protocol.results import RequestRecord
from cluster.protocol.scores import Scores, TokenScore
from cluster.protocol.workload import GREEDY, Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.paging import Paged, random_tokens

PROMPT = random_tokens(30)
ROW = 4  # tiny-moe routes two layers to two experts each


def record_of(tokens, logprobs):
    return RequestRecord(
        request=3, index=3, pass_number=0, prompt_tokens=len(PROMPT), arrival_ns=0,
        tokens=list(tokens), logprobs=list(logprobs), workers=["prefill-0", "decode-0"],
    )  # fmt: skip


def output_violation(paged, record):
    return check_output(record, paged.reference.score(PROMPT, record.tokens), GREEDY, "float32")


def experts_violation(paged, record, rows, first=0):
    return check_experts(
        record, paged.reference.score(PROMPT, record.tokens, rows.tobytes()), first, "float32"
    )


@pytest.mark.parametrize("group", range(4))
@pytest.mark.parametrize("damage", [None, "corrupt", "zero"])
def test_one_damaged_slot_or_zeroed_block_is_noticed_in_every_group(group, damage):
    paged = Paged("tiny-hybrid")
    tables = paged.tables(len(PROMPT))
    paged.runner.forward([paged.piece(PROMPT[:-1], 0, tables, samples=0)])
    block = tables[group][6 % len(tables[group])]  # positions 24 to 27
    if damage == "corrupt":
        paged.runner.corrupt(block, 2)
        assert [tag == tags.DAMAGED for tag in paged.runner.read_tags([block])()[0]] == [0, 0, 1, 0]
    elif damage == "zero":
        paged.runner.zero([block])
    (result,) = paged.runner.forward([paged.piece(PROMPT, len(PROMPT) - 1, tables)])
    violation = output_violation(paged, record_of(result.tokens, result.logprobs))
    assert math.isfinite(result.logprobs[0])
    if damage:
        assert (violation.check, violation.request, violation.worker) == ("output", 3, "decode-0")
        assert violation.position == len(PROMPT)
    else:
        assert violation is None


@pytest.mark.parametrize(
    ("sampling", "logprob", "score", "cause"),
    [
        (GREEDY, -1.0, TokenScore(-1.0, 9, -0.9995), None),
        (GREEDY, -1.0, TokenScore(-1.0, 9, -0.9), "prefers 9"),
        (GREEDY, -1.1, TokenScore(-1.0, 5, -1.0), "log-probability -1.1"),
        (GREEDY, math.nan, TokenScore(-1.0, 5, -1.0), "log-probability nan"),
        (Sampling(0.7), -4.0, TokenScore(-4.0, 9, -0.1), None),
        (Sampling(0.7), -4.1, TokenScore(-4.0, 9, -0.1), "log-probability -4.1"),
    ],
)
def test_a_token_must_be_near_the_best_unless_sampled_and_agree_in_log_probability(
    sampling, logprob, score, cause
):
    violation = check_output(record_of([5], [logprob]), Scores([score], []), sampling, "float32")
    assert cause in violation.message if cause else violation is None


def test_a_token_without_its_log_probability_is_a_violation():
    scores = Scores([TokenScore(-1.0, 5, -1.0)], [])
    assert "0 log-probabilities" in check_output(record_of([5], []), scores, GREEDY, "float32").message


def test_a_request_that_was_aborted_before_any_token_passes():
    assert output_violation(Paged("tiny-dense"), record_of([], [])) is None


@pytest.fixture(scope="module")
def routed():
    paged = Paged("tiny-moe")
    return paged, paged.generate([PROMPT], 5, experts=True)[0]


@pytest.mark.parametrize("first", [0, 7, 30, 34])
def test_true_rows_pass_from_any_first_position(routed, first):
    paged, record = routed
    assert experts_violation(paged, record, array("h", record.experts)[first * ROW :], first) is None


@pytest.mark.parametrize("wrong", ["unchosen", "twice", "negative", "too high"])
def test_one_wrong_expert_is_named_with_its_position_and_layer(routed, wrong):
    paged, record = routed
    rows, at = array("h", record.experts), 12 * ROW + 2
    unchosen = min(set(range(8)) - set(rows[at : at + 2]))
    rows[at + 1] = {"unchosen": unchosen, "twice": rows[at], "negative": -1, "too high": 8}[wrong]
    violation = experts_violation(paged, record, rows[5 * ROW :], first=5)
    assert (violation.check, violation.position) == ("experts", 12)
    assert "routed layer 1" in violation.message


@pytest.mark.parametrize("count", [0, 33, 35])
def test_a_row_too_few_or_too_many_is_a_violation(routed, count):
    paged, record = routed
    rows = (array("h", record.experts) * 2)[: count * ROW]
    assert (
        f"{count} rows of experts from position 0, not 34" in experts_violation(paged, record, rows).message
    )


def test_a_near_tie_of_experts_that_goes_the_other_way_raises_no_alarm(tmp_path):
    runs = []
    for sign in (1, -1):  # two models that differ by rounding alone, and so rank two experts differently
        folder = tmp_path / str(sign)
        write_checkpoint(folder, "mixtral", num_hidden_layers=1, num_local_experts=2, num_experts_per_tok=1)
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        router = tensors["model.layers.0.block_sparse_moe.gate.weight"]
        router[1] = router[0] + sign * 2e-6 * torch.ones(48)
        save_file(tensors, folder / "model.safetensors")
        runs.append(Paged(folder))
    (record,) = runs[0].generate([PROMPT], 4, experts=True)
    other = runs[1]
    assert other.error(PROMPT, record.tokens, record.logprobs) > 0.05

    assert output_violation(other, record) is None
    assert experts_violation(other, record, array("h", record.experts)) is None
    # With the rows recorded, the reference follows them and needs no slack.
    scores = other.reference.score(PROMPT, record.tokens, record.experts)
    assert check_output(record, scores, GREEDY, "float32") is None
    off = replace(record, logprobs=[logprob - 0.01 for logprob in record.logprobs])
    assert check_output(off, scores, GREEDY, "float32").check == "output"
