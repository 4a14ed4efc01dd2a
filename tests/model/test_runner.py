"""The paged model against the plain reference, in every kind of group."""

import itertools
import math

import pytest
import torch

from cluster.check.output import check_experts, check_output
from cluster.model.tag_reader import TagReader
from cluster.protocol import tags
from cluster.protocol.layout import NO_BLOCK, Group
from cluster.protocol.workload import GREEDY
from tests.support.paging import Paged, random_tokens

EXACT = 2e-4
GROUPS = (Group("ring", 5), Group("full"), Group("private_window", 7), Group("window", 6))
SUBSETS = [subset for size in range(1, 5) for subset in itertools.combinations(GROUPS, size)]
NARROWEST = (Group("window", 1), Group("private_window", 1), Group("ring", 1))
each_group = pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.kind)


def kinds(groups):
    return "+".join(f"{group.kind}{group.window}" for group in groups)


@pytest.mark.parametrize("groups", [*SUBSETS, NARROWEST], ids=kinds)
@pytest.mark.parametrize(("block_size", "chunk"), [(2, 3), (3, 11), (4, 100)])
def test_any_chunking_of_a_mixed_batch_gives_the_reference_output(groups, block_size, chunk):
    paged = Paged("tiny-hybrid", block_size, groups=groups)
    prompts = [random_tokens(length, seed=length) for length in (1, 13, 14, 70)]
    for prompt, record in zip(prompts, paged.generate(prompts, 7, chunk), strict=True):
        assert paged.error(prompt, record.tokens, record.logprobs) < EXACT


@pytest.mark.parametrize("model", ["tiny-dense", "tiny-hybrid", "tiny-moe"])
def test_a_built_in_model_gives_varied_output_that_matches_the_reference(model):
    paged = Paged(model, block_size=16)
    prompts = [random_tokens(300, seed) for seed in range(2)]
    records = paged.generate(prompts, 40, chunk=170)
    assert records[0].tokens != records[1].tokens
    for prompt, record in zip(prompts, records, strict=True):
        assert len(set(record.tokens)) > 20
        assert paged.error(prompt, record.tokens, record.logprobs) < EXACT


@pytest.mark.parametrize("model", ["tiny-hybrid", "tiny-moe"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_within_its_tolerance(model, dtype):
    routed = model == "tiny-moe"
    paged = Paged(model, dtype=dtype)
    prompt = random_tokens(60)
    (record,) = paged.generate([prompt], 20, chunk=25, experts=routed)
    scores = paged.reference.score(prompt, record.tokens, record.experts)
    assert check_output(record, scores, GREEDY, dtype) is None
    assert not routed or check_experts(record, scores, 0, dtype) is None


@pytest.mark.parametrize("groups", [*SUBSETS, NARROWEST], ids=kinds)
@pytest.mark.parametrize("hit", [0, 4, 12, 32])
def test_a_replay_rebuilds_the_private_groups_and_leaves_shared_blocks_alone(groups, hit):
    paged = Paged("tiny-hybrid", groups=groups)
    prompt = random_tokens(hit + 2)
    first = paged.tables(len(prompt))
    paged.runner.forward([paged.piece(prompt, 0, first)])
    shared = [
        table[: hit // 4] if group.cacheable else () for group, table in zip(groups, first, strict=True)
    ]
    second = [head + own[len(head) :] for head, own in zip(shared, paged.tables(len(prompt)), strict=True)]
    blocks = list(itertools.chain(*shared))
    before = paged.pool[blocks]

    piece = paged.piece(prompt, hit, second)
    paged.runner.replay([piece])
    for group, table in zip(groups, piece.tables, strict=True):
        if not group.cacheable:
            found = paged.runner.read_tags([block for block in table if block != NO_BLOCK])()
            written = sorted(tags.position_of(tag) for tag in itertools.chain(*found) if tag)
            assert written == list(range(max(0, hit - group.window + 1), hit))
    (result,) = paged.runner.forward([piece])
    assert paged.error(prompt, result.tokens, result.logprobs) < EXACT
    assert torch.equal(paged.pool[blocks], before)


@pytest.mark.parametrize("drafts", [2, 6])
def test_rejected_drafts_leave_no_trace_over_many_laps_of_the_ring(drafts):
    paged = Paged("tiny-hybrid", block_size=2, groups=GROUPS, draft_tokens=drafts)
    prompt = random_tokens(9)
    (plain,) = paged.generate([prompt], 50)
    tables = paged.tables(70)
    paged.runner.forward([paged.piece(prompt[:-1], 0, tables, samples=0)])
    output, logprobs = [], []
    for right in itertools.islice(itertools.cycle([0, 2, 1]), 20):
        known = prompt + output
        guesses = plain.tokens[len(output) :][:right] + [255] * (drafts - right)
        (result,) = paged.runner.forward([paged.piece(known + guesses, len(known) - 1, tables, drafts + 1)])
        assert len(result.tokens) == drafts + 1
        output += result.tokens[: right + 1]
        logprobs += result.logprobs[: right + 1]
    assert paged.error(prompt, output, logprobs) < EXACT


def test_each_slot_gets_the_tag_of_its_group_and_tokens():
    paged = Paged("tiny-hybrid", groups=(Group("full"), Group("ring", 5)))
    full, ring = tables = paged.tables(10)
    piece = paged.piece(random_tokens(10), 0, tables)
    before = paged.runner.read_tags([full[0], 0])
    paged.runner.forward([piece])

    def expected(group, positions):
        return [piece.stamps[position] | tags.group_bits(group) for position in positions]

    assert before() == [[tags.ZERO] * 4, [tags.POISON] * 4]
    assert paged.runner.read_tags(full[1:])() == [expected(0, range(4, 8)), [*expected(0, (8, 9)), 0, 0]]
    assert paged.runner.read_tags(ring)() == [expected(1, (8, 9, 2, 3)), expected(1, range(4, 8))]


def test_no_tag_is_written_when_checks_are_off():
    paged = Paged("tiny-dense")
    piece = paged.piece(random_tokens(4), 0, paged.tables(4))
    piece.stamps = None
    paged.runner.forward([piece])
    assert paged.runner.read_tags(piece.tables[0])() == [[tags.ZERO] * 4]


def test_copied_pages_carry_a_request_to_another_pool():
    source, target = Paged("tiny-hybrid", groups=GROUPS), Paged("tiny-hybrid", groups=GROUPS)
    prompt = random_tokens(23)
    target.allocate(5)
    here, there = source.tables(23), target.tables(23)
    source.runner.forward([source.piece(prompt[:-1], 0, here, samples=0)])
    sent, received = list(itertools.chain(*here)), list(itertools.chain(*there))
    target.pool[received] = source.pool[sent]
    assert target.runner.read_tags(received)() == source.runner.read_tags(sent)()
    (result,) = target.runner.forward([target.piece(prompt, 22, there)])
    assert target.error(prompt, result.tokens, result.logprobs) < EXACT


@each_group
@pytest.mark.parametrize("length", [1, 6])
def test_a_block_that_was_not_zeroed_spoils_its_own_request_and_no_other(group, length):
    paged = Paged("tiny-hybrid", groups=(group,))
    prompt = random_tokens(length)
    spoiled, clean = paged.tables(length), paged.tables(length)
    paged.pool[spoiled[0][-1]] = 0xFF
    bad, good = paged.runner.forward([paged.piece(prompt, 0, spoiled), paged.piece(prompt, 0, clean)])
    assert math.isnan(bad.logprobs[0])
    assert 0 <= bad.tokens[0] < paged.layout.vocab_size
    assert paged.error(prompt, good.tokens, good.logprobs) < EXACT


@pytest.mark.parametrize("new_tokens", [1, 6])
def test_padding_reads_no_block_beyond_a_requests_own_tokens(new_tokens):
    paged = Paged("tiny-dense")
    prompts, pieces = [random_tokens(7), random_tokens(19)], []
    for prompt in prompts:
        tables = (paged.tables(len(prompt))[0] + (0, 0, 0),)
        start = len(prompt) - new_tokens
        paged.runner.forward([paged.piece(prompt[:start], 0, tables, samples=0)])
        pieces.append(paged.piece(prompt, start, tables))
    for prompt, result in zip(prompts, paged.runner.forward(pieces), strict=True):
        assert paged.error(prompt, result.tokens, result.logprobs) < EXACT


def test_only_the_requests_that_ask_get_their_experts():
    paged = Paged("tiny-moe")
    prompt = random_tokens(9)
    pieces = [paged.piece(prompt, 0, paged.tables(9), experts=asks) for asks in (False, True)]
    without, with_rows = paged.runner.forward(pieces)
    assert without.experts == b""
    assert len(with_rows.experts) == 9 * math.prod(paged.layout.expert_shape) * 2
    assert without.tokens == with_rows.tokens


def test_a_tag_that_changes_behind_the_readers_back_is_read_and_so_is_its_return():
    pool = torch.full((3, 2), tags.POISON)
    reader = TagReader(pool)
    for value in 7, tags.POISON, 7:
        pool[1, 0] = value
        assert reader.read([1, 2, 1])() == pool[[1, 2, 1]].tolist()
