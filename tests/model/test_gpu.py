"""The model on one GPU, with no Ray."""

import math

import pytest
import torch

from cluster.check.output import check_experts, check_output
from cluster.protocol import tags
from cluster.protocol.workload import GREEDY, Sampling
from tests.support.paging import Paged, random_tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICE = "cuda"


@pytest.mark.parametrize("model", ["tiny-hybrid", "tiny-moe"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_batch_on_the_gpu_matches_the_reference(model, dtype):
    routed = model == "tiny-moe"
    paged = Paged(model, block_size=16, device=DEVICE, dtype=dtype)
    prompts = [random_tokens(length, seed=length) for length in (3, 70, 200)]
    for prompt, record in zip(prompts, paged.generate(prompts, 20, chunk=90, experts=routed), strict=True):
        scores = paged.reference.score(prompt, record.tokens, record.experts)
        assert check_output(record, scores, GREEDY, dtype) is None
        assert not routed or check_experts(record, scores, 0, dtype) is None


def test_a_replay_on_the_gpu_rebuilds_the_private_groups():
    paged, prompt = Paged("tiny-hybrid", device=DEVICE), random_tokens(65)
    first = paged.tables(65)
    paged.runner.forward([paged.piece(prompt[:64], 0, first, samples=0)])
    piece = paged.piece(prompt, 64, first[:2] + paged.tables(65)[2:])
    paged.runner.replay([piece])
    (result,) = paged.runner.forward([piece])
    assert paged.error(prompt, result.tokens, result.logprobs) < 1e-3


@pytest.mark.parametrize("length", [1, 6])
def test_poison_shows_in_the_tags_and_the_output_on_the_gpu(length):
    paged = Paged("tiny-dense", block_size=8, device=DEVICE)
    piece = paged.piece(random_tokens(length), 0, ((0,),))
    (result,) = paged.runner.forward([piece])
    written = [stamp | tags.group_bits(0) for stamp in piece.stamps]
    assert paged.runner.read_tags([0])() == [written + [tags.POISON] * (8 - length)]
    assert math.isnan(result.logprobs[0])


def test_a_seed_gives_the_same_tokens_on_the_gpu_as_on_the_cpu():
    on_cpu, on_gpu = (
        Paged("tiny-dense", device=device).generate([random_tokens(20)], 16, sampling=Sampling(0.8, 0.9, 3))[
            0
        ]
        for device in ("cpu", DEVICE)
    )
    assert on_gpu.tokens == on_cpu.tokens
