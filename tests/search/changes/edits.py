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
    kind: str  # bug, harmless or unreached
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

# No scenario has MLA, so the gate can only say that this line did not run.
UNREACHED = {
    "raises-with-mla": _change(
        "unreached",
        f"{V1}/nixl/connector.py",
        "        if use_mla:\n",
        "        if use_mla:\n            raise KeyError\n",
    )
}

CHANGES = PRACTICE | UNREACHED
