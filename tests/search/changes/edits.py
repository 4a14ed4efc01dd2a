"""Small changes to vLLM 0.36 and SGLang 1.0.1, as a pull request might make them."""

from typing import NamedTuple

V1 = "distributed/kv_transfer/kv_connector/v1"
SCHEDULER = "v1/core/sched/scheduler.py"
POOL = "v1/core/block_pool.py"
MANAGERS = "v1/core/single_type_kv_cache_manager.py"
PULL = f"{V1}/nixl/pull_scheduler.py"
PREFILL = "srt/disaggregation/prefill.py"
DECODE = "srt/disaggregation/decode.py"


class Change(NamedTuple):
    kind: str  # bug or harmless
    engine: str
    file: str
    edits: tuple[tuple[str, str], ...]  # each replaces text that the file has once


def _change(kind, file, *texts):
    engine = "sglang" if file.startswith("srt/") else "vllm"
    return Change(kind, engine, file, tuple(zip(texts[::2], texts[1::2], strict=True)))


def bug(file, *texts):
    return _change("bug", file, *texts)


def harmless(file, *texts):
    return _change("harmless", file, *texts)


# These were written while the gate was.
PRACTICE = {
    "refused-request-keeps-lease": bug(
        PULL, "self._reqs_need_recv[request.request_id] = (request, [], (), False)", "pass"
    ),
    "stop-token-is-not-handed-off": bug(PULL, "            RequestStatus.FINISHED_STOPPED,\n", ""),
    "abort-frees-under-load": bug(
        SCHEDULER,
        "and request.request_id not in self.finished_recving_kv_req_ids\n                )",
        "and request.request_id in self.finished_recving_kv_req_ids\n                )",
    ),
    "preemption-keeps-placeholders": bug(
        SCHEDULER,
        "placeholders = 0\n        request.num_output_placeholder_steps = 0\n        request.num_preemptions",
        "placeholder_steps = 0\n        request.num_preemptions",
    ),
    "window-freed-a-token-early": bug(
        MANAGERS,
        "max(0, num_computed_tokens - self.num_retained_tokens)",
        "max(0, num_computed_tokens + 1 - self.num_retained_tokens)",
    ),
    "two-savers-count-as-one": bug(f"{V1}/multi_connector.py", "if async_saves > 1:", "if async_saves > 2:"),
    "cached-blocks-evicted-first": bug(
        POOL, "queue.append_n(blocks_to_evict_last)", "queue.prepend_n(blocks_to_evict_last)"
    ),
    "failed-send-keeps-pages": bug(
        PREFILL, "release_ops.append(partial(self._release_failed_transfer_req, req))", "pass"
    ),
    "deferred-release-does-not-wait": bug(
        DECODE, "is_ready = is_drained or now >= deadline", "is_ready = is_drained or now <= deadline"
    ),
    "last-token-is-not-freed": bug(
        "srt/mem_cache/common.py",
        "[(req.kv.cache_protected_len, owned_kv_len)],",
        "[(req.kv.cache_protected_len, owned_kv_len - 1)],",
    ),
    "assertion-moves-to-a-helper": harmless(
        "distributed/aux_output_connector/worker.py",
        "        assert not metadata.requests.keys() & metadata.finished_requests, (",
        "        self._check_step(metadata)\n        self._start_step(metadata)\n\n"
        "    def _check_step(self, metadata):\n"
        "        assert not metadata.requests.keys() & metadata.finished_requests, (",
        "        assert metadata.generation >= self._generation, (",
        "\n    def _start_step(self, metadata):\n        assert metadata.generation >= self._generation, (",
    ),
    "last-token-rule-reworded": harmless(  # where `vllm-window-hole` is
        SCHEDULER,
        "        elif request.num_computed_tokens == request.num_tokens:\n",
        "        elif not request.num_tokens - request.num_computed_tokens:\n",
    ),
    "uncached-blocks-reused-in-another-order": harmless(
        POOL, "queue.prepend_n(blocks_to_evict_first)", "queue.prepend_n(blocks_to_evict_first[::-1])"
    ),
    "completions-taken-in-another-order": harmless(
        SCHEDULER,
        "for req_id in kv_connector_output.finished_sending or ():\n            logger",
        "for req_id in sorted(kv_connector_output.finished_sending or (), reverse=True):\n            logger",
    ),
    "deadline-test-reworded": harmless(  # where `sglang-write-outlives-hold` is
        DECODE,
        "is_ready = is_drained or now >= deadline",
        "is_ready = not (now < deadline and not is_drained)",
    ),
}

# These were written after the gate was finished, and played no part in its design.
HELD_OUT = {
    "window-clipped-from-its-start": bug(
        f"{V1}/nixl/base_scheduler.py", "blocks = blocks[-n_sw:]", "blocks = blocks[:n_sw]"
    ),
    "read-ignores-the-lease": bug(
        f"{V1}/nixl/pull_worker.py", "or clock_offset is None\n", "or clock_offset is not None\n"
    ),
    "mooncake-refusal-keeps-blocks": bug(
        f"{V1}/mooncake/mooncake_connector.py",
        "self._reqs_need_recv[request.request_id] = (request, [], 0)",
        "pass",
    ),
    "simple-offload-keeps-loaded-blocks": bug(
        "v1/simple_kv_offload/manager.py",
        "for bid in state.transfer_meta.gpu_block_ids\n",
        "for bid in state.transfer_meta.gpu_block_ids[1:]\n",
    ),
    "tier-evicts-under-a-load": bug(
        "v1/kv_offload/cpu/manager.py",
        "self._policy.mark_non_evictable(key)\n                self._num_evictable_cache_chunks -= 1  "
        "# ref_cnt 0",
        "self._num_evictable_cache_chunks -= 1  # ref_cnt 0",
    ),
    "blocks-freed-a-step-early": bug(
        SCHEDULER,
        "request.last_sched_seq <= self.processed_step_seq\n",
        "request.last_sched_seq <= self.processed_step_seq + 1\n",
    ),
    "hit-is-a-token-shorter": bug(
        "v1/core/kv_cache_manager.py",
        "request.block_hashes, max_cache_hit_length, request.num_tokens\n            )\n        )\n\n",
        "request.block_hashes, max(0, max_cache_hit_length - 1), request.num_tokens))\n\n",
    ),
    "aborted-prefill-keeps-pages": bug(
        PREFILL,
        "abort_sender=True)\n        self.request_retirer.release(req, checkpoint=False)\n"
        "        return True",
        "abort_sender=True)\n        return True",
    ),
    "window-sent-without-its-last-token": bug(
        PREFILL, "token_boundary=seq_len,", "token_boundary=seq_len - 1,"
    ),
    "deferred-release-keeps-its-slot": bug(
        DECODE,
        "clear_slot(idx)\n        self.req_to_metadata_buffer_idx_allocator.free(idx)\n"
        "        if not self._is_host",
        "clear_slot(idx)\n        if not self._is_host",
    ),
    "lease-test-reworded": harmless(  # where `vllm-heartbeat-assumed` is
        f"{V1}/nixl/pull_worker.py",
        "return time.perf_counter() + self._lease_safety_margin >= deadline",
        "now = time.perf_counter()\n        return not now + self._lease_safety_margin < deadline",
    ),
    "assertion-becomes-an-error": harmless(  # the one of `vllm-offload-hit-trimmed`
        "v1/kv_offload/cpu/manager.py",
        'assert chunk is not None, f"Chunk {key!r} not found in cache"',
        "if chunk is None:\n                raise KeyError(key)",
    ),
    "stop-test-reworded": harmless(  # where `vllm-mooncake-stop-token` is
        f"{V1}/mooncake/mooncake_connector.py",
        "if request.status != RequestStatus.FINISHED_LENGTH_CAPPED:",
        "by_length = request.status == RequestStatus.FINISHED_LENGTH_CAPPED\n        if not by_length:",
    ),
    "pages-freed-in-another-order": harmless(
        "srt/mem_cache/allocator/paged.py",
        "self._release_page_ids(page_ids)\n",
        "self._release_page_ids(page_ids.flip(0))\n",
    ),
    "sender-cleared-first": harmless(
        PREFILL,
        "engine\n        req.disagg_kv_sender.clear()\n",
        "engine\n",
        "self._apply_deferred_frees(req)\n        self.request_retirer.release(req, checkpoint=True)",
        "req.disagg_kv_sender.clear()\n        self._apply_deferred_frees(req)\n"
        "        self.request_retirer.release(req, checkpoint=True)",
    ),
}

# This one has a test of its own, and is in no figure.
AT_START = {
    "raises-with-mla": _change(
        "bug",
        f"{V1}/nixl/connector.py",
        "        if use_mla:\n",
        "        if use_mla:\n            raise KeyError\n",
    )
}

CHANGES = PRACTICE | HELD_OUT | AT_START
