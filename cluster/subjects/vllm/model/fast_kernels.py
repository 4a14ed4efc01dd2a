"""Chooses the Triton kernels of vLLM's that run on NumPy. Triton's interpreter runs any other."""

from functools import cache
from typing import Any

from cluster.standins.device.kernels import run_kernel
from cluster.standins.patching import wrap

FAST_KERNELS = {
    "_apply_write_kernel",
    "_combine_sampled_and_draft_tokens_kernel",
    "_compute_slot_mappings_kernel",
    "_gather_block_tables_kernel",
    "_get_num_sampled_and_rejected_kernel",
    "_gumbel_combine_kernel",
    "_gumbel_sample_kernel",
    "_post_update_kernel",
    "_prepare_pos_seq_lens_kernel",
    "_prepare_prefill_inputs_kernel",
    "_zero_kv_blocks_kernel",
}
"""A test holds each equal to the interpreter."""

MAMBA_KERNELS = {
    "_scatter_num_accepted_kernel",
    "postprocess_mamba_fused_kernel",
    "precopy_mamba_align_fused_kernel",
    "preprocess_mamba_align_fused_kernel",
}
"""The same, for a model with Mamba layers."""

DRAFT_KERNELS = {
    "_compute_local_logits_stats_kernel",
    "_expand_idx_mapping_kernel",
    "_gather_draft_sampled_kernel",
    "_insert_resampled_kernel",
    "_rejection_kernel",
    "_resample_kernel",
}
"""The same, with drafts that are verified greedily."""


def _draws_at_random(kernel: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Above a temperature of 0, the sampler needs 32-bit hashes and floats, which the fast kernels lack."""
    named = dict(zip(kernel.fn.__code__.co_varnames, arguments, strict=False)) | keywords
    return bool(named.get("SYNTHETIC_MODE") or ("temp_ptr" in named and named["temp_ptr"].any()))


def _run(interpret: Any, kernel: Any, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
    name = kernel.fn.__name__
    samples = name in DRAFT_KERNELS or name == "_gumbel_sample_kernel"
    fast = samples or name in FAST_KERNELS or name in MAMBA_KERNELS
    if fast and not warmup and not (samples and _draws_at_random(kernel, arguments, keywords)):
        run_kernel(kernel.fn, grid, *arguments, **keywords)
    else:
        interpret(kernel, *arguments, grid=grid, warmup=warmup, **keywords)


@cache
def install_fast_kernels() -> None:
    wrap({"triton.runtime.interpreter:InterpretedFunction.run": _run})
