"""The model on one GPU, with no Ray."""

import math
from importlib.util import find_spec

import pytest
import torch

from cluster.check.output import check_experts, check_output
from cluster.cli.benchmarks.in_process import run_in_process
from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.model.runner import ModelRunner
from cluster.model.triton_attention import TritonKernels
from cluster.protocol import tags
from cluster.protocol.workload import GREEDY, Sampling
from cluster.runtime.live.verdict import check_against_reference
from cluster.transport.pool import PageBuffer
from tests.support.paging import Paged, random_tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICE = "cuda"


@pytest.mark.parametrize("model", ["tiny-hybrid", "tiny-moe", "tiny-mamba"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_batch_on_the_gpu_matches_the_reference(model, dtype):
    routed = model == "tiny-moe"
    paged = Paged(model, block_size=16, device=DEVICE, dtype=dtype)
    assert not (paged.runner.notices and find_spec("triton")), paged.runner.notices
    prompts = [random_tokens(length, seed=length) for length in (3, 70, 200)]
    for prompt, record in zip(prompts, paged.generate(prompts, 20, chunk=90, experts=routed), strict=True):
        scores = paged.reference.score(prompt, record.tokens, record.experts)
        assert check_output(record, scores, GREEDY, dtype) is None
        assert not routed or check_experts(record, scores, 0, dtype) is None


def test_a_replay_on_the_gpu_rebuilds_the_private_groups():
    paged, prompt = Paged("tiny-hybrid", block_size=16, device=DEVICE), random_tokens(65)
    first = paged.tables(65)
    paged.runner.forward([paged.piece(prompt[:64], 0, first, samples=0)])
    piece = paged.piece(prompt, 64, first[:2] + paged.tables(65)[2:])
    paged.runner.replay([piece])
    (result,) = paged.runner.forward([piece])
    assert paged.error(prompt, result.tokens, result.logprobs) < 1e-3


@pytest.mark.parametrize("length", [1, 6])
def test_poison_shows_in_the_tags_and_the_output_on_the_gpu(length):
    paged = Paged("tiny-dense", block_size=16, device=DEVICE)
    piece = paged.piece(random_tokens(length), 0, ((0,),))
    (result,) = paged.runner.forward([piece])
    written = [stamp | tags.group_bits(0) for stamp in piece.stamps]
    assert paged.runner.read_tags([0])() == [written + [tags.POISON] * (16 - length)]
    assert math.isnan(result.logprobs[0])


def test_warming_up_leaves_the_pool_poisoned():
    assert Paged("tiny-hybrid", block_size=16, device=DEVICE).pool.cpu().unique().tolist() == [0xFF]


def test_the_whole_engine_passes_its_checks_on_the_gpu():
    settings = ["workers={colocated: 1}", "faults=[]", "workload.passes=1", "workload.synthetic.requests=6"]
    experiment = prepare(load_config("demo", settings))
    pool = PageBuffer.allocate(experiment.config.engine.blocks, experiment.layout.page_bytes, DEVICE)
    records = run_in_process(experiment, ModelRunner(experiment.config, experiment.info, pool.pages), pool)
    assert len(records) == 6 and not list(check_against_reference(experiment, records))


def test_torch_takes_over_with_a_notice_if_triton_does_not_build(monkeypatch):
    def no_compiler(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(TritonKernels, "_compile", no_compiler)
    paged, prompt = Paged("tiny-hybrid", block_size=16, device=DEVICE), random_tokens(70)
    (notice,) = paged.runner.notices
    assert notice.startswith("the Triton kernels did not build, so the model ran more slowly: ")
    (record,) = paged.generate([prompt], 5, chunk=40)
    assert paged.error(prompt, record.tokens, record.logprobs) < 1e-3


def test_a_seed_gives_the_same_tokens_on_the_gpu_as_on_the_cpu():
    on_cpu, on_gpu = (
        Paged("tiny-dense", block_size=16, device=device).generate(
            [random_tokens(20)], 16, sampling=Sampling(0.8, 0.9, 3)
        )[0]
        for device in ("cpu", DEVICE)
    )
    assert on_gpu.tokens == on_cpu.tokens
