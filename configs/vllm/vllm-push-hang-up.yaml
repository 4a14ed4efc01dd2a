version: 2
fails:
  title: With NIXL push, decode never frees the blocks of a client that hung up
  severity: leak
  finding: leak/requests
  releases: ['0.31', '0.33', '0.34', '0.35', '0.36']
  needs: NIXL push, both legs at once, and a hang-up that cancels prefill, as behind the example proxy.
  conditions: [NixlPushConnector, 'fault:abort', dispatch=together|dispatch=decode_first]
  cause: >-
    Decode keeps its blocks until the write ends, and nothing tells it that none will come, as in
    `vllm-push-lost-write`.
runtime: sim
subject: vllm
model: tiny-dense
engine: {block_size: 4, blocks: 8, steps_in_flight: 1, max_batched_tokens: 4}
transfer: {lease_s: 0.5}
proxy: {like: careful, dispatch: together}
workload:
  requests:
  - prompt_token_ids: [1, 7, 0, 2, 0, 2, 1, 3, 4]
    max_tokens: 1
faults:
- {kind: abort, at_ms: 20, request: 0}
cost:
  prefill_ms: [30, 0, 0]
  decode_ms: [3, 0, 0]
  latency_ms: 1
vllm:
  kv_transfer_config:
    prefill: {kv_connector: NixlPushConnector, kv_role: kv_producer}
    decode: {kv_connector: NixlPushConnector, kv_role: kv_consumer}
