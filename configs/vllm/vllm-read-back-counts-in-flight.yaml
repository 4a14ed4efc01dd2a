version: 2
fails:
  title: A second turn reads back KV that decode computed past the end of the first
  severity: wrong-kv
  finding: content/drafter
  releases: ['0.36']
  needs: >-
    NIXL with `bidirectional_kv_xfer`, a drafter with its own KV, asynchronous scheduling, and a second turn.
    It needs no fault.
  conditions: [NixlConnector, bidirectional_kv_xfer, speculative_config|drafts]
  cause: >-
    Decode offers all of `num_computed_tokens` (`nixl/pull_scheduler.py:279`), which counts a step that is
    still in flight and lies past the request's end. The drafter's KV there is not written yet, or is for
    another next token.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 10, draft_tokens: 1}
transfer: {on_failure: fail, lease_s: 0.5}
proxy: {like: careful}
workload:
  requests:
  - prompt_token_ids: [1, 1, 2, 4, 3, 3, 4, 3, 3, 3, 3, 2, 1, 3, 4, 4, 2, 4, 7, 7, 6, 1, 0, 1, 0, 0, 1]
    max_tokens: 9
  - prompt_token_ids: [1, 1, 2, 4, 3, 3, 4, 3, 3, 3, 3, 2, 1, 3, 4, 4, 2, 4, 7, 7, 6, 1, 0, 1, 0, 0, 1, 0, 3, 2,
      5, 4, 7, 6, 1, 0, 5]
    max_tokens: 1
  concurrency: 1
cost:
  prefill_ms: [3, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  args:
    all:
      speculative_config: {method: mtp}
  kv_transfer_config:
    prefill:
      kv_connector: NixlConnector
      kv_connector_extra_config: {bidirectional_kv_xfer: true, kv_recompute_threshold: 0}
      kv_role: kv_producer
    decode:
      kv_connector: NixlConnector
      kv_connector_extra_config: {bidirectional_kv_xfer: true, kv_recompute_threshold: 0}
      kv_role: kv_consumer
