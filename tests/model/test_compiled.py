"""The C kernels against the plain reference, and what happens where they cannot be built."""

import math
import platform
import shutil

import pytest
import torch

from cluster.model import runner
from cluster.model.compiled_attention import CompiledAttention
from cluster.protocol.layout import NO_BLOCK
from tests.support.checkpoints import write_checkpoint
from tests.support.paging import Paged, random_tokens

pytestmark = pytest.mark.skipif(
    not shutil.which("cc") or platform.system() != "Linux", reason="the kernel needs a C compiler with OpenMP"
)

EXACT = 2e-4
PROMPTS = [random_tokens(length, seed=length) for length in (1, 15, 16, 17, 90)]


@pytest.fixture
def calls(monkeypatch):
    """Has an entry for each layer that the kernel has run."""
    seen, run = [], CompiledAttention.__call__
    monkeypatch.setattr(CompiledAttention, "__call__", lambda *given: seen.append(1) or run(*given))
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A full layer between two that slide."""
    folder = tmp_path_factory.mktemp("model")
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    write_checkpoint(
        folder, "qwen3", head_dim=32, use_sliding_window=True, sliding_window=21, layer_types=layers
    )
    return folder


@pytest.fixture(scope="module")
def paged(folder):
    return Paged(folder, block_size=16)


def worst_error(paged, chunk):
    records = paged.generate(PROMPTS, 5, chunk)
    return max(paged.error(PROMPTS[record.index], record.tokens, record.logprobs) for record in records)


@pytest.mark.parametrize("chunk", [2, 5, 23, 100])
def test_any_chunking_of_a_mixed_batch_gives_the_reference_output(paged, calls, chunk):
    assert worst_error(paged, chunk) < EXACT
    assert calls


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"), [(2, 2, 64, 32), (6, 1, 48, 8), (24, 1, 16, 24)]
)
def test_other_shapes_give_the_reference_output(tmp_path, calls, heads, kv_heads, head_dim, block_size):
    write_checkpoint(tmp_path, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim)
    assert worst_error(Paged(tmp_path, block_size), chunk=29) < EXACT
    assert calls


def test_routed_layers_and_packed_weights_give_the_reference_output(tmp_path, calls):
    write_checkpoint(tmp_path, "mixtral", hidden_size=192, intermediate_size=352, head_dim=32)
    assert worst_error(Paged(tmp_path, block_size=16), chunk=29) < EXACT
    assert calls


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names an x86 instruction set")
def test_the_narrowest_vectors_give_the_reference_output(folder, calls, monkeypatch):
    monkeypatch.setenv("CC", "cc -mno-avx")
    assert worst_error(Paged(folder, block_size=16), chunk=29) < EXACT
    assert calls


@pytest.mark.parametrize("half", ["keys", "values"])
@pytest.mark.parametrize("length", [1, 6])
def test_a_nan_under_the_mask_spoils_its_own_request_and_no_other(paged, half, length):
    prompt = random_tokens(length)
    spoiled, clean = paged.tables(length), paged.tables(length)
    for table in spoiled:
        getattr(paged.runner._pages.layer(0), half)[table[0], 15] = torch.nan
    bad, good = paged.runner.forward([paged.piece(prompt, 0, spoiled), paged.piece(prompt, 0, clean)])
    assert math.isnan(bad.logprobs[0])
    assert paged.error(prompt, good.tokens, good.logprobs) < EXACT


def test_it_writes_the_pages_that_torch_writes(folder, monkeypatch):
    ours = Paged(folder, block_size=16)
    monkeypatch.setattr(runner, "build", lambda pages: None)
    theirs = Paged(folder, block_size=16)
    for each in ours, theirs:
        each.generate(PROMPTS, 3, chunk=23)
    assert torch.equal(ours.runner._pages.tags, theirs.runner._pages.tags)
    kv = [each.runner._pages._kv for each in (ours, theirs)]
    torch.testing.assert_close(*kv, atol=EXACT, rtol=0, equal_nan=True)


@pytest.mark.parametrize("entry", [0, 1], ids=["read", "written"])
@pytest.mark.parametrize("block", [NO_BLOCK, 400])
def test_a_block_outside_the_pool_is_an_error_and_no_stray_access(paged, entry, block):
    tables = tuple((*table[:entry], block, *table[entry + 1 :]) for table in paged.tables(17))
    with pytest.raises(IndexError, match="not in the pool"):
        paged.runner.forward([paged.piece(random_tokens(17), 16, tables)])


def test_a_window_too_large_for_32_bits_hides_nothing(tmp_path, calls):
    write_checkpoint(tmp_path, "mistral", head_dim=16, sliding_window=2**32)
    assert worst_error(Paged(tmp_path, block_size=16), chunk=29) < EXACT
    assert calls


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("false", "exited with 1"),
        ("cc -mno-such", "-mno-such"),
        ("absent", "No such file"),
        ("'", "quotation"),
    ],
)
def test_without_a_compiler_torch_attends_and_a_notice_says_why(folder, calls, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    paged = Paged(folder, block_size=16)
    assert worst_error(paged, chunk=29) < EXACT
    assert not calls
    (notice,) = paged.runner.notices
    assert cause in notice
