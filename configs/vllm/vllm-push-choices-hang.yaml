version: 2
fails:
  title: With NIXL push and `n` above 1, a choice waits for ever
  severity: hang
  finding: progress/stuck-with-a-choice
  releases: ['0.36']
  needs: NIXL push, `n` above 1, and both legs at once. It needs no fault.
  conditions: [NixlPushConnector, choices]
  cause: >-
    The choices share one `transfer_id`, and a registration replaces the one before it
    (`nixl/push_worker.py:345`). That choice is never written.
  lines_of: '0.36'
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 12, max_batched_tokens: 13, steps_in_flight: 1}
transfer: {lease_s: 0.5}
proxy: {like: careful, dispatch: together}
workload:
  requests:
  - prompt_token_ids: [6, 1, 5, 3, 2, 5, 6, 1, 2]  # its push makes prefill read both registrations early
    max_tokens: 1
  - prompt_token_ids: [3, 3, 6, 2, 2]
    max_tokens: 1
    n: 2
cost:
  prefill_ms: [20, 0, 0]
  decode_ms: [42, 0, 0]
  link_gbps: 3
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
