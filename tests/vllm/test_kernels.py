"""The fast kernels against Triton's interpreter, on every launch of a real run."""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from cluster.standins.device import kernels
from cluster.subjects.vllm.model.fast_kernels import DRAFT_KERNELS, FAST_KERNELS, _run
from tests.support.vllm import needs_vllm, release, run

pytestmark = needs_vllm

HYBRID = (
    "groups=[{kind: full}, {kind: window, window: 6}]",
    "vllm.mixed_precision=true",
    "engine={block_size: 4, blocks: 40, max_batched_tokens: 9, max_seqs: 3}",
    "workload={synthetic: {requests: 3, prompt_tokens: [5, 14], output_tokens: 3}}",
    "workers={colocated: 1}",
)


def memory_of(objects):
    import torch

    tensors = [each for each in objects if issubclass(type(each), torch.Tensor) and each.is_cpu]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
    return [torch.tensor([], dtype=torch.uint8).set_(each).numpy() for each in storages.values()]


def compare_kernels(monkeypatch, settings, only=None):
    """The kernels that changed memory in such a run, and those that differed from the interpreter."""
    run("vllm", *settings)
    # An earlier run's tensor may view memory that has since been freed, so none of them is written to.
    earlier = {id(each): each for each in gc.get_objects()}
    from triton.runtime.interpreter import InterpretedFunction

    fast, engine, changed, differing = InterpretedFunction.run, [], set(), set()

    def both(kernel, *arguments, **keywords):
        if only and kernel.fn.__name__ not in only:
            return fast(kernel, *arguments, **keywords)
        if not engine:  # kernels follow raw pointers, so their arguments are not all that they touch
            engine.extend(memory_of(each for each in gc.get_objects() if id(each) not in earlier))
        memory = engine + memory_of([*arguments, *keywords.values()])
        before = [each.copy() for each in memory]
        fast.__wrapped__(kernel, *arguments, **keywords)
        expected = [each.tobytes() for each in memory]
        for each, old in zip(memory, before, strict=True):
            each[:] = old
        fast(kernel, *arguments, **keywords)
        if expected != [each.tobytes() for each in before]:
            changed.add(kernel.fn.__name__)
        if expected != [each.tobytes() for each in memory]:
            differing.add(kernel.fn.__name__)

    monkeypatch.setattr(InterpretedFunction, "run", both)
    assert run("vllm", *settings).violations == []
    return changed, differing


def in_this_release(kernels):
    modules = [module for name, module in sys.modules.items() if name.startswith("vllm.v1.worker.")]
    return {name for name in kernels if any(name in vars(module) for module in modules)}


def test_each_fast_kernel_leaves_memory_exactly_as_the_interpreter_does(monkeypatch):
    changed, differing = compare_kernels(monkeypatch, HYBRID)
    assert differing == set()
    assert changed == in_this_release(FAST_KERNELS)


def test_the_kernels_that_move_mamba_states_do_too(monkeypatch):
    if release() < 35:
        pytest.skip("Mamba layers need vLLM 0.35")
    changed, differing = compare_kernels(monkeypatch, ("model=tiny-mamba", *HYBRID[2:]))
    assert differing == set()
    assert {"precopy_mamba_align_fused_kernel", "preprocess_mamba_align_fused_kernel"} <= changed


def test_the_kernels_that_verify_drafts_do_too(monkeypatch):
    if release() < 33:
        pytest.skip("drafts need vLLM 0.33")
    workload = "workload={synthetic: {requests: 2, prompt_tokens: [5, 9], output_tokens: 7}}"
    settings = (*HYBRID[2:], workload, "engine.draft_tokens=2")
    changed, differing = compare_kernels(monkeypatch, settings, only=DRAFT_KERNELS)
    assert differing == set()
    assert changed == in_this_release(DRAFT_KERNELS)


@pytest.mark.parametrize(("temperature", "interpreted"), [(0.0, False), (0.7, True)])
def test_drafts_that_are_verified_at_random_are_left_to_the_interpreter(temperature, interpreted):
    def _rejection_kernel(temp_ptr):
        pass

    launches, kernel = [], SimpleNamespace(fn=_rejection_kernel)
    _run(lambda *_, **__: launches.append(1), kernel, np.array([0, temperature]), grid=(1,), warmup=False)
    assert bool(launches) == interpreted


@pytest.mark.parametrize("left", [7, -7, np.array([0, 7, 9]), np.array([-7, 0, 7])])
@pytest.mark.parametrize("right", [3, -3])
def test_a_kernel_divides_as_c_does(left, right):
    assert np.all(kernels._quotient(left, right) == np.trunc(left / right))
    assert np.all(kernels._remainder(left, right) == np.fmod(left, right))


def test_sampling_above_a_temperature_of_0_gives_the_interpreters_tokens(monkeypatch):
    run("vllm", *HYBRID)
    import torch
    from triton.runtime.interpreter import InterpretedFunction
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    def sample():
        rows, temperatures = torch.tensor([2, 0, 1], dtype=torch.int32), torch.tensor([0.0, 0.7, 1.0])
        seeds = torch.tensor([1, -(1 << 62), (1 << 63) - 1])
        return gumbel_sample(
            torch.eye(3, 64), rows, temperatures, seeds, torch.arange(3), True, False
        ).tolist()

    tokens = sample()
    monkeypatch.setattr(InterpretedFunction, "run", InterpretedFunction.run.__wrapped__)
    assert tokens == sample() != [0, 1, 2]


def test_a_kernel_that_needs_more_of_the_language_is_kvrigs_failure(monkeypatch):
    from cluster.protocol.errors import RunError
    from cluster.protocol.results import CutShort

    monkeypatch.delattr(kernels._LANGUAGE, "arange")
    with pytest.raises((RunError, CutShort), match=r"tl\.arange"):
        run("vllm", *HYBRID)
